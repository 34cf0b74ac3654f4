"""The blocks that a peer has lent us, during the link and after it."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable

from ..._base.descriptor import Descriptor
from ..._memory import forks
from ..._memory.blocks import Block, Lease, PeerSegment

_WATCHED = 32  # segments in which others keep blocks too, and may die with them. Each costs a descriptor.


class Leftovers:
    """Segments of former peers in which we keep blocks, while pages of theirs may yet need releasing.

    A killed lender leaves its free pages and its other loans behind, and our mapping would keep them all.
    """

    def __init__(self) -> None:
        self._segments: weakref.WeakKeyDictionary[PeerSegment, None] = weakref.WeakKeyDictionary()
        self._inherited: list[Lease[PeerSegment]] = []

    def adopt(self, segment: PeerSegment) -> None:
        self._segments[segment] = None
        with contextlib.suppress(OSError):  # we then hold all of it
            segment.leave()
        self._sweep(segment)

    def discard(self, lease: Lease[PeerSegment]) -> None:
        lease.region.on_return(lease)
        if lease.is_inherited():
            self._inherited.append(lease)
        else:
            lease.region.discard(lease)

    def sweep(self) -> None:
        for segment in list(self._segments):
            self._sweep(segment)
        settled = [segment for segment in self._segments if (0, segment.size) not in segment.held_by_others]
        for segment in settled[:-_WATCHED]:
            self._forget(segment)
        if self._inherited:
            forks.notice_exits()
            leases, self._inherited = self._inherited, []
            for lease in leases:
                self.discard(lease)

    def close(self) -> None:
        self.sweep()
        for segment in list(self._segments):
            self._forget(segment)
        self._inherited.clear()

    def _sweep(self, segment: PeerSegment) -> None:
        with contextlib.suppress(OSError):
            segment.sweep()
        if not segment.held_by_others:
            self._forget(segment)

    def _forget(self, segment: PeerSegment) -> None:
        del self._segments[segment]
        segment.close_descriptor()


class Borrowings:
    def __init__(self, take_descriptor: Callable[[], Descriptor], leftovers: Leftovers) -> None:
        self.returns: deque[Lease[PeerSegment]] = deque()
        self._take_descriptor = take_descriptor
        self._leftovers = leftovers
        self._segments: dict[int, PeerSegment] = {}
        self._inherited: list[Lease[PeerSegment]] = []  # returned only when our forked children have gone
        self._loans_taken = 0

    def borrow(self, number: int, offset: int, size: int, is_kept: bool) -> Block:
        segment = self._segments.get(number)
        if segment is None:
            segment = self._segments[number] = PeerSegment(self._take_descriptor(), self.returns)
        self._loans_taken += 1
        return segment.borrow(self._loans_taken - 1, offset, size, is_kept)

    def unmap(self, number: int | None) -> None:
        if number in self._segments:
            self._leftovers.adopt(self._segments.pop(number))

    def take_returns(self) -> list[int]:
        """The loans that are over."""
        returned = []
        while self.returns:
            lease = self.returns.popleft()
            lease.region.on_return(lease)
            if lease.heirs and lease.is_inherited():
                self._inherited.append(lease)
            else:
                del lease.region.loans[lease.loan]
                returned.append(lease.loan)
        return returned

    def notice_exits(self) -> None:
        if self._inherited:
            forks.notice_exits()
            leases, self._inherited = self._inherited, []
            for lease in leases:
                (self._inherited if lease.is_inherited() else self.returns).append(lease)

    def close(self) -> None:
        for number in list(self._segments):
            self.unmap(number)
        self.returns.extend(self._inherited)
        self._inherited.clear()
        while self.returns:
            self._leftovers.discard(self.returns.popleft())
