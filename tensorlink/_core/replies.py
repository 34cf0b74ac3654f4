"""The replies that this member awaits, and those that it owes. A message that wants one gets exactly one."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .._base.keys import GRAD_SUFFIX
from .._channel import Message
from .departures import Departure, Neglect
from .frames import DROPPED, FAILED, FOR_AUTOGRAD, FOR_REQUEST, NO_REPLY
from .losses import WastedGradient
from .mailboxes import Gap, Mailbox, Mailboxes
from .outboxes import Outboxes
from .peer import Peer
from .sends import Send, Slot
from .step import Step

# An exception drops values as it unwinds. This pause lets its text reach the sender first.
_DROP_DELAY = 0.02

_VALUE_DROPPED = (
    "dropped the value without a backward pass through it, which a pass with inputs= skips unless it lists the value. "
    "If that is meant, it should receive under torch.no_grad() or with grad='off', or keep the value until "
    "client.backward(loss) has ended the step"
)


class Owed:
    """The reply that we owe for a message that we have taken. It is in the ledger until it has been given."""

    is_dropped = False  # the value has gone without a backward pass
    failure: str | None = None  # of its backward pass
    awaits_ack = False  # its job may yet go to another worker, which would give the reply
    received: dict[Any, Any] | None = None  # a manual receive's tensors, if any is there twice
    passed_over: tuple[Any, ...] = ()  # weakly, those of the manual receives just before it that owe no reply

    def __init__(self, box: Mailbox, message: Message, owner: Hashable) -> None:
        self.key, self.recent = box.key, box.recent
        self.peer: Peer = message.peer
        self.id = message.id
        self.wants = wants = message.wants
        self.layout = message.layout
        self.counts = box.replies if wants == FOR_REQUEST else box.gradients
        self.owner = owner  # whoever is to reply: a thread, a task, or for a gradient by hand the key


class Replies:
    def __init__(self, step: Step, outboxes: Outboxes, mailboxes: Mailboxes) -> None:
        self._step = step
        self._outboxes = outboxes
        self._mailboxes = mailboxes
        self._owed = step.ledger.owed
        self._by_hand: dict[str, deque[Slot]] = {}  # the slots whose gradients go to `recv`, in the order of the sends

    # What we await.

    def expect_by_hand(self, slot: Slot) -> None:
        self._by_hand.setdefault(slot.box.key, deque()).append(slot)

    def stop_expecting(self, send: Send) -> None:
        """For a send that had no effect."""
        slot, send.slot = send.slot, None
        if slot is not None and slot.goes_to_recv:
            self._by_hand[send.box.key].remove(slot)
            self._hand_over(send.box.key)
        elif slot is not None and slot.wants == FOR_REQUEST:  # its sender waits for the reply alone
            slot.complete(self._step, send.error)

    def on_discarded(self, send: Send) -> None:
        """Its token may be in a graph already, and then gets no gradient."""
        if send.slot is not None and send.slot.wants == FOR_AUTOGRAD:
            self.settle(send.slot, None, None)
        else:
            self.stop_expecting(send)

    def next_by_hand(self, gradient_key: str) -> Slot | None:
        """The one that a receive on `"<key>:grad"` is waiting for."""
        line = self._by_hand.get(gradient_key.removesuffix(GRAD_SUFFIX))
        return line[0] if line else None

    def on_no_reply(self, peer: Peer, message_id: int, cause: str | None) -> Slot:
        """The receiver's backward pass has failed with this cause, or without one it has dropped the value."""
        slot: Slot | None = peer.awaited.pop(message_id, None)
        if slot is None:
            raise ProtocolError("a reply that nobody expects")
        kind = Neglect if cause is None else Departure
        text = f"{peer.info.name!r} {_VALUE_DROPPED}" if cause is None else cause
        self.settle(slot, None, kind(peer.info.id, peer.info.name, text, self._step.next_number()))
        return slot

    def on_departure(self, departure: Departure, failed: list[Send], awaited: Iterable[Slot] = ()) -> None:
        for send in failed:
            if not send.admitted:
                self.stop_expecting(send)
        for slot in [*awaited, *(send.slot for send in failed if send.slot)]:
            self.settle(slot, None, departure)

    def settle(self, slot: Slot, message: Message | None, failure: Departure | None) -> None:
        slot.is_settled, slot.message = True, message
        if slot.send is not None:
            slot.send.slot = None
        if failure is None:
            slot.complete(self._step)
        else:
            slot.blame(self._step, failure, slot.hopeless)
        if slot.goes_to_recv:
            self._hand_over(slot.box.key)
        elif slot.is_dropped:
            self.on_token_dropped(slot)

    def on_token_dropped(self, slot: Slot) -> None:
        """That loses nothing, unless a gradient comes."""
        message, slot.message, slot.is_dropped, slot.is_plain = slot.message, None, True, False
        if message is not None and message.layout is not None:
            info = message.peer.info
            neglect = (
                f"it came from {info.name!r}, but the token that send() returned was dropped without a backward pass. "
                "Call token.backward(), pass it as recv(after=token), or send with grad='off'"
            )
            cause = Neglect(info.id, info.name, neglect, self._step.next_number())
            self._outboxes.losses.add(WastedGradient(slot.box.key, cause, delivered=True))

    # What we owe.

    def owed_by(self, owner: Hashable) -> Iterator[Owed]:
        """Oldest first."""
        return (owed for owed in self._owed if owed.owner == owner)

    def decline(self, owed: Owed, failure: str | None = None) -> None:
        """Reply that there is nothing to give, or with an error, unless there has been a reply."""
        owed.failure = failure = owed.failure or failure
        if failure is None and not owed.is_dropped:
            owed.peer.reply(owed, None, None, 0)
        elif owed in self._owed and not owed.awaits_ack:
            del self._owed[owed]
            if owed.peer.is_open:
                owed.peer.say(*((DROPPED, owed.id) if failure is None else (FAILED, owed.id, failure)))

    def on_value_dropped(self, owed: Owed) -> None:
        if owed in self._owed:
            owed.is_dropped = True
            self._step.later(_DROP_DELAY, partial(self.decline, owed))

    def on_acknowledged(self, owed: Owed) -> None:
        owed.awaits_ack = False
        if owed.is_dropped or owed.failure is not None:
            self.decline(owed)

    def decline_dropped(self) -> None:
        for owed in [each for each in self._owed if each.is_dropped]:
            self.decline(owed)

    def _hand_over(self, key: str) -> None:
        """Queue gradients for `recv` in the order of their sends, whatever order they came in."""
        line = self._by_hand[key]
        while line and line[0].is_settled:
            slot, number = line.popleft(), self._step.next_number()
            reply, slot.message = slot.message, None
            if slot.cause is not None:
                self._mailboxes.deliver_gradient(key, Gap(number, slot.cause, position=slot.position))
            else:
                assert reply is not None
                message = Message(number, reply.peer, reply.id, NO_REPLY, reply.layout, reply.payload)
                self._mailboxes.deliver_gradient(key, message)
        if not line:
            del self._by_hand[key]
