"""The two halves of closing: delivering what was sent, and saying goodbye."""

from collections.abc import Iterator

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import TensorlinkError, listed
from .effects import Log
from .many import OneToMany
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer
from .sends import Outbox
from .server import Request
from .step import Step

_MENTION_AFTER = 1.0  # for a key that may simply not have been matched yet


class Flush(Operation):
    """Completes when the receivers hold all that was sent, or what is left has no hope."""

    waits_for_readers = False  # and for nothing else, so running out of time loses no message

    def __init__(self, name: str, began: float, outboxes: Outboxes, many: OneToMany, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._name = name
        self._began = began
        self._outboxes = outboxes
        self._many = many
        self._mentioned: dict[Outbox, None] = {}
        self._peers = peers

    def advance(self, step: Step) -> None:
        """Ask the peers what they hold, and complete if there is nothing more to wait for."""
        behind = [peer for peer in self._peers if peer.held < peer.sent]
        for peer in behind:
            peer.sync()
        workers = [worker.info for _, worker in self._many.dispatch.unread()]
        readers = [reader for _, reader in self._many.readers_behind(self._began)]
        for member in workers + readers:
            self._many.hurry(member)
        hopeful = [box for box in self._outboxes.unrouted if not self._outboxes.stranded_by(box.unsent[0])]
        self._mention_deserted(step, hopeful)
        step.save(self)
        self.waits_for_readers = not (behind or workers or hopeful)
        if self.waits_for_readers and not readers:
            self.complete(step, self.loss())

    def undelivered_keys(self) -> list[str]:
        keys = [failure.key for failure in self._outboxes.failures() if not failure.delivered]
        keys += [box.key for box in self._outboxes.unrouted]
        return list(dict.fromkeys(keys + [key for key, _ in self._in_transit()]))

    def describe(self) -> Blocked:
        for box in self._outboxes.unrouted:
            return box.unsent[0].describe("close")
        for key, member in [*self._in_transit(), *self._many.readers_behind(self._began)]:
            return Blocked("close", key, [member])
        return Blocked("close", "gradients", [peer.info for peer in self._peers if peer.held < peer.sent])

    def _mention_deserted(self, step: Step, boxes: list[Outbox]) -> None:
        """A key without a receiver may get one, but often the program would rather not wait."""
        is_late = step.now - self._began > _MENTION_AFTER
        deserted = [box for box in boxes if not box.receivers() and (is_late or box.last_departure)]
        deserted = [box for box in deserted if box not in self._mentioned]
        for box in deserted:
            step.put(self._mentioned, box, None)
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
            return None
        keys = listed(map(repr, self.undelivered_keys()))
        return departures[0].error(f"messages sent on {keys} may never have been read")

    def _in_transit(self) -> Iterator[tuple[str, MemberInfo]]:
        for peer in self._peers:
            yield from ((box.key, peer.info) for box, _, position in peer.unread.values() if position > peer.held)
        yield from ((key, worker.info) for key, worker in self._many.dispatch.unread())


class Farewell(Operation):
    """Completes when the peers have hung up and the server has answered, so that our keys are free for others."""

    def __init__(self, request: Request, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._request = request
        self._peers = peers

    def advance(self, step: Step) -> None:
        if self._request.done and not self._peers:
            self.complete(step)
