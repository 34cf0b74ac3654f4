"""The two halves of closing: delivering what was sent, and saying goodbye."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from operator import or_

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import TensorlinkError, listed
from .._base.ranges import Ranges
from .effects import Log
from .losses import Loss
from .many import OneToMany
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer
from .sends import Outbox
from .server import Question
from .step import Step

_MENTION_AFTER = 1.0  # for a key that may simply not have been matched yet
_NEWS_SECONDS = 1.0  # for a peer that holds all, and whose silence therefore loses nothing


class Flush(Operation):
    """Completes when the receivers hold all that was sent, or what is left has no hope."""

    _is_held_up: Callable[[], bool] = bool  # whether what the last review found is still in the way

    def __init__(self, name: str, began: float, outboxes: Outboxes, many: OneToMany, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._name = name
        self._began = began
        self._outboxes = outboxes
        self._many = many
        self._mentioned: dict[Outbox, None] = {}
        self._peers = peers
        self._asked: dict[Peer, int] = {}  # each with the sequence number of the question

    @property
    def has_delivered(self) -> bool:
        """All that has hope. It may still wait for readers that follow us in a chain, which can do without."""
        return not (
            any(peer.is_behind for peer in self._peers)
            or any(self._many.dispatch.unread())
            or any(self._many.own_readers_behind())
            or any(map(self._is_hopeful, self._outboxes.unrouted))
        )

    def begin(self, step: Step) -> None:
        """A death, or a gradient for a dropped token, may be on its way. A peer's answer cannot overtake that news."""
        for peer in self._peers:
            if peer.is_open and (peer.unread or peer.awaited or self._many.dispatch.has_served(peer)):
                peer.sync(even_if_asked=True)
                self._asked[peer] = peer.sent
        self.review(step)

    def advance(self, step: Step) -> None:
        """After every step. So it looks at no key while one thing is known to be in the way."""
        behind = [peer for peer in self._peers if peer.is_behind]
        for peer in behind:
            peer.sync()
        for worker in self._many.dispatch.workers():
            worker.say_closing()
        if not behind and not self._is_held_up():
            self.review(step)

    def review(self, step: Step) -> None:
        """Look at every key, and complete if there is nothing more to wait for."""
        readers = self._many.readers_behind()
        for key, reader in readers:
            self._many.hurry(key, reader)
        hopeful = list(filter(self._is_hopeful, self._outboxes.unrouted))
        self._mention_deserted(step, hopeful)
        # The last of each, since they tend to be settled in order.
        if hopeful:
            self._is_held_up = partial(self._is_hopeful, hopeful[-1])
        elif readers:
            self._is_held_up = partial(self._many.is_reader_behind, *readers[-1])
        elif self._awaits_news(step):
            self._is_held_up = partial(self._awaits_news, step)
        elif self.has_delivered:
            self.complete(step, self.final_error())
        else:
            self._is_held_up = lambda: any(self._many.dispatch.unread())

    def undelivered(self) -> Counter[str]:
        """How many messages, on each key. A published key counts as one."""
        counts = Counter(key for key, _ in self._in_transit())
        for loss in self._losses():
            counts[loss.key] += loss.count
        counts.update({box.key: len(box.unsent) for box in self._outboxes.unrouted})
        counts.update({key: 1 for key, _ in self._many.own_readers_behind()})
        return counts

    def describe(self) -> Blocked:
        for box in self._outboxes.unrouted:
            return box.unsent[0].describe("close")
        for send, worker in self._many.dispatch.unread():
            if self._many.dispatch.awaits_ack(send, worker):
                return Blocked(
                    "close", send.box.key, [worker.info], ["That worker has a job, and has not called ack()."]
                )
        for key, member in chain(self._in_transit(), self._many.readers_behind()):
            return Blocked("close", key, [member])
        return Blocked("close", "gradients", [peer.info for peer in self._peers if peer.is_behind])

    def _mention_deserted(self, step: Step, boxes: list[Outbox]) -> None:
        """A key without a receiver may get one, but often the program would rather not wait."""
        is_late = step.now - self._began > _MENTION_AFTER
        deserted = [box for box in boxes if not box.receivers() and (is_late or box.last_departure)]
        deserted = [box for box in deserted if box not in self._mentioned]
        for box in deserted:
            self._mentioned[box] = None
        if deserted:
            keys = listed(f"{len(box.unsent)} on {box.key!r}" for box in deserted)
            step.emit(
                Log(
                    f"{self._name!r} is closing, and waits for a receiver of its unsent messages ({keys}), because "
                    f"{deserted[0].last_departure or 'there is none'}. To drop them instead, call client.discard(key) "
                    "before close()"
                )
            )

    def final_error(self) -> TensorlinkError | None:
        """The error for what has been lost on the way, if anything has."""
        losses = self._losses()
        for box in self._outboxes.unrouted:
            if departure := self._outboxes.stranded_by(box.unsent[0]):
                losses.append(Loss(box.key, departure, Ranges(send.position for send in box.unsent)))
        if losses:
            first, counts = min(losses, key=lambda each: each.departure.clean), self.undelivered()
            numbers = reduce(or_, (each.numbers for each in losses if each.key == first.key))
            keys = listed(map(repr, dict.fromkeys([first.key, *counts])))
            text = f"{counts.total()} message(s) sent on {keys} may never have been read"
            error = replace(first, numbers=numbers).error(None if counts.total() == first.count else text)
            error.undelivered = tuple(counts)
            return error
        wasted = (each.error() for each in self._outboxes.losses if each.concerns_close)
        return next(chain(wasted, self._many.publications.failures(), self._many.holdings.failures()), None)

    def _losses(self) -> list[Loss]:
        return [each for each in self._outboxes.losses if not each.delivered]

    def _awaits_news(self, step: Step) -> bool:
        is_open = any(peer.is_open and peer.held < question for peer, question in self._asked.items())
        return is_open and step.now - self._began < _NEWS_SECONDS

    def _is_hopeful(self, box: Outbox) -> bool:
        return bool(box.unsent) and not self._outboxes.stranded_by(box.unsent[0])

    def _in_transit(self) -> Iterator[tuple[str, MemberInfo]]:
        outboxes = {(peer, number): peer.unread[number][0] for peer in self._peers for number in peer.in_transit()}
        outboxes |= {(worker, send.number): send.box for send, worker in self._many.dispatch.unread()}
        return ((box.key, peer.info) for (peer, _), box in outboxes.items())


class Farewell(Operation):
    """Completes when the peers have hung up and the server has answered, so that our keys are free for others."""

    def __init__(self, question: Question, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._question = question
        self._peers = peers

    def advance(self, step: Step) -> None:
        if self._question.done and not self._peers:
            self.complete(step)
