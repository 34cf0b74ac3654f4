"""Pooled memory for payloads, because touching fresh pages costs more than copying into them."""

import bisect
import contextlib
import itertools
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from .mapping import Mapping, buffer_at, sealed_memfd
from .payload import Payload

SEGMENT_BYTES = 64 << 20
IDLE_SECONDS = 3.0
WORTH_RECLAIMING_BYTES = 2 << 20  # from here, reusing a block that is still in cache repays an extra frame

_TOO_LARGE_TO_HOLD_TWICE = 256 << 20

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Counted on both sides of the fork, for the blocks that other threads make or free meanwhile.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class Block(Payload):
    """Part of a mapping. When the last reference goes, it reports to `returns` whether it may be reused."""

    __slots__ = ("mapping", "offset", "address", "_returns", "_tag", "_forks")

    def __init__(self, mapping: Mapping, offset: int, size: int, returns: deque[Any], tag: object) -> None:
        self.mapping = mapping
        self.offset = offset
        self.address = mapping.address + offset
        self.size = size
        self.inline = self.device = None
        self._returns = returns
        self._tag = tag
        self._forks = _forks

    def pieces(self) -> list[memoryview]:
        return [memoryview(self.buffer()).cast("B")[: self.size]]

    def chunks(self, limit: int) -> Iterator[memoryview]:
        """A very large block's pages go back to the system as fast as they are read."""
        start = self.offset
        for chunk in super().chunks(limit):
            yield chunk
            if self.size >= _TOO_LARGE_TO_HOLD_TWICE and isinstance(self.mapping, Segment):
                self.mapping.release_pages(start, start + len(chunk))
            start += len(chunk)

    def buffer(self) -> Any:
        """It keeps the block alive. Only its first `size` bytes exist."""
        return buffer_at(self.address, self)

    def place(self) -> tuple["Segment", int] | None:
        segment = self.mapping
        return (segment, self.offset) if isinstance(segment, Segment) and segment.fd >= 0 else None

    def abandon(self) -> None:
        self._forks = -1

    def __del__(self) -> None:
        # This may run on any thread and inside any lock, so it only enqueues.
        self._returns.append((self._tag, self._forks == _forks))


class Segment(Mapping):
    """A mapping that blocks are cut from, lowest address first, so that few pages are ever touched."""

    _numbers = itertools.count()

    def __init__(self, size: int, shared: bool) -> None:
        self.fd = sealed_memfd(size) if shared else -1
        try:
            super().__init__(size, self.fd)
        except MemoryError:
            self.close_descriptor()
            raise
        if not shared and hasattr(mmap, "MADV_HUGEPAGE"):
            self.advise(0, size, mmap.MADV_HUGEPAGE)
        self.number = next(self._numbers)
        self.shared = shared
        self.blocks = 0
        self.retired = False  # it holds an abandoned block, so it goes once the others are back
        self.dropped = False
        self.used_at: float | None = None  # None while its free pages are with the system
        self._free = [(0, size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.blocks += 1
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        free = self._free
        first = last = bisect.bisect(free, (start,))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == end:
            end = free[last][1]
            last += 1
        free[first:last] = [(start, end)]

    def release_pages(self, start: int, end: int) -> None:
        self.advise(start, end, mmap.MADV_REMOVE if self.shared else mmap.MADV_DONTNEED)

    def release_free_pages(self) -> None:
        for start, end in self._free:
            self.release_pages(start, end)
        self.used_at = None

    def close_descriptor(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)


class Pool:
    """Hands out blocks, to any thread. Those of a shared pool can be lent to other processes."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared
        self._segments: list[Segment] = []
        self._returns: deque[tuple[tuple[Segment, int, int], bool]] = deque()
        self._lock = threading.Lock()
        self._closed = False

    def allocate(self, size: int) -> Block:
        length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        with self._lock:
            if len(self._returns) == 1:  # steady traffic gets back just the block that it needs
                place, reusable = self._returns[0]
                segment, start, end = place
                if reusable and end - start == length and not segment.retired and not self._closed:
                    self._returns.popleft()
                    segment.used_at = time.monotonic()
                    return Block(segment, start, size, self._returns, place)
            self._collect()
            for segment in self._segments:
                # Small blocks stay out of outsized segments, which they would keep from going idle.
                if not segment.retired and segment.size <= max(SEGMENT_BYTES, 2 * length):
                    offset = segment.take(length)
                    if offset is not None:
                        break
            else:
                segment = Segment(-(-length // SEGMENT_BYTES) * SEGMENT_BYTES, self.shared and not self._closed)
                segment.take(length)
                offset = 0
                if not self._closed:
                    self._segments.append(segment)
            segment.used_at = time.monotonic()
            return Block(segment, offset, size, self._returns, (segment, offset, offset + length))

    def trim(self) -> None:
        """Give idle memory back to the system."""
        with self._lock:
            self._collect()
            cutoff = time.monotonic() - IDLE_SECONDS
            for segment in list(self._segments):
                if segment.used_at is not None and (segment.used_at < cutoff or segment.retired):
                    segment.release_free_pages()
                    if not segment.blocks:
                        self._drop(segment)

    def close(self) -> None:
        """Blocks that are still in use stay valid."""
        with self._lock:
            self._closed = True
            self._collect()
            for segment in list(self._segments):
                segment.release_free_pages()
                self._drop(segment)
            self._returns = deque()

    def close_in_child(self) -> None:
        for segment in self._segments:
            with contextlib.suppress(OSError):
                segment.close_descriptor()

    def _collect(self) -> None:
        while self._returns:
            (segment, start, end), reusable = self._returns.popleft()
            segment.blocks -= 1
            if segment.used_at is None:
                segment.used_at = time.monotonic()
            if reusable or not segment.shared:  # a fork copies private pages
                segment.give_back(start, end)
            else:
                segment.retired = True

    def _drop(self, segment: Segment) -> None:
        segment.dropped = True
        segment.close_descriptor()
        self._segments.remove(segment)
