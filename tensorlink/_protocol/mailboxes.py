"""The receiving side of each key: the messages that have arrived and the receives that wait. No sockets.

The n-th waiting receive is entitled to the n-th message, but takes it only when it completes. So a
receive that times out, fails a check or is cancelled has consumed nothing.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import KeyConflict, TensorlinkError
from .._base.keys import ANNOUNCEMENT_SECONDS, GRAD_SUFFIX, RecentKeys
from .departures import Loss, Losses
from .peer import Message, Peer

_LOST_SENDERS_KEPT = 256
_MATCHING_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Mailbox:
    key: str
    is_gradient: bool  # holds answers for `recv("<key>:grad")`, and is unknown to the server
    messages: deque[Message | Loss] = field(default_factory=deque)  # a Loss marks a gap in the stream
    waiters: deque["Waiter"] = field(default_factory=deque)
    asked: bool = False
    asked_at: float = 0.0
    claimed: bool = False
    announced_to: Peer | None = None  # until that peer has sent on the key
    senders: dict[bytes, MemberInfo] = field(default_factory=dict)
    unheard: set[bytes] = field(default_factory=set)  # senders whose first message is on its way
    lost: dict[bytes, Loss] = field(default_factory=dict)
    loss_reported_at: float = math.inf

    def is_idle(self) -> bool:
        if self.announced_to is not None and monotonic() - self.asked_at < 2 * ANNOUNCEMENT_SECONDS:
            return False  # that peer may send without asking the server
        return not self.messages and not self.waiters


@dataclass(slots=True, eq=False)
class Waiter:
    box: Mailbox
    since: float
    in_line: bool = True
    conflict: str | None = None  # the name of the key's receiver


class Mailboxes:
    def __init__(
        self,
        losses: Losses,
        tell_server: Callable[..., None],
        is_online: Callable[[], bool],
        why_unanswered: Callable[[str, float], Loss | None],
    ) -> None:
        self.boxes: RecentKeys[Mailbox] = RecentKeys(Mailbox.is_idle, self._release)
        self.abandoned: deque[Waiter] = deque()  # finalizers put the waiters of dropped handles here
        self._last_sender: Peer | None = None  # with a key for each step, it is likely to be the next
        self._claims_come_first = False  # the last key that we claimed had no sender yet
        self._losses = losses
        self._tell_server = tell_server
        self._is_online = is_online
        self._why_unanswered = why_unanswered

    def post(self, key: str) -> Waiter:
        if self._claims_come_first and self._last_sender and key not in self.boxes and not key.endswith(GRAD_SUFFIX):
            self._last_sender.announce_claim(key, granted=False)  # first, since it races with that peer's send
            self._open(key).announced_to = self._last_sender
        box = self._open(key)
        waiter = Waiter(box, monotonic())
        box.waiters.append(waiter)
        return waiter

    def withdraw(self, waiter: Waiter) -> None:
        if waiter.in_line:
            waiter.in_line = False
            waiter.box.waiters.remove(waiter)

    def withdraw_abandoned(self) -> None:
        while self.abandoned:
            self.withdraw(self.abandoned.popleft())

    def is_ready(self, waiter: Waiter) -> bool:
        """Whether `peek` has a message or an error for this waiter."""
        if self.abandoned:
            self.withdraw_abandoned()
        box = waiter.box
        if box.messages and box.waiters.index(waiter) < len(box.messages):
            return True
        return waiter.conflict is not None or (not box.senders and self._loss_for(waiter) is not None)

    def is_matching(self, waiter: Waiter) -> bool:
        """Whether a message that was sent before this key's first receive may still be a moment away."""
        box = waiter.box
        unsettled = bool(box.unheard) or (not box.claimed and not box.is_gradient and self._is_online())
        return unsettled and monotonic() - box.asked_at < _MATCHING_SECONDS

    def peek(self, waiter: Waiter) -> Message:
        box = waiter.box
        position = box.waiters.index(waiter)
        if position >= len(box.messages):
            raise self._error_for(waiter)
        message = box.messages[position]
        if isinstance(message, Loss):
            del box.messages[position]
            what = "an answer is missing from" if box.is_gradient else "messages may be missing from"
            raise message.error(f"{what} {box.key!r}")
        return message

    def take(self, waiter: Waiter) -> None:
        box = waiter.box
        position = box.waiters.index(waiter)
        del box.messages[position], box.waiters[position]
        waiter.in_line = False

    def put_back(self, key: str, message: Message) -> None:
        self._open(key).messages.appendleft(message)

    def deliver(self, key: str, message: Message) -> None:
        box = self._open(key)  # if we had forgotten the key, the server has kept it ours for this sender
        self._last_sender = peer = message.peer
        info = peer.info
        if box.announced_to is peer:
            box.announced_to = None
        if info.id not in box.senders:
            self._add_sender(box, info)
        if box.unheard:
            box.unheard.discard(info.id)
        box.messages.append(message)

    def deliver_answer(self, key: str, answer: Message | Loss) -> None:
        self._open(key + GRAD_SUFFIX).messages.append(answer)

    def unread(self) -> Iterator[tuple[str, int]]:
        for key, box in self.boxes.items():
            messages = [each for each in box.messages if isinstance(each, Message)]
            if count := sum(not box.is_gradient or each.layout.skeleton is not None for each in messages):
                yield key, count

    def restore(self) -> None:
        for key, box in self.boxes.items():
            if box.asked:
                self._tell_server("claim", key)

    def on_claimed(self, key: str) -> None:
        if (box := self.boxes.get(key)) and not box.claimed:
            box.claimed = True
            self._claims_come_first = not box.senders
            if box.announced_to is None and box.waiters and not box.senders:
                box.announced_to = self._last_sender
            if box.announced_to is not None:
                box.announced_to.announce_claim(key, granted=True)

    def on_conflict(self, key: str, receiver: str) -> None:
        if box := self.boxes.get(key):
            box.asked = box.claimed = False
            for waiter in box.waiters:
                waiter.conflict = receiver

    def on_sender(self, key: str, info: MemberInfo) -> None:
        box = self.boxes.get(key)
        if box is not None and info.id not in box.senders:
            self._add_sender(box, info)
            box.unheard.add(info.id)

    def on_lost(self, loss: Loss) -> None:
        for box in self.boxes.values():
            if box.senders.pop(loss.member, None) is not None:
                box.unheard.discard(loss.member)
                box.lost[loss.member] = loss
                if len(box.lost) > _LOST_SENDERS_KEPT:
                    del box.lost[next(iter(box.lost))]

    def _open(self, key: str) -> Mailbox:
        box = self.boxes.get(key)
        if box is None:
            box = self.boxes.add(key, Mailbox(key, key.endswith(GRAD_SUFFIX)))
        else:
            self.boxes.move_to_end(key)
        if not box.asked and not box.is_gradient:
            box.asked, box.asked_at = True, monotonic()
            self._tell_server("claim", key)
        return box

    def _release(self, keys: list[str]) -> None:
        self._tell_server("release", [key for key in keys if not key.endswith(GRAD_SUFFIX)])

    def _add_sender(self, box: Mailbox, info: MemberInfo) -> None:
        if box.loss_reported_at < math.inf:
            box.lost.clear()
            box.loss_reported_at = math.inf
        elif gap := box.lost.pop(info.id, None):  # it is back after a broken link that nobody has heard of
            box.messages.append(gap)
        box.senders[info.id] = info

    def _loss_for(self, waiter: Waiter) -> Loss | None:
        """For a key without senders: the loss that this waiter should hear of."""
        box = waiter.box
        if box.lost and box.loss_reported_at >= waiter.since:
            return next(reversed(box.lost.values()))
        if box.is_gradient:
            return self._why_unanswered(box.key.removesuffix(GRAD_SUFFIX), waiter.since)
        if box.claimed or not self._is_online():
            return self._losses.unheard_death(waiter.since)
        return None

    def _error_for(self, waiter: Waiter) -> TensorlinkError:
        box = waiter.box
        if waiter.conflict is not None:
            return KeyConflict(f"{waiter.conflict!r} already receives on {box.key!r}, and a key has one receiver")
        loss = self._loss_for(waiter)
        assert loss is not None
        if loss not in box.lost.values():
            return loss.error(f"nobody sends on {box.key!r} yet, and a member of the group has gone")
        box.loss_reported_at = min(box.loss_reported_at, monotonic())
        for each in box.lost.values():
            each.mark_reported()
        earlier = [str(each) for each in box.lost.values() if each is not loss and not each.clean][-3:]
        return loss.error(f"no sender of {box.key!r} is left" + "".join(f": {each}; then" for each in earlier))
