"""The large tensors of one message lie on one block. One that is kept must keep only its own pages."""

import mmap
import weakref
from functools import partial
from typing import Any

from . import holds
from .mapping import whole_pages

# Those that have lost a portion, or their block, since the last sweep.
_changed: dict["weakref.ref[Division]", object] = {}


class Portion:
    """Lives as long as one tensor's storage. All the portions of a block share its `keeper`."""

    __slots__ = ("keeper", "pages", "division", "__weakref__")
    division: "Division"

    def __init__(self, keeper: Any, start: int, end: int) -> None:
        self.keeper = keeper
        self.pages = start & -mmap.PAGESIZE, whole_pages(end)


class Division:
    """Watches a block and its portions. While the block lives, its message may be received again, and needs all."""

    def __init__(self, block: object) -> None:
        self._note = partial(_changed.__setitem__, weakref.ref(self))  # a built-in, as any finalizer must be
        self._block = weakref.ref(block, self._note)
        self._portions: list[weakref.ref[Portion]] = []

    def add(self, portion: Portion) -> Portion:
        self._portions.append(weakref.ref(portion, self._note))
        portion.division = self
        return portion

    def release_unused(self) -> None:
        # Held meanwhile, since they keep the lease ours.
        portions = [portion for reference in self._portions if (portion := reference()) is not None]
        if portions and self._block() is None and (lease := portions[0].keeper.lease).is_ours_alone():
            for start, end in holds.gaps([portion.pages for portion in portions], lease.end - lease.start):
                lease.region.release_pages(lease.start + start, lease.start + end)


def sweep() -> None:
    """Any thread may call it."""
    for reference in list(_changed):
        if _changed.pop(reference, None) is not None and (division := reference()) is not None:
            division.release_unused()
