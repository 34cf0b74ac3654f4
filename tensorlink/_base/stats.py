"""What `GroupClient.stats` reports."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Route:
    """How payloads travel."""

    transport: str | None
    reason: str | None = None  # why not by a faster transport
    crosses_network: bool = False
    is_accelerated: bool = False


@dataclass(frozen=True)
class KeyStats:
    """The traffic of one key, as `GroupClient.stats()` shows it.

    Attributes:
        transport: that of the latest message, or None until it has a route.
        messages: how many there have been.
        bytes: those of their tensors and arrays, without headers or padding.
        reason: why no faster transport is in use, or None.
        wire_bytes: those of the payloads as they travelled, compressed and padded.
        accelerated: whether the C extension writes and reads the latest message's link.
    """

    __module__ = "tensorlink"

    transport: str | None
    messages: int
    bytes: int
    reason: str | None
    wire_bytes: int = field(default=0, compare=False)
    accelerated: bool = field(default=False, compare=False)
