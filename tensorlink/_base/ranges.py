"""A set of whole numbers that costs little however many of them follow each other."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import eq, index
from typing import Any


class Ranges(Sequence[int]):
    """The numbers in rising order. It equals any other sequence of them."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self._bounds = array("q")  # each range's start, and then its end
        for number in numbers:
            self.add(number)

    def add(self, number: int) -> None:
        self._set(number, number + 1, True)

    def discard(self, number: int) -> None:
        self._set(number, number + 1, False)

    def __or__(self, other: "Ranges") -> "Ranges":
        union = Ranges()
        for start, end in sorted([*self._pairs(), *other._pairs()]):
            union._set(start, end, True)
        return union

    def __sub__(self, other: "Ranges") -> "Ranges":
        rest = Ranges()
        if other is not self:
            rest._bounds = self._bounds[:]
            for start, end in reversed(list(other._pairs())):  # so that little has to move
                rest._set(start, end, False)
        return rest

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(range, self._bounds[::2], self._bounds[1::2]))

    def __reversed__(self) -> Iterator[int]:
        return chain.from_iterable(range(end - 1, start - 1, -1) for start, end in reversed(list(self._pairs())))

    def __len__(self) -> int:
        return sum(self._bounds[1::2]) - sum(self._bounds[::2])

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __contains__(self, number: object) -> bool:
        if isinstance(number, int):
            return bisect_right(self._bounds, number) % 2 == 1
        return super().__contains__(number)  # a numpy integer or a tensor may equal one

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return list(self)[place]
        place = range(len(self))[index(place)]
        for start, end in self._pairs():
            if place < end - start:
                return start + place
            place -= end - start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(eq, self, other))

    def __repr__(self) -> str:
        return f"[{', '.join(self.in_words())}]"

    def in_words(self) -> Iterator[str]:
        for start, end in self._pairs():
            yield from [f"{start} to {end - 1}"] if end - start > 2 else map(str, range(start, end))

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return zip(self._bounds[::2], self._bounds[1::2], strict=True)

    def _set(self, start: int, end: int, is_in: bool) -> None:
        """A number is in the set if an odd count of bounds lies at or below it."""
        first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        self._bounds[first:last] = array("q", [start] * (first % 2 != is_in) + [end] * (last % 2 != is_in))
