"""The large tensors of one message lie on one block. One that is kept must keep only its own pages."""

import mmap
import weakref
from functools import partial
from typing import Any

from . import holds

_changed: dict[
    "weakref.ref[Division]", object
] = {}  # those that have lost a part, or their whole, since the last sweep


class Part:
    """Lives as long as one tensor's storage. All the parts of a block share its `keeper`."""

    __slots__ = ("keeper", "pages", "division", "__weakref__")
    division: "Division"

    def __init__(self, keeper: Any, start: int, end: int) -> None:
        self.keeper = keeper
        self.pages = start & -mmap.PAGESIZE, -(-end // mmap.PAGESIZE) * mmap.PAGESIZE


class Division:
    """Watches a block and its parts. While the block lives its message may yet be received again, and needs it all."""

    def __init__(self, block: object) -> None:
        self._note = partial(
            _changed.__setitem__, weakref.ref(self)
        )  # a built-in, as all that runs when an object goes
        self._block = weakref.ref(block, self._note)
        self._parts: list[weakref.ref[Part]] = []

    def add(self, part: Part) -> Part:
        self._parts.append(weakref.ref(part, self._note))
        part.division = self
        return part

    def release_unused(self) -> None:
        parts = [part for reference in self._parts if (part := reference()) is not None]  # they keep the lease ours
        if parts and self._block() is None and (lease := parts[0].keeper.lease).is_ours_alone():
            for start, end in holds.gaps([part.pages for part in parts], lease.end - lease.start):
                lease.region.release_pages(lease.start + start, lease.start + end)


def sweep() -> None:
    """Any thread may call it."""
    for reference in list(_changed):
        if _changed.pop(reference, None) is not None and (division := reference()) is not None:
            division.release_unused()
