"""The receiving side of each key: the messages that have arrived, and the receives that are in line for them.

The n-th receive in line is entitled to the n-th message, but takes it only when the program asks for the value. So a
receive that times out, fails a check or is cancelled has consumed nothing.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, SHARED, SOLE, MemberInfo, printable

from .._base.errors import KeyConflict, PeerLost, TensorlinkError
from .._base.keys import GRAD_SUFFIX
from .._channel import Counts, Inlet, Ledger, Message
from .departures import Departure, Departures, EarlyDeath
from .frames import CLAIM, FOR_REQUEST
from .lines import dequeue, enqueue, position
from .lookups import ANNOUNCEMENT_SECONDS
from .operation import Blocked, Operation
from .peer import Peer
from .recent import RecentKeys
from .server import Server
from .step import Step

_LOST_SENDERS_KEPT = 256
_MATCHING_SECONDS = 1.0
_CALLS = {SOLE: "recv()", SHARED: "recv(shared=True)", PUBLISHED: "latest()"}


@dataclass(eq=False)
class Gap:
    """Stands in a mailbox where messages may be missing."""

    number: int
    departure: Departure
    error: TensorlinkError | None = None  # if a receive has had it already, and put it back
    position: int = 0  # of the message whose gradient is missing


class Mailbox(Inlet):
    messages: deque[Message | Gap]
    receives: deque["Receive"]
    asked = claimed = False
    asked_at = 0.0
    announced_to: Peer | None = None  # until that peer has sent on the key
    lost_reported_at = math.inf
    joined_at = 0  # the moment at which its newest sender did
    is_pinned = False  # it must not be forgotten
    stall = ""  # why its publisher has no newer version, if it has said so
    leader: int | None = None  # its publisher's rank, if that has others
    history: Any = None  # what its reader's last calls have left for the next, which the core ignores
    hint: Any = None  # a receive's guess at the next message, which the core ignores
    passed_over: tuple[Any, ...] = ()  # for the next `Owed` of a manual receive

    def __init__(self, ledger: Ledger, key: str, kind: str) -> None:
        super().__init__(ledger, key)
        self.kind = kind
        self.recent: list[Any] = []  # the layouts of its last replies, which the core ignores too
        self.is_gradient = key.endswith(GRAD_SUFFIX)  # it holds replies for `recv`, and is unknown to the server
        self.senders: dict[bytes, MemberInfo] = {}
        self.unheard: dict[bytes, None] = {}  # senders whose first message is on its way
        self.lost: dict[bytes, Departure] = {}
        self.gradients, self.replies = Counts(), Counts()

    def mail(self) -> list[Message]:
        return [each for each in self.messages if isinstance(each, Message)]


class Receive(Operation):
    """A place in a mailbox's line. It completes when a message is there for it, or none will come."""

    kind = SOLE  # of key that it expects
    will_ack = False  # its job is to stay with the sender until the program says so
    owner: Hashable = None  # the thread or task that is to say that
    number = 0  # its place in line, and the moment at which it took that
    box: Mailbox  # once it has been posted
    in_line = False
    taken: Message | None = None
    owed: Any = None  # the reply to what it has taken
    has_raised = False  # its own error
    # On a published key:
    wish: Any = None  # makes the order for what it needs of a version
    wanted = b""  # the version that it has to get, if that can still be had
    is_taking = False  # the program is waiting to take a version, so a newer one need not replace that

    def __init__(self, key: str) -> None:
        self.callbacks = []
        self.key = key

    def peek(self) -> Message | Gap | None:
        """What it is entitled to, once it is done. None if it has failed."""
        if not self.in_line:
            return None
        box = self.box
        return box.messages[0 if box.receives[0] is self else position(box.receives, self)]

    def describe(self) -> Blocked:
        box = self.box
        kind, verb = ("latest", "publishes") if box.kind == PUBLISHED else ("recv", "sends on")
        notes = [] if box.senders else [f"Nobody {verb} that key."]
        if box.stall:
            notes.append(f"The publisher says that {box.stall}.")
        if self.in_line and (ahead := position(box.receives, self)):
            notes.append(f"{ahead} earlier receives are ahead in line; wait() for their handles, or cancel() them.")
        return Blocked(kind, box.key, list(box.senders.values()), notes)


class Mailboxes:
    last_sender: Peer | None = None  # with a key for each step, it is likely to be the next
    _claims_come_first = False  # the last key that we claimed had no sender yet

    def __init__(self, step: Step, server: Server, departures: Departures) -> None:
        self.boxes: RecentKeys[Mailbox] = RecentKeys(self._is_idle, self._on_forgotten)
        self._step = step
        self._server = server
        self._departures = departures

    def post(self, receive: Receive) -> None:
        step, key, announced_to = self._step, receive.key, None
        if (known := self.boxes.get(key)) is None:
            if self._claims_come_first and receive.kind is SOLE and not key.endswith(GRAD_SUFFIX):
                announced_to = self._announce(self.last_sender, key, granted=False)  # first: it races with a send
        elif known.kind is not receive.kind:
            if known.asked or known.messages or known.receives:
                old, new = _CALLS[known.kind], _CALLS[receive.kind]
                receive.complete(step, KeyConflict(f"this client already uses {old} on {key!r}, which rules out {new}"))
                return
            self.boxes.pop(key, None)  # the server had refused it
        box = self._open(key, receive.kind)
        if announced_to is not None:
            box.announced_to = announced_to
        box.post(receive)

    def put_back(self, receive: Receive, message: Message) -> None:
        """Undo the taking of a message. Both go back to their old places in line."""
        step, box = self._step, self._open(receive.key, receive.kind)
        receive.box, receive.in_line, receive.taken = box, True, None
        enqueue(box.messages, message)
        enqueue(box.receives, receive)
        entitled = len(box.messages)
        if position(box.receives, receive) >= entitled:  # an earlier receive has been put back meanwhile
            receive.reopen()
            box.receives[entitled - 1].complete(step)
        if message.id in message.peer.acks and not box.is_gradient:  # its sender has not heard yet
            message.peer.acks.remove(message.id)
            message.is_ack_due = True
        if not message.peer.is_self:
            sizes = (-message.layout.nbytes, -message.layout.size) if message.layout else (0, 0)
            box.counts.add(box.used, None, -1, *sizes)

    def append(self, box: Mailbox, entry: Message | Gap) -> None:
        enqueue(box.messages, entry)
        if len(box.messages) <= len(box.receives):
            box.receives[len(box.messages) - 1].complete(self._step)

    def withdraw(self, box: Mailbox, message: Message) -> None:
        """Undo `append`. The last receive that was entitled to a message waits again."""
        dequeue(box.messages, message)
        if len(box.messages) < len(box.receives):
            box.receives[len(box.messages)].reopen()

    def fail(self, receive: Receive, error: TensorlinkError, cause: Departure | None = None) -> None:
        """Take a receive out of its line, which moves those behind it up."""
        step, box = self._step, receive.box
        dequeue(box.receives, receive)
        receive.complete(step, error, cause)
        receive.in_line = False
        if 0 < len(box.messages) <= len(box.receives) and not (successor := box.receives[len(box.messages) - 1]).done:
            successor.complete(step)

    def take_gap(self, receive: Receive, gap: Gap) -> None:
        box = receive.box
        dequeue(box.messages, gap)
        what = "a gradient is missing from" if box.is_gradient else "messages may be missing from"
        self.fail(receive, gap.error or gap.departure.error(f"{what} {box.key!r}"), gap.departure)
        receive.number = gap.number  # the place to which its error would go back

    def put_back_error(self, receive: Receive) -> None:
        if receive.cause is not None:
            self.append(self._open(receive.key, receive.kind), Gap(receive.number, receive.cause, receive.error))
            receive.cause = None

    def judge(self, receive: Receive) -> None:
        """Fail a receive on a key without senders, if there is a departure that it should hear of."""
        box = receive.box
        if box.senders:
            return
        if box.lost_reported_at >= receive.number and any(type(each) is not EarlyDeath for each in box.lost.values()):
            self.fail(receive, *_end_of(box))
        elif (box.claimed or not self._server.online) and (death := self._departures.unreported_death(receive.number)):
            self.blame_unmatched(receive, death)

    def blame_unmatched(self, receive: Receive, departure: Departure) -> None:
        verb = "publishes" if receive.kind == PUBLISHED else "sends on"
        context = f"nobody {verb} {receive.key!r} yet, and a member of the group has gone"
        self.fail(receive, departure.error(context), departure)

    def on_reported(self, receive: Receive, departure: Departure) -> None:
        step, box = self._step, receive.box
        losses = list(box.lost.values())
        if departure not in losses:
            if box.kind == PUBLISHED and (known := self._departures.of(departure.member)):  # a rank of its publisher
                known.mark_reported(step)
            return
        if receive.loss and not all(each.clean or each in receive.loss.departures for each in losses):
            return  # the error was about lost jobs, and has left another sender's death untold
        # Between the error and its report, a successor may have come, and even gone. That is news for another time.
        later = [each for each in losses[losses.index(departure) :] if each.happened_at > departure.happened_at]
        if later or box.senders:
            box.lost = {each.member: each for each in later}
        else:
            box.lost_reported_at = min(box.lost_reported_at, step.next_number())
        for each in losses:
            if each not in later:
                each.mark_reported(step)

    def is_matching(self, receive: Receive, now: float) -> bool:
        """Whether a message that was sent before this key's first receive may still be a moment away."""
        box = receive.box
        unsettled = bool(box.unheard) or (not box.claimed and not box.is_gradient and self._server.online)
        return unsettled and now - box.asked_at < _MATCHING_SECONDS

    def deliver(self, key: str, key_number: int, message: Message) -> Mailbox:
        """After this, the sender's channel fills an open mailbox by itself."""
        step, peer = self._step, message.peer
        box = self._open(key)  # if we had forgotten the key, the server has kept it ours for this sender
        self.last_sender, peer.inlets[key_number] = peer, box
        if box.announced_to is peer:
            box.announced_to = None
        if peer.info.id not in box.senders:
            self.add_sender(box, peer.info)
            message.number = step.next_number()  # behind any gap
        box.unheard.pop(peer.info.id, None)
        box.peer = peer if len(box.senders) == 1 else None
        self.append(box, message)
        return box

    def deliver_gradient(self, key: str, gradient: Message | Gap) -> None:
        self.append(self._open(key + GRAD_SUFFIX), gradient)

    def unread(self) -> Iterator[tuple[str, int]]:
        for key, box in self.boxes.items():
            # A request's sender hears that it went unread.
            count = sum(each.layout is not None and each.wants != FOR_REQUEST for each in box.mail())
            if count and box.kind != PUBLISHED:
                yield key, count

    def forget(self, boxes: list[Mailbox]) -> None:
        self._on_forgotten([self.boxes.pop(box.key) for box in boxes if self.boxes.get(box.key) is box])

    def claim_again(self) -> None:
        for key, box in self.boxes.items():
            if box.asked:
                self._server.tell(box.kind, key)

    def on_claimed(self, key: str) -> None:
        box = self.boxes.get(key)
        if box is None or box.claimed:
            return
        box.claimed = True
        if box.kind is not SOLE:
            return
        self._claims_come_first = not box.senders
        if box.announced_to is None and box.receives and not box.senders:
            box.announced_to = self.last_sender
        self._announce(box.announced_to, key, granted=True)

    def on_conflict(self, key: str, kind: str, reason: str) -> None:
        if (box := self.boxes.get(key)) and box.kind == kind:
            box.asked = box.claimed = box.is_open = False
            for receive in [each for each in box.receives if not each.done]:
                self.fail(receive, KeyConflict(printable(reason)))

    def on_sender(self, key: str, sender: MemberInfo) -> None:
        box = self.boxes.get(key)
        if box is not None and sender.id not in box.senders:
            self.add_sender(box, sender)
            box.unheard[sender.id] = None

    def add_sender(self, box: Mailbox, sender: MemberInfo) -> None:
        step = self._step
        if box.lost_reported_at < math.inf:
            box.lost, box.lost_reported_at = {}, math.inf
        elif (departure := box.lost.pop(sender.id, None)) and box.kind is SOLE and type(departure) is not EarlyDeath:
            self.append(box, Gap(step.next_number(), departure))  # it is back after a break that went unreported
        box.senders[sender.id], box.peer, box.joined_at = sender, None, step.next_number()

    def on_early_death(self, key: str, death: EarlyDeath) -> None:
        box, known = self.boxes.get(key), self._departures.of(death.member)
        if box is not None and death.member not in box.senders and (known is None or known.reported_at == math.inf):
            box.lost.setdefault(death.member, death)

    def on_departure(self, departure: Departure) -> None:
        member = departure.member
        for box in [box for box in self.boxes.values() if member in box.senders]:
            del box.senders[member]
            box.peer = None
            box.unheard.pop(member, None)
            box.lost[member] = departure
            if len(box.lost) > _LOST_SENDERS_KEPT:  # the oldest that closed, since a death must still be reported
                del box.lost[max(list(box.lost.values())[:-1], key=attrgetter("clean")).member]

    def _open(self, key: str, kind: str = SOLE) -> Mailbox:
        box = self.boxes.get(key) or self.boxes.add(Mailbox(self._step.ledger, key, kind))
        box.used = self._step.next_number()
        if not box.asked and not box.is_gradient:
            box.asked, box.asked_at, box.is_open = True, self._step.now, box.kind is SOLE
            self._server.tell(box.kind, key)
        return box

    def _announce(self, peer: Peer | None, key: str, granted: bool) -> Peer | None:
        if peer is None or peer.departure is not None:
            return None
        peer.say(CLAIM, key, granted)
        return peer

    def _is_idle(self, box: Mailbox) -> bool:
        if box.announced_to is not None and self._step.now - box.asked_at < 2 * ANNOUNCEMENT_SECONDS:
            return False  # that peer may send without asking the server
        # A gap alone keeps no old key, since a key that was for one step is never read again.
        has_mail = any(box.is_gradient or type(each) is Message for each in box.messages)
        return not (box.receives or has_mail or box.is_pinned)

    def _on_forgotten(self, boxes: list[Mailbox]) -> None:
        for box in boxes:
            box.is_open = False  # channels, and threads without the lock, may still have the box
        self._server.tell("release", tuple(box.key for box in boxes if not box.is_gradient))


def _end_of(box: Mailbox) -> tuple[PeerLost, Departure]:
    """The error for a key whose senders have all gone, and the last departure that it reports."""
    losses = sorted(box.lost.values(), key=attrgetter("happened_at"))
    deaths = [each for each in losses if not each.clean]
    # After a death a program waits for a replacement. If that has come and closed, the next receive says so.
    last = deaths[-1] if deaths and box.joined_at > deaths[-1].happened_at else losses[-1]
    story = "; then: ".join(map(str, [*[each for each in deaths if each is not last][-3:], last]))
    story += "" if box.leader is None else f", and was rank {box.leader} of its mesh"
    role = "publisher" if box.kind == PUBLISHED else "sender"
    return PeerLost(f"no {role} of {box.key!r} is left: {story}", (deaths or losses)[-1].name, not deaths), last
