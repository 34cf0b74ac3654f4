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
    """The traffic of one key, as `GroupClient.stats()` shows it."""

    __module__ = "tensorlink"

    transport: str | None  # of the latest message; None until that has a route
    messages: int
    bytes: int  # of tensors and arrays, without headers or padding
    reason: str | None  # why no faster transport is in use
    wire_bytes: int = field(default=0, compare=False)  # as they travelled: compressed and padded, without headers
    accelerated: bool = field(default=False, compare=False)  # whether C code writes and reads its link
