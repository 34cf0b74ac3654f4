"""State by key that stays flat when a program makes up a new key for every step."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from .._base.keys import RECENT_KEYS
from .._base.stats import KeyStats, Route
from .._channel import Counts

_BATCH = 128


class KeyState(Protocol):
    key: str
    used: int  # the moment of its last use


T = TypeVar("T", bound=KeyState)


class RecentKeys(Generic[T], dict[str, T]):
    def __init__(self, is_idle: Callable[[T], bool], on_forgotten: Callable[[list[T]], None]) -> None:
        super().__init__()
        self._is_idle = is_idle
        self._on_forgotten = on_forgotten
        self._trim_at = RECENT_KEYS + _BATCH

    def add(self, state: T) -> T:
        if len(self) >= self._trim_at:
            self.trim()
        self[state.key] = state
        return state

    def trim(self) -> None:
        """Forget the keys that are old and idle."""
        old = sorted(self.values(), key=attrgetter("used"))[:-RECENT_KEYS] if len(self) > RECENT_KEYS else []
        idle = [self.pop(state.key) for state in old if self._is_idle(state)]
        for start in range(0, len(idle), _BATCH):
            self._on_forgotten(idle[start : start + _BATCH])
        # Growing in proportion keeps the scans linear when many old keys are still busy.
        self._trim_at = max(len(self), RECENT_KEYS) + max(_BATCH, (len(self) - RECENT_KEYS) // 2)


def summarise(traffic: Iterable[tuple[str, Counts]]) -> dict[str, KeyStats]:
    """The most recent names. One may have counts in both directions, of which the later says the transport."""
    stats: dict[str, KeyStats] = {}
    for name, counts in sorted((each for each in traffic if each[1].used), key=lambda each: each[1].used):
        old = stats.pop(name, None) or KeyStats(None, 0, 0, None)
        route = counts.route or Route(old.transport, old.reason, is_accelerated=old.accelerated)
        sums = old.messages + counts.messages, old.bytes + counts.bytes
        wire_bytes = old.wire_bytes + counts.wire_bytes
        stats[name] = KeyStats(route.transport, *sums, route.reason, wire_bytes, route.is_accelerated)
    return dict(list(stats.items())[-RECENT_KEYS:])
