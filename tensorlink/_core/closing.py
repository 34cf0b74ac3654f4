"""The two halves of closing: delivering what was sent, and saying goodbye."""

from collections.abc import Callable, Iterator
from functools import partial

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import TensorlinkError, listed
from .effects import Log
from .many import OneToMany
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer
from .sends import Outbox, WastedGradient
from .server import Question
from .step import Step

_MENTION_AFTER = 1.0  # for a key that may simply not have been matched yet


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

    @property
    def waits_for_readers(self) -> bool:
        """And for nothing else, so that running out of time loses no message."""
        is_behind = any(peer.is_behind for peer in self._peers) or any(self._many.dispatch.unread())
        return not is_behind and not any(map(self._is_hopeful, self._outboxes.unrouted))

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
        readers = self._many.readers_behind(self._began)
        for _, reader in readers:
            self._many.hurry(reader)
        hopeful = list(filter(self._is_hopeful, self._outboxes.unrouted))
        self._mention_deserted(step, hopeful)
        # The last of each, since they tend to be settled in order.
        if hopeful:
            self._is_held_up = partial(self._is_hopeful, hopeful[-1])
        elif readers:
            self._is_held_up = partial(self._many.is_reader_behind, *readers[-1], self._began)
        elif self.waits_for_readers:
            self.complete(step, self.loss())
        else:
            self._is_held_up = lambda: any(self._many.dispatch.unread())

    def undelivered_keys(self) -> list[str]:
        keys = [failure.key for failure in self._outboxes.failures() if not failure.delivered]
        keys += [box.key for box in self._outboxes.unrouted]
        return list(dict.fromkeys(keys + [key for key, _ in self._in_transit()]))

    def describe(self) -> Blocked:
        for box in self._outboxes.unrouted:
            return box.unsent[0].describe("close")
        for key, member in [*self._in_transit(), *self._many.readers_behind(self._began)]:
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

    def loss(self) -> TensorlinkError | None:
        """The error for what has been lost on the way, if anything has."""
        departures = [failure.departure for failure in self._outboxes.failures() if not failure.delivered]
        departures += filter(None, (self._outboxes.stranded_by(box.unsent[0]) for box in self._outboxes.unrouted))
        if not departures:
            wasted = (each for each in self._outboxes.failures() if isinstance(each, WastedGradient))
            return next((each.error() for each in wasted), None)
        keys = listed(map(repr, self.undelivered_keys()))
        return departures[0].error(f"messages sent on {keys} may never have been read")

    def _is_hopeful(self, box: Outbox) -> bool:
        return bool(box.unsent) and not self._outboxes.stranded_by(box.unsent[0])

    def _in_transit(self) -> Iterator[tuple[str, MemberInfo]]:
        for peer in self._peers:
            yield from ((box.key, peer.info) for box, _, position in peer.unread.values() if position > peer.held)
        yield from ((key, worker.info) for key, worker in self._many.dispatch.unread())


class Farewell(Operation):
    """Completes when the peers have hung up and the server has answered, so that our keys are free for others."""

    def __init__(self, question: Question, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._question = question
        self._peers = peers

    def advance(self, step: Step) -> None:
        if self._question.done and not self._peers:
            self.complete(step)
