"""The answers that this client is owed, and those that it owes. Each message gets exactly one."""

import threading
from collections import deque
from dataclasses import dataclass

from tensorlink_server.wire.protocol import ProtocolError

from .._base.errors import warn
from .._base.keys import GRAD_SUFFIX
from .._base.stats import Stats
from .._memory.payload import EMPTY, Payload
from .._values.capture import Flattened
from .._values.encode import flatten
from .._values.layout import Layout, parse_layout
from .departures import Loss
from .mailboxes import Mailboxes
from .outboxes import Outgoing
from .peer import FOR_HAND, NO_ANSWER, Message, Peer

_NOTHING = parse_layout(flatten(None).layout)


@dataclass(slots=True, eq=False)
class Expected:
    """The answer to a message that we sent."""

    message: Outgoing
    settled: bool = False
    answer: Message | Loss | None = None
    spent: bool = False  # a backward pass has taken it
    dropped: bool = False  # the token is gone, so none ever will


@dataclass(slots=True, eq=False)
class Debt:
    """The answer that we owe for a message that we received."""

    key: str
    peer: Peer
    message_id: int
    wants: int
    layout: Layout
    book: dict["Debt", None]  # the ordered set that lists it while it is open
    is_open: bool = True


class _ThreadBook(threading.local):
    def __init__(self) -> None:
        self.debts: dict[Debt, None] = {}


class Ledger:
    def __init__(self, mailboxes: Mailboxes, stats: Stats) -> None:
        self.dropped: deque[Debt] = deque()  # finalizers put the debts of dropped values here
        self._mailboxes = mailboxes
        self._stats = stats
        self._expected: dict[int, Expected] = {}
        self._expected_by_hand: dict[str, deque[Expected]] = {}
        self._owed_by_hand: dict[str, dict[Debt, None]] = {}
        self._this_thread = _ThreadBook()

    def expect(self, message: Outgoing) -> Expected:
        self._expected[message.id] = expected = Expected(message)
        if message.wants == FOR_HAND:
            self._expected_by_hand.setdefault(message.box.key, deque()).append(expected)
        return expected

    def stop_expecting(self, message: Outgoing) -> None:
        """For a send that had no effect."""
        expected = self._expected.pop(message.id, None)
        if expected is not None and message.wants == FOR_HAND:
            self._expected_by_hand[message.box.key].remove(expected)
            self._hand_over(message.box.key)

    def next_by_hand(self, key: str) -> Outgoing | None:
        """The message whose answer `recv("<key>:grad")` is waiting for."""
        line = self._expected_by_hand.get(key)
        return line[0].message if line else None

    def on_answer(self, peer: Peer, message_id: int, answer: Message | Loss | None) -> None:
        expected = self._expected.get(message_id)
        if expected is None or expected.message.peer is not peer:
            raise ProtocolError("an answer that nobody expects")
        self._settle(expected, answer)

    def on_lost(self, peer: Peer | None, loss: Loss, failed: list[Outgoing]) -> None:
        for message in failed:
            if not message.admitted:
                self.stop_expecting(message)
        for expected in list(self._expected.values()):
            if expected.message.failure is not None or (peer is not None and expected.message.peer is peer):
                self._settle(expected, loss)

    def on_token_dropped(self, expected: Expected) -> None:
        expected.dropped = True
        self.warn_if_wasted(expected)

    @staticmethod
    def warn_if_wasted(expected: Expected) -> None:
        if expected.dropped and isinstance(answer := expected.answer, Message):
            expected.answer = None
            warn(
                f"a gradient for {expected.message.box.key!r} came from {answer.peer.info.name!r}, but the "
                "token that send() returned was dropped without a backward pass. Call token.backward(), "
                "pass it as recv(after=token), or send with grad='off'"
            )

    def owe(self, key: str, message: Message, by_hand: bool) -> Debt:
        book = self._owed_by_hand.setdefault(key, {}) if by_hand else self._this_thread.debts
        debt = Debt(key, message.peer, message.id, message.wants, message.layout, book)
        book[debt] = None
        return debt

    def oldest_by_hand(self, key: str) -> Debt | None:
        return next(iter(self._owed_by_hand.get(key, ())), None)

    def of_this_thread(self) -> list[Debt]:
        return list(self._this_thread.debts)

    def pay(self, debt: Debt, value: Flattened, payload: Payload) -> None:
        self.cancel(debt)
        if debt.peer.loss is None:
            debt.peer.send_answer(debt.message_id, value.layout, payload, None)
            self._stats.count(debt.key + GRAD_SUFFIX, debt.peer.route_of(payload), value.nbytes)

    def decline(self, debt: Debt, failure: str | None = None) -> None:
        """Answer "none", or with an error."""
        if debt.is_open:
            self.cancel(debt)
            debt.peer.send_answer(debt.message_id, None, EMPTY, failure)

    def decline_dropped(self) -> None:
        while self.dropped:
            self.decline(self.dropped.popleft())

    def cancel(self, debt: Debt) -> None:
        debt.is_open = False
        del debt.book[debt]
        if not debt.book and self._owed_by_hand.get(debt.key) is debt.book:
            del self._owed_by_hand[debt.key]

    def _settle(self, expected: Expected, answer: Message | Loss | None) -> None:
        message = expected.message
        del self._expected[message.id]
        expected.settled, expected.answer = True, answer
        if message.wants == FOR_HAND:
            self._hand_over(message.box.key)
        else:
            self.warn_if_wasted(expected)

    def _hand_over(self, key: str) -> None:
        """Queue answers for `recv` in the order of their sends, whatever order they came in."""
        line = self._expected_by_hand[key]
        while line and line[0].settled:
            expected = line.popleft()
            answer, expected.answer = expected.answer, None
            if answer is None:
                sent = expected.message
                assert sent.peer is not None
                answer = Message(sent.peer, sent.id, NO_ANSWER, _NOTHING, EMPTY, receipt_due=False)
            self._mailboxes.deliver_answer(key, answer)
        if not line:
            del self._expected_by_hand[key]
