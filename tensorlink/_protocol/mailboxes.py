"""The receiving side of each key: the messages that have arrived, and the receives that are in line for them.

The n-th receive in line is entitled to the n-th message, but takes it only when the program asks for the value. So a
receive that times out, fails a check or is cancelled has consumed nothing.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, SHARED, SOLE, MemberInfo, printable

from .._base.errors import KeyConflict, TensorlinkError
from .._base.keys import GRAD_SUFFIX
from .departures import Departure, Departures
from .frames import CLAIM, FOR_REPLY
from .lookups import ANNOUNCEMENT_SECONDS
from .operation import Blocked, Operation
from .peer import Peer
from .recent import RecentKeys
from .server import Server
from .step import Step, position

_LOST_SENDERS_KEPT = 256
_MATCHING_SECONDS = 1.0
_CALLS = {SOLE: "recv()", SHARED: "recv(shared=True)", PUBLISHED: "latest()"}


@dataclass(eq=False)
class Message:
    number: int  # in the order of arrival
    peer: Peer
    id: int
    wants: int
    layout: Any  # parsed; None for an answer that holds no gradient
    payload: Any
    receipt_due: bool = False


@dataclass(eq=False)
class Gap:
    """Stands in a mailbox where messages may be missing."""

    number: int
    departure: Departure
    error: TensorlinkError | None = None  # if a receive has had it already, and put it back


@dataclass(eq=False)
class Mailbox:
    key: str
    is_gradient: bool  # holds answers for `recv("<key>:grad")`, and is unknown to the server
    kind: str
    messages: deque[Message | Gap] = field(default_factory=deque)
    receives: deque["Receive"] = field(default_factory=deque)
    asked: bool = False
    asked_at: float = 0.0
    claimed: bool = False
    announced_to: Peer | None = None  # until that peer has sent on the key
    senders: dict[bytes, MemberInfo] = field(default_factory=dict)
    unheard: dict[bytes, None] = field(default_factory=dict)  # senders whose first message is on its way
    lost: dict[bytes, Departure] = field(default_factory=dict)
    lost_reported_at: float = math.inf
    is_pinned: bool = False  # it must not be forgotten
    hint: Any = None  # the fast path's guess at the next message's layout, which the protocol ignores

    def is_steady(self) -> bool:
        """Whether a message from a known sender would only join the queue."""
        return self.asked and self.kind is SOLE and not (self.receives or self.unheard or self.announced_to)

    def mail(self) -> list[Message]:
        return [each for each in self.messages if isinstance(each, Message)]


class Receive(Operation):
    """A place in a mailbox's line. It completes when a message is there for it, or none will come."""

    kind = SOLE  # of key that it expects
    worker: Hashable = None  # on a shared key, the thread or task that is waiting for it or has taken its message
    number = 0  # its place in line
    since = 0  # the moment at which the call began
    box: Mailbox  # once it has been posted
    in_line = False
    taken: Message | None = None
    owed: Any = None  # the gradient for what it has taken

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
        if self.in_line and (ahead := position(box.receives, self)):
            notes.append(f"{ahead} earlier receives are ahead in line; wait() for their handles, or cancel() them.")
        return Blocked(kind, box.key, list(box.senders.values()), notes)


class Mailboxes:
    last_sender: Peer | None = None  # with a key for each step, it is likely to be the next
    _claims_come_first = False  # the last key that we claimed had no sender yet

    def __init__(self, step: Step, server: Server, departures: Departures) -> None:
        self.boxes: RecentKeys[Mailbox] = RecentKeys(step, self._is_idle, self._on_forgotten)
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
            step.pop(self.boxes, key)  # the server had refused it
        box = self._open(key, receive.kind)
        if announced_to is not None:
            box.announced_to = announced_to
        step.save(receive)
        receive.number, receive.box, receive.in_line = step.next_number(), box, True
        receive.since = receive.since or receive.number
        receive.done = len(box.receives) < len(box.messages)
        step.enqueue(box.receives, receive)

    def take(self, receive: Receive) -> Message:
        step, box, message = self._step, receive.box, receive.peek()
        assert isinstance(message, Message)
        step.dequeue(box.messages, message)
        step.dequeue(box.receives, receive)
        step.save(receive)
        receive.in_line, receive.taken = False, message
        return message

    def put_back(self, receive: Receive, message: Message) -> None:
        """Undo `take`. Both go back to their old places in line."""
        step, box = self._step, self._open(receive.key, receive.kind)
        step.save(receive)
        receive.box, receive.in_line, receive.taken = box, True, None
        step.enqueue(box.messages, message)
        step.enqueue(box.receives, receive)
        entitled = len(box.messages)
        if position(box.receives, receive) >= entitled:  # an earlier receive has been put back meanwhile
            receive.reopen(step)
            box.receives[entitled - 1].complete(step)

    def append(self, box: Mailbox, entry: Message | Gap) -> None:
        self._step.enqueue(box.messages, entry)
        if len(box.messages) <= len(box.receives):
            box.receives[len(box.messages) - 1].complete(self._step)

    def withdraw(self, box: Mailbox, message: Message) -> None:
        """Undo `append`. The last receive that was entitled to a message waits again."""
        self._step.dequeue(box.messages, message)
        if len(box.messages) < len(box.receives):
            box.receives[len(box.messages)].reopen(self._step)

    def fail(self, receive: Receive, error: TensorlinkError, cause: Departure | None = None) -> None:
        """Take a receive out of its line, which moves those behind it up."""
        step, box = self._step, receive.box
        step.dequeue(box.receives, receive)
        receive.complete(step, error, cause)
        receive.in_line = False
        if 0 < len(box.messages) <= len(box.receives) and not (successor := box.receives[len(box.messages) - 1]).done:
            successor.complete(step)

    def take_gap(self, receive: Receive, gap: Gap) -> None:
        box = receive.box
        self._step.dequeue(box.messages, gap)
        what = "an answer is missing from" if box.is_gradient else "messages may be missing from"
        self.fail(receive, gap.error or gap.departure.error(f"{what} {box.key!r}"), gap.departure)
        receive.number = gap.number  # the place to which its error would go back

    def put_back_error(self, receive: Receive) -> None:
        if receive.cause is not None:
            self.append(self._open(receive.key, receive.kind), Gap(receive.number, receive.cause, receive.error))
            self._step.save(receive)
            receive.cause = None

    def judge(self, receive: Receive) -> None:
        """Fail a receive on a key without senders, if there is a departure that it should hear of."""
        box = receive.box
        if box.senders:
            return
        if box.lost and box.lost_reported_at >= receive.since:
            *earlier, last = sorted(box.lost.values(), key=lambda departure: departure.happened_at)
            deaths = "".join(f": {each}; then" for each in [each for each in earlier if not each.clean][-3:])
            role = "publisher" if box.kind == PUBLISHED else "sender"
            self.fail(receive, last.error(f"no {role} of {box.key!r} is left{deaths}"), last)
        elif (box.claimed or not self._server.online) and (death := self._departures.unreported_death(receive.since)):
            self.blame_unmatched(receive, death)

    def blame_unmatched(self, receive: Receive, departure: Departure) -> None:
        verb = "publishes" if receive.kind == PUBLISHED else "sends on"
        context = f"nobody {verb} {receive.key!r} yet, and a member of the group has gone"
        self.fail(receive, departure.error(context), departure)

    def on_reported(self, receive: Receive, departure: Departure) -> None:
        step, box = self._step, receive.box
        losses = list(box.lost.values())
        if departure not in losses:
            return
        # Between the error and its report, a successor may have come, and even gone. That is news for another time.
        later = [each for each in losses[losses.index(departure) :] if each.happened_at > departure.happened_at]
        step.save(box)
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

    def deliver(self, key: str, message: Message) -> Mailbox:
        step, peer = self._step, message.peer
        box = self._open(key)  # if we had forgotten the key, the server has kept it ours for this sender
        if self.last_sender is not peer:
            step.save(self)
            self.last_sender = peer
        if box.announced_to is peer:
            step.save(box)
            box.announced_to = None
        if peer.info.id not in box.senders:
            self.add_sender(box, peer.info)
            message.number = step.next_number()  # behind any gap
        if box.unheard:
            step.pop(box.unheard, peer.info.id)
        self.append(box, message)
        return box

    def deliver_answer(self, key: str, answer: Message | Gap) -> None:
        self.append(self._open(key + GRAD_SUFFIX), answer)

    def unread(self) -> Iterator[tuple[str, int]]:
        for key, box in self.boxes.items():
            # A request's sender hears that it went unread.
            count = sum(each.layout is not None and each.wants != FOR_REPLY for each in box.mail())
            if count and box.kind != PUBLISHED:
                yield key, count

    def claim_again(self) -> None:
        for key, box in self.boxes.items():
            if box.asked:
                self._server.tell(box.kind, key)

    def on_claimed(self, key: str) -> None:
        box = self.boxes.get(key)
        if box is None or box.claimed:
            return
        self._step.save(self)
        self._step.save(box)
        box.claimed = True
        if box.kind is not SOLE:
            return
        self._claims_come_first = not box.senders
        if box.announced_to is None and box.receives and not box.senders:
            box.announced_to = self.last_sender
        self._announce(box.announced_to, key, granted=True)

    def on_conflict(self, key: str, kind: str, reason: str) -> None:
        if (box := self.boxes.get(key)) and box.kind == kind:
            self._step.save(box)
            box.asked = box.claimed = False
            for receive in [each for each in box.receives if not each.done]:
                self.fail(receive, KeyConflict(printable(reason)))

    def on_sender(self, key: str, sender: MemberInfo) -> None:
        box = self.boxes.get(key)
        if box is not None and sender.id not in box.senders:
            self.add_sender(box, sender)
            self._step.put(box.unheard, sender.id, None)

    def add_sender(self, box: Mailbox, sender: MemberInfo) -> None:
        step = self._step
        if box.lost_reported_at < math.inf:
            step.save(box)
            box.lost, box.lost_reported_at = {}, math.inf
        elif (departure := step.pop(box.lost, sender.id)) and box.kind is SOLE:  # back after an unreported break
            self.append(box, Gap(step.next_number(), departure))
        step.put(box.senders, sender.id, sender)

    def on_departure(self, departure: Departure) -> None:
        step, member = self._step, departure.member
        for box in [box for box in self.boxes.values() if member in box.senders]:
            step.pop(box.senders, member)
            step.pop(box.unheard, member)
            step.put_recent(box.lost, member, departure, _LOST_SENDERS_KEPT)

    def _open(self, key: str, kind: str = SOLE) -> Mailbox:
        box = self.boxes.get(key)
        if box is None:
            box = self.boxes.add(key, Mailbox(key, key.endswith(GRAD_SUFFIX), kind))
        else:
            self.boxes.move_to_end(key)
        if not box.asked and not box.is_gradient:
            self._step.save(box)
            box.asked, box.asked_at = True, self._step.now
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
        self._server.tell("release", tuple(box.key for box in boxes if not box.is_gradient))
