"""The records of the sending side: a message, the outbox that it waits in, and the slot for its reply."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorlink_server.wire.protocol import MemberInfo

from .._channel import OVERHEAD_BYTES, Counts, Ledger, Outlet
from .departures import Departure
from .frames import FOR_AUTOGRAD, FOR_HAND, FOR_REQUEST, NO_REPLY
from .losses import Loss
from .operation import Blocked, Operation
from .peer import Peer
from .step import Step

if TYPE_CHECKING:
    from .._channel import Message


def size_on_wire(payload: Any) -> int:
    return int(payload.size + (payload.device.size if payload.device else 0))


class Outbox(Outlet):
    peer: Peer | None
    failure: Loss | None
    blocked: deque["Send"]
    needs_lookup = False  # it has lost its receiver, so the next send asks for another
    receiver: MemberInfo | None = None
    last_departure: Departure | None = None  # of its receiver, until it has another
    is_refused = False  # the server has said that the key is a published one
    hint: Any = None  # a token's guess at the next gradient, which the core ignores
    is_acknowledged = False  # a worker has asked for a job with `ack=True`
    kept = 0  # jobs that no longer count as unread, and may yet have to be done again

    def __init__(self, ledger: Ledger, key: str) -> None:
        super().__init__(ledger, key)
        self.recent: list[Any] = []  # the layouts of its last values, which the core ignores too
        self.unsent: deque[Send] = deque()
        self.gradients, self.replies = Counts(), Counts()
        # On a shared key there is no receiver. Messages stay unsent until a worker asks.
        self.workers: dict[bytes, MemberInfo] = {}
        self.idle_workers: dict[Peer, None] = {}  # to be told when there is a message again

    def is_idle(self) -> bool:
        return not self.unread and not self.blocked and not self.kept

    def receivers(self) -> list[MemberInfo]:
        return [self.receiver] if self.receiver else list(self.workers.values())


class Send(Operation):
    """A message that could not leave at once. It completes when it has credit, which is when `send` may return."""

    admitted = False  # it has credit
    cancelled = False
    position = 0  # among this client's messages on its key, from 1
    peer: Peer | None = None  # set once it has left
    has_failed = False
    outlived = 0  # how many workers
    handle: Callable[[], object] | None = None  # gives None once the program has dropped that

    def __init__(self, step: Step, box: Outbox, layout: bytes, payload: Any, nbytes: int, slot: "Slot | None") -> None:
        self.callbacks = []
        self.number = step.next_number()  # also its id on the wire
        self.began = step.now
        self.box = box
        self.slot = slot  # until it has left, when its channel takes that over
        self.wants = NO_REPLY if slot is None else slot.wants
        self.layout = layout
        self.payload = payload
        self.nbytes = nbytes
        self.cost: int = size_on_wire(payload) + len(layout) + OVERHEAD_BYTES

    def note_admitted(self) -> None:
        self.box.admitted += 1
        self.admitted, self.position = True, self.box.admitted

    def drop_payload(self) -> None:
        self.layout, self.payload = b"", None

    def describe(self, kind: str) -> Blocked:
        box = self.box
        receivers = box.receivers() if self.peer is None else [self.peer.info]
        notes = [] if receivers else ["Nobody receives on that key."]
        if box.workers and self.peer is None:
            notes.append("The key is shared, so a message leaves only when a worker asks for one.")
        return Blocked(kind, box.key, receivers, notes)


class Slot(Operation):
    """Where the reply to one of our messages arrives: its gradient, or the result of a request."""

    number = 0  # the message's id
    peer: Peer | None = None  # set once the message has left
    send: Send | None = None  # if the message has had to wait
    message: "Message | None" = None  # the reply
    is_settled = False  # the reply has come, or never will
    is_dropped = False  # its token has gone without a backward pass
    is_spare = False  # it is for a job that is done again, and whose first reply stands

    def __init__(self, box: Outbox, wants: int) -> None:
        self.callbacks = []
        self.box = box
        self.wants = wants
        # A gradient for `recv` is handed on to a mailbox, and is counted there.
        self.is_plain = wants != FOR_HAND  # its channel can settle it without the core
        self.counts = box.gradients if wants == FOR_AUTOGRAD else box.replies if wants == FOR_REQUEST else None

    @property
    def position(self) -> int:
        """That of its message, if it has had to wait, as all on a shared key do. Else 0."""
        return 0 if self.send is None else self.send.position

    @property
    def goes_to_recv(self) -> bool:
        return self.wants == FOR_HAND and not self.is_spare

    @property
    def hopeless(self) -> str:
        what = "reply will come from the service" if self.wants == FOR_REQUEST else "gradient will come for"
        return f"no {what} {self.box.key!r}"

    def describe(self) -> Blocked:
        kind = "call" if self.wants == FOR_REQUEST else "gradient"
        if self.send is not None:
            return self.send.describe(kind)
        return Blocked(kind, self.box.key, [self.peer.info] if self.peer else [])
