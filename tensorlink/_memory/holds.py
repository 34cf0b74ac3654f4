"""Who still uses which pages of a shared segment. The kernel keeps the record, so it is right after any death.

Each process has the segment's file open separately, and locks what it holds. Such a lock lasts while anybody has that
opening as a descriptor, in a socket or as a mapping, forked children included. So that holders can be told apart, each
locks in a lane of its own: a stretch of offsets as long as the file, which begins at its descriptor's position.

A hold begins as the whole segment, and only ever shrinks. A page that nobody holds can therefore be released.
"""

import fcntl
import mmap
import os
import struct
from collections.abc import Iterable, Iterator

from tensorlink_server.wire.descriptors import explained

from .._base.descriptor import Descriptor
from .mapping import sealed_memfd

Range = tuple[int, int]

_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # Linux's numbers, which some Pythons lack
_FLOCK = struct.Struct("hhqqi4x")
_END = 1 << 62


def shared_memory_obstacle() -> str | None:
    try:
        with sealed_memfd(mmap.PAGESIZE) as file:
            open_lane(file.fileno(), mmap.PAGESIZE, mmap.PAGESIZE).close()
    except OSError as error:
        return str(error)
    return None


def hold_all(fd: int, size: int) -> None:
    _lock(fd, fcntl.F_RDLCK, 0, size)


def open_lane(fd: int, lane: int, size: int) -> Descriptor:
    """A descriptor for another process, which holds the whole segment from now on."""
    try:
        theirs = Descriptor(f"/proc/self/fd/{fd}", "r+")
    except OSError as error:
        raise explained(error) from None
    theirs.seek(lane)
    hold_all(theirs.fileno(), size)
    return theirs


def let_go(fd: int, ranges: Iterable[Range]) -> None:
    for start, end in ranges:
        _lock(fd, fcntl.F_UNLCK, start, end)


def is_held(fd: int, lane: int, start: int, end: int) -> bool:
    return _find(fd, lane + start, lane + end) is not None


def held_by_others(fd: int, size: int) -> list[Range]:
    held, unsearched = [], [(0, _END)]
    while unsearched:
        start, end = unsearched.pop()
        if start < end and (found := _find(fd, start, end)):
            lane = found[0] // size * size
            held.append((found[0] - lane, found[1] - lane))
            unsearched += [(start, found[0]), (found[1], end)]
    return held


def gaps(ranges: Iterable[Range], size: int) -> Iterator[Range]:
    reached = 0
    for start, end in [*sorted(ranges), (size, size)]:
        if start > reached:
            yield reached, start
        reached = max(reached, end)


def _lock(fd: int, kind: int, start: int, end: int) -> None:
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_CUR, start, end - start, 0))


def _find(fd: int, start: int, end: int) -> Range | None:
    answer = fcntl.fcntl(fd, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0))
    kind, _, first, length, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else (first, first + length if length else _END)
