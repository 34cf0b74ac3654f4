"""Pooled memory for payloads, because touching fresh pages costs more than copying into them."""

import bisect
import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

SEGMENT_BYTES = 64 << 20
IDLE_SECONDS = 3.0
WORTH_RECLAIMING_BYTES = 2 << 20  # from here, reusing a block that is still in cache repays an extra frame

# Mapped through libc, because Python's mmap holds a descriptor for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


# Counted on both sides of the fork, for the blocks that other threads make or free meanwhile.
os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


def shared_memory_works() -> bool:
    try:
        os.close(_sealed_memfd(mmap.PAGESIZE))
    except (AttributeError, OSError):
        return False
    return True


def _sealed_memfd(size: int) -> int:
    fd = os.memfd_create("tensorlink", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        # A peer that shrank the file would crash everybody else with SIGBUS.
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
    except OSError:
        os.close(fd)
        raise
    return fd


class _Bytes(ctypes.Array[ctypes.c_ubyte]):
    """Open-ended, because ctypes needs a type for each length, and types are slow to make."""

    __slots__ = ("owner",)
    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize

    owner: object


# Indexed by address. A slice keeps nothing alive, and copying one costs far less than a call through ctypes.
MEMORY = memoryview(_Bytes.from_address(0)).cast("B")


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would keep."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


class Mapping:
    """A range of address space, unmapped when nothing refers to it."""

    _unmap = _libc.munmap
    address = 0

    def __init__(self, size: int, fd: int = -1) -> None:
        flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANON
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if address == _MAP_FAILED:
            raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        self.address = address
        self.size = size

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


class Block:
    """Part of a mapping. When the last reference goes, it reports to `returns` whether it may be reused."""

    __slots__ = ("mapping", "offset", "address", "size", "_returns", "_tag", "_forks")

    def __init__(self, mapping: Mapping, offset: int, size: int, returns: deque[Any], tag: object) -> None:
        self.mapping = mapping
        self.offset = offset
        self.address = mapping.address + offset
        self.size = size
        self._returns = returns
        self._tag = tag
        self._forks = _forks

    def __len__(self) -> int:
        return self.size

    def buffer(self) -> Any:
        """A writable buffer that keeps the block alive. Only its first `size` bytes exist."""
        buffer = _Bytes.from_address(self.address)
        buffer.owner = self
        return buffer

    def view(self) -> memoryview:
        return memoryview(self.buffer()).cast("B")[: self.size]

    def abandon(self) -> None:
        """Never reuse this memory: another process may have tensors on it."""
        self._forks = -1

    def __del__(self) -> None:
        # This may run on any thread and inside any lock, so it only enqueues.
        self._returns.append((self._tag, self._forks == _forks))


class Segment(Mapping):
    """A mapping that blocks are cut from, lowest address first, so that few pages are ever touched."""

    _numbers = itertools.count()

    def __init__(self, size: int, shared: bool) -> None:
        self.fd = _sealed_memfd(size) if shared else -1
        try:
            super().__init__(size, self.fd)
        except MemoryError:
            self.close_descriptor()
            raise
        if not shared and hasattr(mmap, "MADV_HUGEPAGE"):
            _libc.madvise(self.address, size, mmap.MADV_HUGEPAGE)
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
        _libc.madvise(self.address + start, end - start, mmap.MADV_REMOVE if self.shared else mmap.MADV_DONTNEED)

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


@dataclass(slots=True, eq=False)
class SplitPayload:
    """A payload whose last part, from `device_start`, is in `buffer`: a tensor of bytes on a GPU."""

    host: bytes | Block
    device_start: int
    device_size: int
    buffer: Any = None  # at the receiver, None until the transfer begins
    written: Any = None  # at the sender, the event after which `buffer` holds the value

    def __len__(self) -> int:
        return self.device_start + self.device_size


Borrowed = list[memoryview]  # pieces of the caller's own memory
Payload = bytes | Block | SplitPayload | Borrowed
