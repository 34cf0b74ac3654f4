"""The interface that every transport implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .._base.errors import describe_failure
from .._loop.loop import Progress
from .._memory.pool import Payload, Pool
from .._values.layout import MAX_LAYOUT_BYTES

Frame = tuple[Any, ...]

MAX_FRAME_BYTES = MAX_LAYOUT_BYTES + (1 << 20)
FRAMES_PER_TURN = 256  # so that a flood cannot keep a caller past its deadline
CONNECTION_ENDED = "died or froze, or the connection to it broke"


@dataclass(slots=True)
class Route:
    """How payloads travel, for `stats()`."""

    transport: str | None
    reason: str | None = None  # why not by a faster transport


class Link(ABC):
    """One end of a two-way, ordered stream of frames, each with a payload.

    - Frames arrive whole, once and in order, until the link breaks. A broken link is never repaired.
    - `send` never blocks and never raises: it queues what the other end is not ready for.
    - Frames and the break are reported from `Progress`, never from inside `send`. Every frame that
      arrived is reported before the break, and nothing is reported after `close`.
    - Only `DeviceLink` and `LocalLink` are given a `SplitPayload`.
    - A received payload belongs to the receiver, and outlives the link.
    """

    def __init__(self, progress: Progress, pool: Pool, route: Route) -> None:
        self.pool = pool  # a payload captured here is not copied again by this end
        self.route = route
        self.device_route = route  # that of messages with CUDA tensors
        self.closed = False
        self._progress = progress
        self._on_frame: Callable[[Frame, Payload], None]
        self._on_break: Callable[[str], None]

    @property
    def streams(self) -> bool:
        """Whether `send` would now copy a payload before it returns, and so takes a borrowed one."""
        return False

    def start(self, on_frame: Callable[[Frame, Payload], None], on_break: Callable[[str], None]) -> None:
        """`on_frame` may raise `ProtocolError`, which breaks the link."""
        self._on_frame = on_frame
        self._on_break = on_break

    @abstractmethod
    def send(self, frame: Frame, payload: Payload = b"") -> None:
        """Send plain data and a payload, which the caller must not change afterwards."""

    def tidy(self) -> None:  # noqa: B027
        """Do the chores that no `send` has done lately."""

    def close_in_child(self) -> None:  # noqa: B027
        """After a fork, close descriptors that would hide the parent's death. Nothing may be sent."""

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._release()

    @abstractmethod
    def _release(self) -> None:
        """Free what the link holds, so that the other end sees a break."""

    def break_off(self, cause: str = CONNECTION_ENDED) -> None:
        if not self.closed:
            self.close()
            self._on_break(cause)

    def _break_on(self, error: BaseException) -> None:
        """An exception between two frames may have lost one, so the stream cannot go on."""
        if isinstance(error, ProtocolError):
            self.break_off(f"sent a malformed frame ({error})")
            return
        self.break_off(f"was cut off, because reading from it {describe_failure(error)}")
        if not isinstance(error, MemoryError | OSError):
            raise error
