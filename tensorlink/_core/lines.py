"""A line is a deque in the order of its items' numbers, so that an item is found without a search of all."""

import bisect
from collections import deque
from operator import attrgetter
from typing import Protocol, TypeVar


class Numbered(Protocol):
    number: int


N = TypeVar("N", bound=Numbered)
_number_of = attrgetter("number")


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
