"""State by key that stays flat when a program makes up a new key for every step."""

from collections.abc import Callable
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from .._base.keys import RECENT_KEYS

_BATCH = 128


class KeyState(Protocol):
    key: str
    used: int  # the moment of its last use


K = TypeVar("K")
V = TypeVar("V")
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


def put_recent(table: dict[K, V], key: K, value: V, limit: int) -> None:
    """For a table that keeps only its newest entries."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
