"""Who has been put out of a name by `replace=True`.

Each member is given a stamp when it is first admitted, and shows it whenever it joins again. One that replaces outranks
all of its name whose stamps are older. So a restarted server comes to the same verdict, whoever returns first.
"""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_REMEMBERED = 4096


class Succession:
    def __init__(self, date: Callable[[], float]) -> None:
        self._date = date
        self._newest = 0
        self._replacers: dict[tuple[str, str], int] = {}  # by group and name, the newest one's stamp
        self._gone: dict[bytes, tuple[str, str, int]] = {}  # by id, those to whom others may still have a link

    def stamp(self, earlier: int | None) -> int:
        """A member's own if it has one, and else the newest of all, even if the date has been set back."""
        stamp = max(int(self._date() * 1e6), self._newest + 1) if earlier is None else earlier
        self._newest = max(self._newest, stamp)
        return stamp

    def is_outranked(self, group: str, name: str, stamp: int) -> bool:
        return stamp < self._replacers.get((group, name), 0)

    def replace(self, group: str, name: str, stamp: int) -> list[bytes]:
        """Returns the ids of the absent members that are outranked from now on."""
        previous = self._replacers.get((group, name), 0)
        _put(self._replacers, (group, name), stamp)
        return [id for id, gone in self._gone.items() if gone[:2] == (group, name) and previous <= gone[2] < stamp]

    def on_gone(self, id: bytes, group: str, name: str, stamp: int) -> None:
        _put(self._gone, id, (group, name, stamp))

    def on_back(self, id: bytes) -> None:
        self._gone.pop(id, None)

    def outranked_in(self, group: str) -> list[tuple[bytes, str]]:
        """Their ids and names."""
        return [(id, gone[1]) for id, gone in self._gone.items() if gone[0] == group and self.is_outranked(*gone)]


def _put(table: dict[K, V], key: K, value: V) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
