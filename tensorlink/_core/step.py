"""What the parts of the core share: the time and the effects of the current step, and the upkeep of lines."""

import bisect
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol, TypeVar

from .._channel import Ledger
from .effects import Effect, Later


class Numbered(Protocol):
    """An item of a line, which is a deque in the order of its items' numbers."""

    number: int


K = TypeVar("K")
V = TypeVar("V")
N = TypeVar("N", bound=Numbered)
_number_of = attrgetter("number")


class Step:
    def __init__(self, ledger: Ledger) -> None:
        self.now = 0.0
        self.ledger = ledger
        self.next_number = ledger.next_number
        self.effects: deque[Effect] = deque()
        self.emit = self.effects.append

    def later(self, delay: float, action: Callable[[], None]) -> None:
        self.emit(Later(delay, action))


def position(line: deque[N], item: N) -> int:
    """Where the item is in the line, or belongs."""
    if not line or line[0] is item:
        return 0
    return len(line) - 1 if line[-1] is item else bisect.bisect_left(line, item.number, key=_number_of)


def enqueue(line: deque[N], item: N) -> None:
    if line and line[-1].number > item.number:
        line.insert(position(line, item), item)
    else:
        line.append(item)


def dequeue(line: deque[N], item: N) -> None:
    del line[position(line, item)]


def put_recent(table: dict[K, V], key: K, value: V, limit: int) -> None:
    """For a table that keeps only its newest entries."""
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]
