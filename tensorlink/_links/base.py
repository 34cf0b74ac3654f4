"""The two interfaces that every transport implements: making links, and being one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from .._base.errors import describe_failure
from .._base.limits import INLINE_BYTES
from .._base.stats import Route
from .._memory.payload import EMPTY, Payload
from .._memory.pool import Pool
from .reactor import Reactor
from .zmq.progress import Transfer
from .zmq.tether import Tether

CONNECTION_ENDED = "died or froze, or the connection to it broke"


class Link(ABC):
    """One end of a two-way, ordered stream of frames, each with a payload.

    - Frames arrive whole, once and in order, until the link breaks. It outlives its connections, but a broken link is
      never repaired.
    - `send` never blocks: it queues what the other end is not ready for. If memory runs out, the link breaks.
    - Frames and the break are reported from the reactor, never from inside `send`. Every frame that
      arrived is reported before the break, and nothing is reported after `close`.
    - A payload's device part is left behind, unless the link `hands_over`.
    - A received payload belongs to the receiver, and outlives the link.
    """

    hands_over = False  # the other end gets the very payload that was sent
    inline_limit = INLINE_BYTES  # the largest payload that should travel inside its frame
    wire: Any = None  # on which its channel may write and read packets itself

    def __init__(self, loop: Reactor, pool: Pool, route: Route) -> None:
        self.pool = pool  # a payload captured here is not copied again by this end
        self.route = route
        self.device_route = route  # that of messages with CUDA tensors
        self.closed = False
        self._loop = loop
        self._on_frame: Callable[[bytes, Payload], None]
        self._on_break: Callable[[str], None]

    @property
    def streams(self) -> bool:
        """Whether `send` would now begin to copy a payload, and so takes a borrowed one."""
        return False

    @property
    def is_ahead(self) -> bool:
        """Whether to send more now would only fill memory with copies."""
        return False

    @property
    def is_resuming(self) -> bool:
        """Whether it has lost touch with the other end, and both are dialling again."""
        return False

    def start(self, on_frame: Callable[[bytes, Payload], None], on_break: Callable[[str], None]) -> None:
        """`on_frame` may raise `ProtocolError`, which breaks the link."""
        self._on_frame = on_frame
        self._on_break = on_break

    @abstractmethod
    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        """Send a frame and a payload, which the caller must not change afterwards."""

    def send_more(self) -> bool:
        """Send the next slice of what `send` has queued. True if more is left.

        The link also does this by itself, but whoever lends it memory must do it until nothing is left.
        """
        return False

    def transfer(self) -> Transfer | None:
        """How a large payload is getting on, if one is crossing a network. It lags by up to a `tidy`."""
        return None

    def tidy(self) -> None:  # noqa: B027
        """Notice a frozen peer, and do the chores that no `send` has done lately. Call it four times a second."""

    def on_reported_dead(self) -> None:  # noqa: B027
        """The server says that the other end has gone, so do not wait for it to come back."""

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

    def _fail_to_read(self, error: ProtocolError | MemoryError | OSError) -> None:
        """A frame may have been lost, so the stream cannot go on."""
        if isinstance(error, ProtocolError):
            self.break_off(f"sent a malformed frame ({error})")
        else:
            self.break_off(f"was cut off, because reading from it {describe_failure(error)}")

    def _fail_to_send(self, error: MemoryError | OSError) -> None:
        """Not at once, since the core is in the middle of a step. Until then, nothing more may be written."""
        self._loop.post(partial(self.break_off, f"was cut off, because sending to it {describe_failure(error)}"))


class TetheredLink(Link):
    """One between two members that have met over TCP."""

    def __init__(self, loop: Reactor, pool: Pool, route: Route, tether: Tether) -> None:
        super().__init__(loop, pool, route)
        self._tether = tether

    @property
    def is_resuming(self) -> bool:
        return self._tether.is_resuming

    def on_reported_dead(self) -> None:
        self._tether.on_reported_dead()


class Handshake(NamedTuple):
    """What both ends know once they have met over TCP."""

    tether: Tether
    link_id: bytes  # chosen by the dialler
    token: bytes  # derived from that id and the listener's ticket, and never sent over the network
    reason: str | None  # why no faster transport was chosen


class Transport(ABC):
    """One client's way of making links of one kind.

    A pair either joins directly, or meets over TCP: the dialler calls `invite` for each transport that both allow,
    the listener calls `accept` on each until one works, and the dialler then calls `complete` on that one.
    """

    name: ClassVar[str]
    title: ClassVar[str]  # for messages
    meets_over_tcp: ClassVar[bool] = True

    def __init__(self, loop: Reactor, private_pool: Pool) -> None:
        self.pool = private_pool
        self._loop = loop

    @staticmethod
    def obstacle() -> str | None:
        """Why this process cannot use the transport at all."""
        return None

    def open(self, own: MemberInfo, on_link: Callable[[MemberInfo, Link], None]) -> None:  # noqa: B027
        """Begin to take links that need no meeting."""

    def join_directly(self, other: MemberInfo) -> bool:
        """Whether the pair needs no meeting. One of the two ends then makes the link."""
        return False

    def invite(self, link_id: bytes) -> None:  # noqa: B027
        """Prepare for the listener's `accept`."""

    def withdraw(self, link_id: bytes) -> None:  # noqa: B027
        """Undo `invite`."""

    def accept(self, handshake: Handshake, has_fallback: bool) -> Link:
        """The listener's end. Raises `OSError`, saying why, if the transport does not work for this pair."""
        raise NotImplementedError

    def complete(self, handshake: Handshake) -> Link | None:
        """The dialler's end, or None if the listener has not done what it said."""
        raise NotImplementedError

    def trim(self) -> None:  # noqa: B027
        """Give back what links that have ended left behind."""

    def close(self) -> None:  # noqa: B027
        """Take no more links."""
