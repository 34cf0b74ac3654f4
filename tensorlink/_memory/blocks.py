"""Blocks, and the segments that they lie in: this process's own, and those that a peer lends from."""

import bisect
import contextlib
import itertools
import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import Any, Generic, TypeVar

from .._base.descriptor import Descriptor
from .._base.finalizers import Finalizer, janitor
from . import forks, holds
from .copying import TWO_CORES_FROM_BYTES, copy_on_two_cores
from .divisions import Division, Portion
from .mapping import MEMORY, Mapping, buffer_at, can_shrink, sealed_memfd, whole_pages
from .payload import Payload

_TOO_LARGE_TO_HOLD_TWICE = 256 << 20

R = TypeVar("R", bound="Region")


class Lease(Generic[R]):
    """The pages of a block, from when they are handed out until nobody uses them."""

    __slots__ = ("region", "start", "end", "loan", "lanes", "heirs", "born", "is_kept")

    def __init__(self, region: R, start: int, end: int, loan: int = -1) -> None:
        self.region = region
        self.start = start
        self.end = end
        self.loan = loan  # its number, if a peer has lent it to us
        self.lanes: tuple[int, ...] = ()  # one for each of our loans of it that has not been returned
        self.heirs: tuple[forks.Relative, ...] = ()  # known once it has come back
        self.born = forks.count
        self.is_kept = False  # its message may be sent again, or is lent to others too

    def __call__(self) -> None:
        """As a task of the janitor."""
        self.region.discard(self)

    def is_ours_alone(self) -> bool:
        heirs = forks.heirs(self.born) if self.region.shared else ()
        return not self.is_kept and not self.lanes and all(heir.gone for heir in heirs)

    def end_loan(self, lane: int) -> None:
        index = self.lanes.index(lane)
        self.lanes = self.lanes[:index] + self.lanes[index + 1 :]

    def is_inherited(self) -> bool:
        """Whether a forked process may still have tensors on it."""
        return not all(heir.gone for heir in self.heirs)


class Region(Mapping):
    """A mapping with blocks in it."""

    take_back: Callable[[Any], None]  # a built-in, which is given the lease of each block that has gone

    def __init__(self, size: int, file: Descriptor | None) -> None:
        super().__init__(size, file)
        self.exposed: dict[Lease[Any], bool] = {}  # shared ones with tensors on them, and whether a fork has seen each
        if self.shared:
            forks.watch(self)

    def on_return(self, lease: Lease[Any]) -> None:
        """Whoever takes a lease out of its queue calls this first."""
        if lease in self.exposed:
            with forks.lock:
                if self.exposed.pop(lease):
                    self.share_again(lease.start, lease.end)
            if forks.relatives:
                lease.heirs = forks.heirs(lease.born)

    def orphan(self) -> None:
        """No pool or link looks after it any more, so each block's pages go back to the system when the block goes."""
        self._janitor = janitor()
        self.take_back = self._janitor.put

    def discard(self, lease: Lease[Any]) -> None:
        """Nobody will hand these pages out again."""
        self.on_return(lease)
        if lease.heirs:
            forks.notice_exits()
        if not lease.lanes and not lease.is_inherited():
            self.release_pages(lease.start, lease.end)

    def before_fork(self) -> None:
        """Parent and child must not see each other's writes to a received tensor, as with any other tensor."""
        for lease in [lease for lease, is_done in list(self.exposed.items()) if not is_done]:
            self.copy_on_write(lease.start, lease.end)
            self.exposed[lease] = True

    def close_descriptor(self) -> None:
        """Its tensors may outlive that, and a later fork."""
        with forks.lock, contextlib.suppress(MemoryError):
            done = [(lease.start, lease.end) for lease, is_done in list(self.exposed.items()) if is_done]
            if self.fd >= 0 and not done:
                self.prepare_copy_on_write()
            elif self.fd >= 0:  # to change the whole mapping later would undo the writes to these
                for start, end in holds.gaps(done, self.size):
                    self.copy_on_write(start, end)
        super().close_descriptor()


class _Keeper(Finalizer):
    """Gives a lease back when its block and all the tensors on that have gone."""

    __slots__ = ("lease",)
    lease: Lease[Any]


class Block(Payload):
    """Part of a region, which gets it back when the last reference goes."""

    __slots__ = ("mapping", "offset", "address", "lease", "_keeper", "_division", "__weakref__")

    def __init__(self, lease: Lease[Any], size: int) -> None:
        self.mapping = region = lease.region
        self.offset = lease.start
        self.address = region.address + lease.start
        self.size = size
        self.inline = self.device = None
        self._division: Division | None = None
        self._keeper = keeper = _Keeper()
        self.lease = keeper.lease = lease
        keeper.__del__ = partial(methodcaller("take_back", lease), region)

    def pieces(self) -> list[memoryview]:
        return [memoryview(buffer_at(self.address, self)).cast("B")[: self.size]]

    def read(self, start: int, end: int) -> memoryview:
        return MEMORY[self.address + start : self.address + end]

    def keep(self) -> None:
        self.lease.is_kept = True

    def chunks(self, limit: int) -> Iterator[memoryview]:
        """Unless it is kept, a very large block's pages go back to the system as fast as they are read."""
        start = self.offset
        for chunk in super().chunks(limit):
            yield chunk
            if self.size >= _TOO_LARGE_TO_HOLD_TWICE and isinstance(self.mapping, Segment) and not self.lease.is_kept:
                self.mapping.release_pages(start, start + len(chunk))
            start += len(chunk)

    def copy_to(self, address: int) -> None:
        if self.size < TWO_CORES_FROM_BYTES:
            super().copy_to(address)
        else:
            copy_on_two_cores([(address, self.address, self.size)], self)

    def buffer(self, start: int, end: int) -> Any:
        if self.mapping.shared:
            self.mapping.exposed.setdefault(self.lease, False)
        if self.size - (end - start) < mmap.PAGESIZE:
            return buffer_at(self.address, self)
        self._division = self._division or Division(self)
        return buffer_at(self.address, self._division.add(Portion(self._keeper, start, end)))

    def lendable(self) -> "Block | None":
        return self if isinstance(self.mapping, Segment) and self.mapping.fd >= 0 else None


class Segment(Region):
    """A region that blocks are cut from, lowest address first, so that few pages are ever touched."""

    _numbers = itertools.count()

    def __init__(self, size: int, shared: bool) -> None:
        super().__init__(size, sealed_memfd(size) if shared else None)
        if shared:
            holds.hold_all(self.fd, size)
        self.number = next(self._numbers)
        self.blocks = 0
        self.dropped = False
        self.used_at: float | None = None  # None while its free pages are with the system
        self.reach = 0  # the end of the furthest block that was handed out lately
        self.no_room_for = size + 1
        self.free = [(0, size)]
        self._lanes = itertools.count(size, size)

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.blocks += 1
                return start
        self.no_room_for = size
        return None

    def give_back(self, start: int, end: int) -> None:
        free = self.free
        first = last = bisect.bisect(free, (start,))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == end:
            end = free[last][1]
            last += 1
        self.no_room_for = max(self.no_room_for, end - start + 1)
        free[first:last] = [(start, end)]

    def release_free_pages(self, beyond: int = 0) -> None:
        for start, end in self.free:
            if end > beyond:
                self.release_pages(max(start, beyond), end)

    def open_for_peer(self) -> tuple[Descriptor, int]:
        """A descriptor to pass to a peer, and the lane in which that peer holds pages."""
        lane = next(self._lanes)
        return holds.open_lane(self.fd, lane, self.size), lane


class PeerSegment(Region):
    """A segment that a peer lends us blocks from. It takes over `file`."""

    def __init__(self, file: Descriptor, returns: deque[Lease["PeerSegment"]]) -> None:
        if can_shrink(file.fileno()):
            raise ValueError("a segment that can shrink")
        super().__init__(os.fstat(file.fileno()).st_size, file)
        self.take_back = returns.append
        self.loans: dict[int, holds.Range] = {}  # those that have not been returned
        self.held_by_others = [(0, self.size)]  # as of the last sweep

    def borrow(self, loan: int, offset: int, size: int, is_kept: bool) -> Block:
        if type(offset) is not int or type(size) is not int or not 0 <= offset < offset + size <= self.size:
            raise ValueError("a block outside its segment")
        end = offset + whole_pages(size)
        self.loans[loan] = offset, end
        lease = Lease(self, offset, end, loan)
        lease.is_kept = bool(is_kept)
        return Block(lease, size)

    def discard(self, lease: Lease["PeerSegment"]) -> None:
        self.on_return(lease)
        if lease.is_kept:
            if lease.is_inherited():
                return
            self.loans.pop(lease.loan, None)
            held = [*self.held_by_others, *self.loans.values()]
            if any(start < lease.end and lease.start < end for start, end in held):
                return  # a later sweep releases the pages
        super().discard(lease)

    def leave(self) -> None:
        """The link has ended, so hold only the blocks that are still in use, and release each as it goes."""
        self.orphan()
        holds.let_go(self.fd, holds.gaps(list(self.loans.values()), self.size))

    def sweep(self) -> None:
        """After `leave`, release what nobody holds."""
        held = holds.held_by_others(self.fd, self.size)
        if held != self.held_by_others:
            for start, end in holds.gaps([*held, *self.loans.values()], self.size):
                self.release_pages(start, end)
            self.held_by_others = held
