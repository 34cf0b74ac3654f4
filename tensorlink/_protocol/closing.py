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


class Flush(Operation):
    """Completes when the receivers hold all that was sent, or what is left has no hope."""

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
        unsettled = [member for _, member in self._many.unsettled(self._began)]
        for member in unsettled:
            self._many.hurry(member)
        hopeful = [box for box in self._outboxes.unrouted if not self._outboxes.stranded_by(box.unsent[0])]
        self._mention_deserted(step, hopeful)
        if not (behind or unsettled or hopeful):
            self.complete(step, self._loss())

    def undelivered_keys(self) -> list[str]:
        keys = [failure.key for failure in self._outboxes.failures() if not failure.delivered]
        keys += [box.key for box in self._outboxes.unrouted]
        return list(dict.fromkeys(keys + [key for key, _ in self._in_transit()]))

    def describe(self) -> Blocked:
        for box in self._outboxes.unrouted:
            return box.unsent[0].describe("close")
        for key, member in self._in_transit():
            return Blocked("close", key, [member])
        return Blocked("close", "gradients", [peer.info for peer in self._peers if peer.held < peer.sent])

    def _mention_deserted(self, step: Step, boxes: list[Outbox]) -> None:
        """A key whose receiver has left may get another, but more often the program would rather not wait."""
        deserted = [box for box in boxes if box.deserted_by() and box not in self._mentioned]
        for box in deserted:
            step.put(self._mentioned, box, None)
        if deserted:
            keys = listed(f"{len(box.unsent)} on {box.key!r}" for box in deserted)
            step.emit(
                Log(
                    f"{self._name!r} is closing, and waits for a new receiver of its unsent messages ({keys}), because "
                    f"{deserted[0].deserted_by()}. To drop them instead, call client.discard(key) before close()"
                )
            )

    def _loss(self) -> TensorlinkError | None:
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
        yield from self._many.unsettled(self._began)


class Farewell(Operation):
    """Completes when the peers have hung up and the server has answered, so that our keys are free for others."""

    def __init__(self, request: Request, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._request = request
        self._peers = peers

    def advance(self, step: Step) -> None:
        if self._request.done and not self._peers:
            self.complete(step)
