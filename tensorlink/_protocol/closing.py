"""The two halves of closing: delivering what was sent, and saying goodbye."""

from collections.abc import Iterator

from .._base.errors import PeerLost, listed
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer
from .server import Request
from .step import Step


class Flush(Operation):
    """Completes when the receivers hold all that was sent, or what is left has no hope."""

    def __init__(self, outboxes: Outboxes, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._outboxes = outboxes
        self._peers = peers

    def advance(self, step: Step) -> None:
        """Ask the peers what they hold, and complete if there is nothing more to wait for."""
        behind = [peer for peer in self._peers if peer.held < peer.sent]
        for peer in behind:
            peer.sync()
        if not behind and all(self._outboxes.stranded_by(box.unsent[0]) for box in self._outboxes.unrouted):
            self.complete(step, self._loss())

    def undelivered_keys(self) -> list[str]:
        keys = [failure.key for failure in self._outboxes.failures() if not failure.delivered]
        keys += [box.key for box in self._outboxes.unrouted]
        return list(dict.fromkeys(keys + [key for key, _ in self._in_transit()]))

    def describe(self) -> Blocked:
        for box in self._outboxes.unrouted:
            return box.unsent[0].describe("close")
        for key, peer in self._in_transit():
            return Blocked("close", key, [peer.info])
        return Blocked("close", "gradients", [peer.info for peer in self._peers if peer.held < peer.sent])

    def _loss(self) -> PeerLost | None:
        """The error for what has been lost on the way, if anything has."""
        departures = [failure.departure for failure in self._outboxes.failures() if not failure.delivered]
        departures += filter(None, (self._outboxes.stranded_by(box.unsent[0]) for box in self._outboxes.unrouted))
        if not departures:
            return None
        keys = listed(map(repr, self.undelivered_keys()))
        return departures[0].error(f"messages sent on {keys} may never have been read")

    def _in_transit(self) -> Iterator[tuple[str, Peer]]:
        for peer in self._peers:
            yield from ((box.key, peer) for box, _, position in peer.unread.values() if position > peer.held)


class Farewell(Operation):
    """Completes when the peers have hung up and the server has answered, so that our keys are free for others."""

    def __init__(self, request: Request, peers: dict[Peer, None]) -> None:
        super().__init__()
        self._request = request
        self._peers = peers

    def advance(self, step: Step) -> None:
        if self._request.done and not self._peers:
            self.complete(step)
