"""Pooled memory for payloads, because touching fresh pages costs more than copying into them."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from . import divisions, forks, holds
from .blocks import Block, Lease, Segment
from .mapping import whole_pages

SEGMENT_BYTES = 64 << 20
IDLE_SECONDS = 3.0
WORTH_RECLAIMING_BYTES = 2 << 20  # from here, reusing a block that is still in cache repays an extra frame

T = TypeVar("T")


class Pool:
    """Hands out blocks, to any thread. Those of a shared pool can be lent to other processes.

    The program's own finalizers may call it in the middle of another call.
    """

    def __init__(self, shared: bool) -> None:
        self.shared = shared
        self._segments: list[Segment] = []
        self._returns: deque[Lease[Segment]] = deque()
        self._elsewhere: list[Lease[Segment]] = []  # done with here, but a former peer or a forked child may use them
        self._lock = threading.RLock()
        self._user: int | None = None
        self._reviewed_at = monotonic()
        self._closed = False

    def allocate(self, size: int) -> Block:
        length = whole_pages(size)
        # Steady traffic gets back just the block that it needs. Whoever pops a lease owns it, so this needs no lock.
        if len(self._returns) == 1 and (lease := _pop(self._returns)):
            lease.region.on_return(lease)
            if lease.end - lease.start == length and not (lease.lanes or lease.heirs or self._closed):
                lease.born, lease.is_kept = forks.count, False
                return Block(_note_use(lease), size)
            self._returns.append(lease)
        return Block(self._alone(self._lease, length) or self._lease_new_segment(length), size)

    def trim(self) -> None:
        """Give idle memory back to the system."""
        divisions.sweep()
        if self._segments:
            self._alone(self._trim)

    def close(self) -> None:
        """Blocks that are still in use stay valid, and their pages go back to the system with them."""
        self._closed = True
        self._alone(self._trim)

    def close_in_child(self) -> None:
        for segment in self._segments:
            with contextlib.suppress(OSError):
                segment.close_descriptor()

    def _alone(self, work: Callable[..., T], *arguments: int) -> T | None:
        """Do the work under the lock, or return None if this thread is in the middle of some."""
        thread = threading.get_ident()
        if self._user == thread:
            return None
        with self._lock:
            self._user = thread
            try:
                return work(*arguments)
            finally:
                self._user = None

    def _lease(self, length: int) -> Lease[Segment]:
        self._collect()
        largest = max(SEGMENT_BYTES, 2 * length)  # small blocks would keep an outsized segment from going idle
        for segment in self._segments:
            if length < segment.no_room_for and segment.size <= largest:
                start = segment.take(length)
                if start is not None:
                    return _note_use(Lease(segment, start, start + length))
        return self._lease_new_segment(length)

    def _lease_new_segment(self, length: int) -> Lease[Segment]:
        segment = Segment(-(-length // SEGMENT_BYTES) * SEGMENT_BYTES, self.shared and not self._closed)
        segment.take(length)
        if self._closed:
            segment.orphan()
        else:
            segment.take_back = self._returns.append
            self._segments.append(segment)
        return _note_use(Lease(segment, 0, length))

    def _collect(self) -> None:
        while lease := _pop(self._returns):
            segment = lease.region
            segment.on_return(lease)
            segment.blocks -= 1
            if segment.used_at is None:
                segment.used_at = monotonic()
            if lease.lanes or lease.heirs:
                self._elsewhere.append(lease)
            else:
                segment.give_back(lease.start, lease.end)

    def _trim(self) -> None:
        self._collect()
        now = monotonic()
        self._reclaim()
        if now - self._reviewed_at >= IDLE_SECONDS:  # a trickle must not keep the pages of an earlier flood
            self._reviewed_at = now
            for segment in self._segments:
                if segment.used_at is not None:
                    segment.release_free_pages(beyond=segment.reach)
                segment.reach = 0
        inherited = {lease.region for lease in self._elsewhere if not lease.lanes}
        for segment in list(self._segments):
            if self._closed or (segment.used_at is not None and now - segment.used_at >= IDLE_SECONDS):
                segment.release_free_pages()
                if self._closed or not (segment.blocks or segment in inherited):
                    self._drop(segment)
                segment.used_at = None

    def _reclaim(self) -> None:
        """Take back the blocks that other processes have let go of, or have died with."""
        if self._elsewhere:
            forks.notice_exits()
        leases, self._elsewhere = self._elsewhere, []
        for lease in leases:
            segment, start, end = lease.region, lease.start, lease.end
            if segment.dropped:
                continue
            if lease.is_inherited() or any(holds.is_held(segment.fd, lane, start, end) for lane in lease.lanes):
                self._elsewhere.append(lease)
            else:
                segment.release_pages(start, end)
                segment.give_back(start, end)
                segment.used_at = segment.used_at or monotonic()

    def _drop(self, segment: Segment) -> None:
        self._segments.remove(segment)
        segment.dropped = True
        if segment.blocks:
            segment.orphan()
        lent = [(lease.start, lease.end) for lease in self._elsewhere if lease.region is segment and not lease.heirs]
        self._elsewhere = [lease for lease in self._elsewhere if lease.region is not segment]
        if segment.fd >= 0:
            with contextlib.suppress(OSError):  # the hold then lasts as long as the mapping
                holds.let_go(segment.fd, segment.free + lent)
        segment.close_descriptor()


def _pop(leases: deque[Lease[Segment]]) -> Lease[Segment] | None:
    try:
        return leases.popleft()
    except IndexError:
        return None


def _note_use(lease: Lease[Segment]) -> Lease[Segment]:
    segment = lease.region
    segment.used_at = monotonic()
    if lease.end > segment.reach:
        segment.reach = lease.end
    return lease
