"""Address space, shared or private, and access to it by address."""

import ctypes
import fcntl
import mmap
import os
import sys
from typing import Any

# Mapped through libc, because Python's mmap holds a descriptor for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


def shared_memory_works() -> bool:
    try:
        os.close(sealed_memfd(mmap.PAGESIZE))
    except (AttributeError, OSError):
        return False
    return True


def sealed_memfd(size: int) -> int:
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


def buffer_at(address: int, owner: object) -> Any:
    """A writable buffer without an end, which keeps `owner` alive."""
    buffer = _Bytes.from_address(address)
    buffer.owner = owner
    return buffer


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

    def advise(self, start: int, end: int, advice: int) -> None:
        _libc.madvise(self.address + start, end - start, advice)

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)
