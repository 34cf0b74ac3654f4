"""How much memory a process has in use. Its resident size will not do for finding a leak.

That also counts the pages of libraries, which are read in when some rare code first runs, and the free memory between
the heap's live chunks. Each of the two may grow by megabytes in a process that keeps nothing.
"""

import ctypes
import os
import re
from pathlib import Path

ENVIRONMENT = {"PYTHONMALLOC": "malloc"}  # of a process that measures itself, so that glibc counts Python's objects too

_STACK_BYTES = 64 << 10  # about what a thread touches
_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def memory_in_use():
    """The heap's live chunks, the resident pages of pools and rings, and the threads' stacks."""
    heap = ctypes.CFUNCTYPE(_Heap)(("mallinfo2", ctypes.CDLL(None)))()
    shared = re.findall(r"RssShmem:\s+(\d+)", Path("/proc/self/status").read_text())
    # tensorlink's private mappings are known by their advice to use huge pages.
    mappings = re.findall(r"^Rss:\s+(\d+).*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    private = [kib for kib, flags in mappings if "hg" in flags.split()]
    stacks = _STACK_BYTES * len(os.listdir("/proc/self/task"))
    return heap.uordblks + heap.hblkhd + (sum(map(int, shared + private)) << 10) + stacks
