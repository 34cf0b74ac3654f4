"""What a member shows of itself: its statistics, and for `tensorlink status` its waits, backlogs, links and rates."""

from collections.abc import Iterator

from tensorlink_server.wire.protocol import Wait

from .._base.keys import GRAD_SUFFIX
from .._channel import Counts
from .mailboxes import Mailboxes
from .many import OneToMany
from .outboxes import Outboxes
from .peer import Peer
from .rates import Rates
from .server import Server


class Reporting:
    def __init__(
        self, server: Server, outboxes: Outboxes, mailboxes: Mailboxes, many: OneToMany, peers: dict[Peer, None]
    ) -> None:
        self._server = server
        self._outboxes = outboxes
        self._mailboxes = mailboxes
        self._holdings = many.holdings
        self._peers = peers
        self._rates = Rates()

    def report(self, now: float, waits: list[tuple[Wait, float]]) -> None:
        """Tells the server nothing while nothing changes."""
        redialling = (peer.info.name for peer in self._peers if peer.link.is_resuming)
        self._server.report(waits, self._outboxes.backlogs(), redialling)
        if self._rates.is_due(now) and (rates := self._rates.sample(now, self._sent())) is not None:
            self._server.tell("rates", rates)

    def traffic(self) -> Iterator[tuple[str, Counts]]:
        for boxes in (self._outboxes.boxes, self._mailboxes.boxes):
            for key, box in boxes.items():
                yield from [(key, box.counts), (key + GRAD_SUFFIX, box.gradients), (key + ":reply", box.replies)]
        yield from ((key, each.counts) for key, each in self._holdings.by_key.items())

    def _sent(self) -> Iterator[tuple[str, Counts]]:
        for table in (self._outboxes.boxes, self._holdings.by_key):
            yield from ((key, each.counts) for key, each in table.items())
