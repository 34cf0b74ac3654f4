"""Address space, shared or private, and access to it by address."""

import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import sys
from functools import partial
from typing import Any

from tensorlink_server.wire.descriptors import explained

from .._base.descriptor import Descriptor
from .._base.finalizers import NOTHING, Finalizer, together

# Mapped through libc, because Python's mmap holds a descriptor for each mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
if sys.platform == "linux":
    libc.mremap.restype = ctypes.c_void_p
    libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_madvise_briefly = ctypes.PyDLL(None, use_errno=True).madvise  # keeps the GIL
_madvise_briefly.argtypes = libc.madvise.argtypes
_hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))
MAP_FAILED = ctypes.c_void_p(-1).value

# Linux's numbers. A Python that was built against an old C library, as conda's and uv's are, lacks these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_MADV_REMOVE, _MADV_HUGEPAGE, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 9, 14, 22, 23

_MAP_FIXED, _MAP_NORESERVE, _MREMAP_MAYMOVE, _MREMAP_FIXED = 0x10, 0x4000, 1, 2
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_GRANULE_BITS = 21
_ours: dict[int, tuple[int, int]] = {}  # the bounds of a `Mapping` in each granule, which spares a call to the system


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def sealed_memfd(size: int, name: bytes = b"tensorlink") -> Descriptor:
    if sys.platform != "linux" or not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd_create")
    try:
        file = Descriptor(libc.memfd_create(name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING), "r+")
    except ValueError:  # it has returned -1
        raise explained(
            OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
        ) from None
    file.truncate(size)
    # A peer that shrank the file would crash everybody else with SIGBUS.
    fcntl.fcntl(file, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)
    return file


def can_shrink(fd: int) -> bool:
    return not fcntl.fcntl(fd, _F_GET_SEALS) & _F_SEAL_SHRINK


def is_readable(address: int) -> bool:
    """False if reading would end the process. True also where the system does not say, as before Linux 5.14."""
    start, end = _ours.get(address >> _GRANULE_BITS, (0, 0))
    return start <= address < end or _fault_in(address, _MADV_POPULATE_READ) not in (errno.ENOMEM, errno.EFAULT)


def is_writable(address: int) -> bool:
    """Likewise, for memory that is readable."""
    return _fault_in(address, _MADV_POPULATE_WRITE) != errno.EINVAL or _fault_in(address, _MADV_POPULATE_READ) != 0


def _fault_in(address: int, advice: int) -> int:
    """The error that the system gets from touching a page in our place, or 0."""
    if sys.platform != "linux":
        return errno.EINVAL
    return ctypes.get_errno() if _madvise_briefly(address & -mmap.PAGESIZE, 1, advice) else 0


class _Memory(ctypes.Array[ctypes.c_ubyte]):
    """Open-ended, because ctypes needs a type for each length, and types are slow to make."""

    __slots__ = ("owner",)
    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize

    owner: object


# Indexed by address. A slice keeps nothing alive, and copying one costs far less than a call through ctypes.
MEMORY = memoryview(_Memory.from_address(0)).cast("B")


def buffer_at(address: int, owner: object) -> Any:
    """A writable buffer without an end, which keeps `owner` alive."""
    buffer = _Memory.from_address(address)
    buffer.owner = owner
    return buffer


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would keep."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _mapped(address: int, size: int) -> int:
    if address == MAP_FAILED:
        raise MemoryError(f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return address


class Mapping:
    """A range of address space, unmapped when nothing refers to it. With a `file`, it is shared."""

    def __init__(self, size: int, file: Descriptor | None = None) -> None:
        self._file = file
        self.fd = fd = -1 if file is None else file.fileno()
        self.size = size
        self.shared = fd >= 0
        flags = mmap.MAP_SHARED if self.shared else mmap.MAP_PRIVATE | mmap.MAP_ANON
        self.address = address = _mapped(libc.mmap(None, size, _READ_WRITE, flags, fd, 0), size)
        self._views = [address]  # all that it has mapped, each of `size` bytes
        granules = range(address >> _GRANULE_BITS, (address + size - 1 >> _GRANULE_BITS) + 1)
        forget, unmap = map(_ours.pop, granules, itertools.repeat(None)), map(libc.munmap, self._views, [size] * 3)
        # The collector finalizes a whole cycle at once. A block in it would then be handed back to the janitor, who
        # would release pages that are no longer ours. Hidden from the collector, this waits for the last reference.
        self._unmapper = Finalizer()
        self._unmapper.__del__ = together(partial(list, forget), partial(list, unmap), file.close if file else NOTHING)
        _hide_from_collector(self._unmapper)
        self._shared_view = address  # where the file's own pages can be reached
        self._private_view = 0
        _ours.update(dict.fromkeys(granules, (address, address + size)))
        if not self.shared and sys.platform == "linux":
            libc.madvise(address, size, _MADV_HUGEPAGE)

    def release_pages(self, start: int, end: int) -> None:
        """Give them back to the system. Those of a shared mapping go for every process."""
        if self.shared:
            libc.madvise(self._shared_view + start, end - start, _MADV_REMOVE)
        if not self.shared or self._shared_view != self.address:
            libc.madvise(self.address + start, end - start, mmap.MADV_DONTNEED)

    def close_descriptor(self) -> None:
        self.fd = -1
        if self._file is not None:
            self._file.close()

    def copy_on_write(self, start: int, end: int) -> None:
        """Keep the contents and the addresses of these pages, and keep what is written to them in this process.

        Once the descriptor has been closed, it does so for the whole mapping, if `prepare_copy_on_write` came first.
        """
        if self._shared_view == self.address:
            self._shared_view = _mapped(libc.mremap(self.address, 0, self.size, _MREMAP_MAYMOVE, None), self.size)
            self._views.append(self._shared_view)
        if self.fd >= 0:
            self._map_file(self.address + start, start, end, mmap.MAP_PRIVATE | _MAP_FIXED)
        elif view := self._private_view:
            _mapped(libc.mremap(view, self.size, self.size, _MREMAP_MAYMOVE | _MREMAP_FIXED, self.address), self.size)
            self._views.remove(view)
            self._private_view = 0

    def prepare_copy_on_write(self) -> None:
        self._private_view = self._map_file(None, 0, self.size, mmap.MAP_PRIVATE)
        self._views.append(self._private_view)

    def share_again(self, start: int, end: int) -> None:
        """Undo `copy_on_write`, and forget what was written since. Without a descriptor nothing is handed out again."""
        if self.fd >= 0:
            self._map_file(self.address + start, start, end, mmap.MAP_SHARED | _MAP_FIXED)

    def _map_file(self, at: int | None, start: int, end: int, flags: int) -> int:
        return _mapped(libc.mmap(at, end - start, _READ_WRITE, flags | _MAP_NORESERVE, self.fd, start), end - start)
