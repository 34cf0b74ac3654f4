"""Traffic counts for `GroupClient.stats`."""

from dataclasses import dataclass

from .._transports.base import Route
from .keys import RecentKeys

_NO_ROUTE = Route(None)


@dataclass(frozen=True)
class KeyStats:
    transport: str | None  # of the latest message; None until that has a route
    messages: int
    bytes: int  # of tensors and arrays, without headers or padding
    reason: str | None  # why no faster transport is in use


@dataclass(slots=True)
class Tally:
    route: Route
    messages: int = 0
    bytes: int = 0


class Stats:
    def __init__(self) -> None:
        self._by_key: RecentKeys[Tally] = RecentKeys(lambda _: True, lambda _: None)

    def of(self, key: str) -> Tally:
        stats = self._by_key.get(key)
        if stats is None:
            return self._by_key.add(key, Tally(_NO_ROUTE))
        self._by_key.move_to_end(key)
        return stats

    def count(self, key: str, route: Route, nbytes: int) -> None:
        stats = self.of(key)
        stats.route = route
        stats.messages += 1
        stats.bytes += nbytes

    def snapshot(self) -> dict[str, KeyStats]:
        return {
            key: KeyStats(t.route.transport, t.messages, t.bytes, t.route.reason) for key, t in self._by_key.items()
        }
