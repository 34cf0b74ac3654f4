"""The gradients that this member is owed, and those that it owes. Each message gets exactly one answer."""

from collections import deque
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .._base.keys import GRAD_SUFFIX
from .departures import Departure
from .frames import ANSWER, FOR_AUTOGRAD, FOR_HAND, FOR_REPLY, NO_ANSWER
from .mailboxes import Gap, Mailboxes, Message
from .operation import Operation
from .peer import Peer
from .recent import Traffic, size_on_wire
from .sends import Outbox, Send
from .step import Step


class Gradient(Operation):
    """The answer to a message that we sent."""

    settled = False  # the answer has come, or never will
    answer: Message | None = None

    def __init__(self, send: Send) -> None:
        self.callbacks = []
        self.number = send.number
        self.send = send

    @property
    def hopeless(self) -> str:
        what = "reply will come from the service" if self.send.wants == FOR_REPLY else "gradient will come for"
        return f"no {what} {self.send.box.key!r}"


@dataclass(eq=False)
class OwedGradient:
    """The answer that we owe for a message that we received."""

    number: int
    key: str
    peer: Peer
    message_id: int
    wants: int
    layout: Any
    owner: Hashable  # whoever is to answer: a thread, a task, or for a manual answer the key
    is_open: bool = True
    received: dict[Any, Any] = field(default_factory=dict)  # a manual receive's tensors, if any is there twice


class Gradients:
    def __init__(self, step: Step, mailboxes: Mailboxes, traffic: Traffic) -> None:
        self._step = step
        self._mailboxes = mailboxes
        self._traffic = traffic
        self._expected: dict[int, Gradient] = {}
        self._expected_by_hand: dict[str, deque[Gradient]] = {}
        self._owed: dict[Hashable, deque[OwedGradient]] = {}

    def expect(self, send: Send) -> Gradient:
        gradient = Gradient(send)
        self._step.put(self._expected, send.number, gradient)
        if send.wants == FOR_HAND:
            self._step.enqueue(self._line(self._expected_by_hand, send.box.key), gradient)
        return gradient

    def stop_expecting(self, send: Send) -> None:
        """For a send that had no effect."""
        gradient = self._step.pop(self._expected, send.number)
        if gradient is not None and send.wants == FOR_HAND:
            self._step.dequeue(self._expected_by_hand[send.box.key], gradient)
            self._hand_over(send.box.key)
        elif gradient is not None and send.wants == FOR_REPLY:  # its sender waits for the reply alone
            gradient.complete(self._step, send.error)

    def on_discarded(self, send: Send) -> None:
        """Its token may be in a graph already, and then gets no gradient."""
        if send.wants == FOR_AUTOGRAD:
            self._settle(self._expected[send.number], None, None)
        else:
            self.stop_expecting(send)

    def next_by_hand(self, gradient_key: str) -> Send | None:
        """The message whose answer a receive on `"<key>:grad"` is waiting for."""
        line = self._expected_by_hand.get(gradient_key.removesuffix(GRAD_SUFFIX))
        return line[0].send if line else None

    def on_answer(self, peer: Peer, message_id: int, answer: Message | None, failure: Departure | None) -> None:
        if message_id not in peer.unanswered:
            raise ProtocolError("an answer that nobody expects")
        self._step.pop(peer.unanswered, message_id)
        self._settle(self._expected[message_id], answer, failure)

    def on_departure(
        self, departure: Departure, failed: list[Send], unanswered: list[int], unread: Container[int] = ()
    ) -> None:
        for send in failed:
            if not send.admitted:
                self.stop_expecting(send)
        for message_id in unanswered + [send.number for send in failed]:
            if gradient := self._expected.get(message_id):
                self._settle(gradient, None, departure)
                if gradient.send.wants == FOR_REPLY and (gradient.send.failure or message_id in unread):
                    self._discount_request(gradient.send.box)

    def owe(self, key: str, message: Message, owner: Hashable) -> OwedGradient:
        number = self._step.next_number()
        owed = OwedGradient(number, key, message.peer, message.id, message.wants, message.layout, owner)
        self._step.enqueue(self._line(self._owed, owner), owed)
        return owed

    def owed_by(self, owner: Hashable) -> deque[OwedGradient]:
        """Oldest first."""
        return self._owed.get(owner) or deque()

    def answer(self, owed: OwedGradient, layout: bytes | None, payload: Any, nbytes: int, failure: str | None) -> None:
        self.drop(owed)
        if owed.peer.departure is None:
            owed.peer.say(ANSWER, owed.message_id, layout, failure, payload=payload)
            if layout is not None:
                route = owed.peer.route_of(payload.device)
                self._traffic.count(_answers_on(owed.key, owed.wants), route, 1, nbytes, size_on_wire(payload))

    def drop(self, owed: OwedGradient) -> None:
        step, line = self._step, self._owed[owed.owner]
        step.save(owed)
        owed.is_open = False
        step.dequeue(line, owed)
        if not line:
            step.pop(self._owed, owed.owner)

    def _discount_request(self, box: Outbox) -> None:
        """A request reports its own loss, so a later call need only report that of the key's other messages."""
        if (failure := box.failure) is not None:
            self._step.save(box)
            self._step.save(failure)
            failure.unread -= 1
            box.failure = failure if failure.unread else None

    def _line(self, lines: dict[Any, deque[Any]], name: Hashable) -> deque[Any]:
        if name not in lines:
            self._step.put(lines, name, deque())
        return lines[name]

    def _settle(self, gradient: Gradient, answer: Message | None, failure: Departure | None) -> None:
        step, key = self._step, gradient.send.box.key
        step.pop(self._expected, gradient.number)
        if failure is None:
            gradient.complete(step)
        else:
            gradient.blame(step, failure, gradient.hopeless)
        gradient.settled, gradient.answer = True, answer
        if gradient.send.wants == FOR_HAND:
            self._hand_over(key)
        elif answer is not None:
            route = answer.peer.route_of(answer.layout.has_cuda)
            name = _answers_on(key, gradient.send.wants)
            self._traffic.count(name, route, 1, answer.layout.nbytes, size_on_wire(answer.payload))

    def _hand_over(self, key: str) -> None:
        """Queue answers for `recv` in the order of their sends, whatever order they came in."""
        step, line = self._step, self._expected_by_hand[key]
        while line and line[0].settled:
            gradient, number = line[0], step.next_number()
            step.dequeue(line, gradient)
            if gradient.cause is not None:
                self._mailboxes.deliver_answer(key, Gap(number, gradient.cause))
                continue
            answer, peer = gradient.answer, gradient.send.peer
            assert peer is not None
            layout, payload = (None, None) if answer is None else (answer.layout, answer.payload)
            self._mailboxes.deliver_answer(key, Message(number, peer, gradient.number, NO_ANSWER, layout, payload))
            step.save(gradient)
            gradient.answer = None
        if not line:
            step.pop(self._expected_by_hand, key)


def _answers_on(key: str, wants: int) -> str:
    """Their name in the statistics."""
    return key + (":reply" if wants == FOR_REPLY else GRAD_SUFFIX)
