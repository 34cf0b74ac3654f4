"""The context of one step of the protocol: its time, its effects, and the log that undoes it.

A step happens completely or not at all. So the protocol changes its state only through this class, or after
`save`. If an exception cuts the step short, the log is played backwards and the effects are dropped.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from .effects import Effect, Later


class Numbered(Protocol):
    """An item of a line, which is a deque in the order of its items' numbers."""

    number: int


K = TypeVar("K")
V = TypeVar("V")
N = TypeVar("N", bound=Numbered)

_ABSENT = object()
_number_of = attrgetter("number")


class Step:
    def __init__(self) -> None:
        self.now = 0.0
        self.effects: deque[Effect] = deque()
        self.emit = self.effects.append
        self.next_number = itertools.count(1).__next__  # orders events, which may share a time
        # Each entry is written before its change, and does no harm if the change never came.
        self.log: list[tuple[Any, ...]] = []

    def roll_back(self, effects_before: int) -> None:
        while self.log:
            undo, *arguments = self.log.pop()
            undo(*arguments)
        while len(self.effects) > effects_before:
            self.effects.pop()

    def later(self, delay: float, action: Callable[[], None]) -> None:
        self.emit(Later(delay, action))

    def save(self, record: object) -> None:
        """Call this before assigning to the attributes of an object that is older than the step."""
        fields = record.__dict__
        self.log.append((_restore_fields, fields, fields.copy()))

    def put(self, table: dict[K, V], key: K, value: V) -> None:
        self.log.append((_restore, table, key, table.get(key, _ABSENT)))
        table[key] = value

    def put_new(self, table: dict[K, V], entries: dict[K, V]) -> None:
        """For keys that are not in the table."""
        self.log.append((_remove, table, entries))
        table.update(entries)

    def drain(self, items: list[V]) -> list[V]:
        drained = items.copy()
        self.log.append((items.__setitem__, slice(None), drained))
        items.clear()
        return drained

    def pop(self, table: dict[K, V], key: K) -> V | None:
        if key not in table:
            return None
        self.log.append((_restore, table, key, table[key]))
        return table.pop(key)

    def pop_all(self, table: dict[K, V], keys: Sequence[K]) -> list[V]:
        """Raises `KeyError` if one is missing."""
        self.log.append((table.update, [(key, table[key]) for key in keys]))
        return [*map(table.pop, keys)]

    def put_recent(self, table: dict[K, V], key: K, value: V, limit: int) -> None:
        """`put`, for a table that keeps only its newest entries."""
        self.put(table, key, value)
        if len(table) > limit:
            self.pop(table, next(iter(table)))

    def enqueue(self, line: deque[N], item: N) -> None:
        self.log.append((_ensure_absent, line, item))
        if line and line[-1].number > item.number:
            line.insert(position(line, item), item)
        else:
            line.append(item)

    def dequeue(self, line: deque[N], item: N) -> None:
        self.log.append((_ensure_present, line, item))
        if line[0] is item:
            line.popleft()
        else:
            del line[position(line, item)]


def position(line: deque[N], item: N) -> int:
    """Where the item is in the line, or belongs."""
    if not line or line[0] is item:
        return 0
    return len(line) - 1 if line[-1] is item else bisect.bisect_left(line, item.number, key=_number_of)


def _restore_fields(fields: dict[str, Any], saved: dict[str, Any]) -> None:
    fields.update(saved)
    for name in fields.keys() - saved.keys():  # it had the class's default
        del fields[name]


def _restore(table: dict[Any, Any], key: object, value: object) -> None:
    if value is _ABSENT:
        table.pop(key, None)
    else:
        table[key] = value


def _remove(table: dict[Any, Any], keys: Iterable[Any]) -> None:
    for key in keys:
        table.pop(key, None)


def _ensure_absent(line: deque[N], item: N) -> None:
    if item in line:
        line.remove(item)


def _ensure_present(line: deque[N], item: N) -> None:
    if item not in line:
        line.insert(position(line, item), item)
