"""The terms on which the accelerator may move a key's messages by itself, and the booking of what it has moved.

Terms hold only until the next step, and the journal is booked before that step. So the accelerator never acts on old
state, and no step sees the books without its messages.
"""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from .frames import NO_ANSWER
from .mailboxes import Mailboxes, Message, Receive
from .outboxes import Outboxes
from .peer import Peer
from .recent import Traffic
from .sends import Outbox
from .shortcuts import Shortcuts
from .step import Step

# For a message that was sent: its terms, size, id and cost. For one that was taken: its terms, size and receipts.
Journal = list[tuple[Any, ...]]


@dataclass(slots=True, eq=False)
class SendTerms:
    key: str
    peer: Peer
    box: Outbox
    credit: float  # sends may go on while all in the journal have cost no more than this


@dataclass(slots=True, eq=False)
class ReceiveTerms:
    key: str
    peer: Peer
    hint: Any
    number: int  # the place in the mailbox to which a message would go back
    patience: float = 0.0  # how long the accelerator may wait for one

    def as_receive(self, layout: Any, payload: Any) -> Receive:
        """One that has taken this message."""
        receive = Receive(self.key)
        receive.number, receive.done = self.number, True
        receive.taken = Message(self.number, self.peer, 0, NO_ANSWER, layout, payload)
        return receive


class Permits:
    def __init__(
        self, step: Step, shortcuts: Shortcuts, outboxes: Outboxes, mailboxes: Mailboxes, traffic: Traffic
    ) -> None:
        self._step = step
        self._shortcuts = shortcuts
        self._outboxes = outboxes
        self._credit = outboxes.credit
        self._mailboxes = mailboxes
        self._traffic = traffic

    def to_send(self, key: str) -> SendTerms | None:
        """Like `to_receive`, it changes nothing, and bears a step that runs meanwhile."""
        peer, box, credit = self._shortcuts.steady_peer(key), self._outboxes.boxes.get(key), self._credit
        if peer is None or box is None or peer.is_self:
            return None
        return SendTerms(key, peer, box, min(credit.limit - box.unread_bytes, credit.threshold - credit.total))

    def to_receive(self, key: str) -> ReceiveTerms | None:
        """For a key whose one sender sent last, so that the next message is the next on that link."""
        box, peer = self._mailboxes.boxes.get(key), self._mailboxes.last_sender
        if box is None or box.hint is None or box.messages or peer is None or not box.is_steady():
            return None
        if peer.leaving or peer.is_self or peer.is_short_of_credit or peer.departure is not None:
            return None
        if len(box.senders) > 1 or peer.info.id not in box.senders:
            return None
        return ReceiveTerms(key, peer, box.hint, self._step.next_number())

    def book(self, journal: Journal) -> list[Peer]:
        """Empty the journal into the books. Returns the peers that gave a receipt for no message."""
        entries = self._step.drain(journal)
        runs: dict[Any, Journal] = {entry[0]: [] for entry in entries}
        for terms in runs:
            self._step.save(terms.peer)
        for entry in entries:
            terms = entry[0]
            if type(terms) is SendTerms:  # a message's place among all that its peer was sent
                terms.peer.sent += 1
                entry += (terms.peer.sent,)
            runs[terms].append(entry)
        for terms, run in runs.items():
            nbytes = sum([entry[1] for entry in run])
            self._traffic.count(terms.key, terms.peer.link.route, len(run), nbytes, nbytes)
            if type(terms) is SendTerms:
                self._book_sent(terms, run)
        taken = [(terms, run) for terms, run in runs.items() if type(terms) is ReceiveTerms]
        return [terms.peer for terms, run in taken if not self._book_taken(terms, run)]

    def _book_sent(self, terms: SendTerms, run: Journal) -> None:
        box = terms.box
        self._outboxes.boxes.move_to_end(terms.key)
        self._step.put_new(terms.peer.unread, {number: (box, cost, place) for _, _, number, cost, place in run})
        self._step.save(box)
        self._credit.charge(box, len(run), sum([entry[3] for entry in run]))
        self._credit.warn_if_high(self._outboxes.boxes.values())

    def _book_taken(self, terms: ReceiveTerms, run: Journal) -> bool:
        peer, receipts = terms.peer, tuple(chain.from_iterable([entry[2] for entry in run]))
        self._mailboxes.boxes.move_to_end(terms.key)
        peer.received += len(run)
        peer.schedule_receipts(is_large=False)
        if len(peer.unread.keys() & receipts) < len(receipts):
            return False
        self._outboxes.on_receipts(peer, receipts)
        return True
