"""Traffic counts for `GroupClient.stats`."""

from dataclasses import dataclass, replace

from ._keys import RecentKeys
from ._transports.base import Link


@dataclass(slots=True)
class KeyStats:
    transport: str | None = None  # of the latest message; None until the key is matched
    messages: int = 0
    bytes: int = 0  # of tensors and arrays, without headers or padding
    reason: str | None = None  # why no faster transport is in use


class Stats:
    def __init__(self) -> None:
        self._by_key: RecentKeys[KeyStats] = RecentKeys(lambda _: True, lambda _: None)

    def of(self, key: str) -> KeyStats:
        stats = self._by_key.get(key)
        if stats is None:
            return self._by_key.add(key, KeyStats())
        self._by_key.move_to_end(key)
        return stats

    def count(self, key: str, link: Link, nbytes: int) -> None:
        stats = self.of(key)
        stats.transport, stats.reason = link.name, link.reason
        stats.messages += 1
        stats.bytes += nbytes

    def snapshot(self) -> dict[str, KeyStats]:
        return {key: replace(stats) for key, stats in self._by_key.items()}
