"""Address space, shared or private, and access to it by address."""

import ctypes
import errno
import fcntl
import mmap
import os
import sys
from typing import Any

from tensorlink_server.wire.descriptors import explained

from .._base.descriptor import Descriptor

# Mapped through libc, because Python's mmap holds a descriptor for each mapping.
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_madvise_briefly = ctypes.PyDLL(None, use_errno=True).madvise  # keeps the GIL
_madvise_briefly.argtypes = libc.madvise.argtypes
MAP_FAILED = ctypes.c_void_p(-1).value

# Linux's numbers. A Python that was built against an old C library, as conda's and uv's are, lacks these names.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_MADV_REMOVE, _MADV_HUGEPAGE, _MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 9, 14, 22, 23

_GRANULE_BITS = 21
_ours: dict[int, tuple[int, int]] = {}  # the bounds of a `Mapping` in each granule, which spares a call to the system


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


class _Bytes(ctypes.Array[ctypes.c_ubyte]):
    """Open-ended, because ctypes needs a type for each length, and types are slow to make."""

    __slots__ = ("owner",)
    _type_ = ctypes.c_ubyte
    _length_ = sys.maxsize

    owner: object


# Indexed by address. A slice keeps nothing alive, and copying one costs far less than a call through ctypes.
MEMORY = memoryview(_Bytes.from_address(0)).cast("B")


def buffer_at(address: int, owner: object) -> Any:
    """A writable buffer without an end, which keeps `owner` alive."""
    buffer = _Bytes.from_address(address)
    buffer.owner = owner
    return buffer


def trim_heap() -> None:
    """Have glibc give back the freed memory that it would keep."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


class Mapping:
    """A range of address space, unmapped when nothing refers to it. With a `file`, it is shared."""

    _unmap = libc.munmap  # it must outlast this module
    _forget = _ours.pop
    _granules = range(0)
    address = 0

    def __init__(self, size: int, file: Descriptor | None = None) -> None:
        self._file = file
        self.fd = fd = -1 if file is None else file.fileno()
        self.size = size
        self.shared = fd >= 0
        flags = mmap.MAP_SHARED if self.shared else mmap.MAP_PRIVATE | mmap.MAP_ANON
        address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
        if address == MAP_FAILED:
            reason = os.strerror(ctypes.get_errno())
            self.close_descriptor()
            raise MemoryError(f"cannot map {size:,} bytes: {reason}")
        self.address = address
        self._granules = range(address >> _GRANULE_BITS, (address + size - 1 >> _GRANULE_BITS) + 1)
        _ours.update(dict.fromkeys(self._granules, (address, address + size)))
        if not self.shared and sys.platform == "linux":
            libc.madvise(address, size, _MADV_HUGEPAGE)

    def release_pages(self, start: int, end: int) -> None:
        """Give them back to the system. Those of a shared mapping go for every process."""
        libc.madvise(self.address + start, end - start, _MADV_REMOVE if self.shared else mmap.MADV_DONTNEED)

    def close_descriptor(self) -> None:
        self.fd = -1
        if self._file is not None:
            self._file.close()

    def __del__(self) -> None:
        for granule in self._granules:
            self._forget(granule, None)
        if self.address:
            self._unmap(self.address, self.size)
