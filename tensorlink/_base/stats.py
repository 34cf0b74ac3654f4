"""Traffic counts for `GroupClient.stats`."""

from dataclasses import dataclass

from .keys import RecentKeys


@dataclass(slots=True)
class Route:
    """How payloads travel."""

    transport: str | None
    reason: str | None = None  # why not by a faster transport


_NO_ROUTE = Route(None)


@dataclass(frozen=True)
class KeyStats:
    transport: str | None  # of the latest message; None until that has a route
    messages: int
    bytes: int  # of tensors and arrays, without headers or padding
    reason: str | None  # why no faster transport is in use


@dataclass(slots=True)
class Counts:
    route: Route
    messages: int = 0
    bytes: int = 0


class Stats:
    def __init__(self) -> None:
        self._by_key: RecentKeys[Counts] = RecentKeys(lambda _: True, lambda _: None)

    def of(self, key: str) -> Counts:
        stats = self._by_key.get(key)
        if stats is None:
            return self._by_key.add(key, Counts(_NO_ROUTE))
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
