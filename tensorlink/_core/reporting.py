"""What a member shows of itself: its statistics, and for `tensorlink status` its waits, backlogs, links and rates."""

from collections.abc import Iterator

from tensorlink_server.wire.protocol import Wait

from .._base.keys import GRAD_SUFFIX, RECENT_KEYS
from .._base.stats import KeyStats, Route
from .._channel import Counts
from .mailboxes import Mailboxes
from .many import OneToMany
from .outboxes import Outboxes
from .peer import Peer
from .rates import Rates
from .server import Server


class Reporting:
    _final_stats: dict[str, KeyStats] | None = None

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

    def stats(self) -> dict[str, KeyStats]:
        """The most recent names. One may have counts in both directions, of which the later says the transport."""
        if self._final_stats is not None:
            return dict(self._final_stats)
        stats: dict[str, KeyStats] = {}
        for name, counts in sorted((each for each in self._traffic() if each[1].used), key=lambda each: each[1].used):
            old = stats.pop(name, None) or KeyStats(None, 0, 0, None)
            route = counts.route or Route(old.transport, old.reason, is_accelerated=old.accelerated)
            sums = old.messages + counts.messages, old.bytes + counts.bytes
            wire_bytes = old.wire_bytes + counts.wire_bytes
            stats[name] = KeyStats(route.transport, *sums, route.reason, wire_bytes, route.is_accelerated)
        return dict(list(stats.items())[-RECENT_KEYS:])

    def freeze(self) -> None:
        """Before the keys are let go of, since the statistics outlast the client."""
        self._final_stats = self.stats()

    def _traffic(self) -> Iterator[tuple[str, Counts]]:
        for boxes in (self._outboxes.boxes, self._mailboxes.boxes):
            for key, box in boxes.items():
                yield from [(key, box.counts), (key + GRAD_SUFFIX, box.gradients), (key + ":reply", box.replies)]
        yield from ((key, each.counts) for key, each in self._holdings.by_key.items())

    def _sent(self) -> Iterator[tuple[str, Counts]]:
        for table in (self._outboxes.boxes, self._holdings.by_key):
            yield from ((key, each.counts) for key, each in table.items())
