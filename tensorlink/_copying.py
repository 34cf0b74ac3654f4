"""Large copies, on two cores: one alone cannot saturate memory, and the receiver's is usually idle."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator

TWO_CORES_FROM_BYTES = 8 << 20

_PIECE_BYTES = 4 << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def copy_on_two_cores(destination: int, source: int, size: int, owners: object) -> None:
    """Each thread takes the next piece, so a helper that gets no core holds little up.

    `owners` keep both ranges alive for the helper, should an exception take the caller away.
    """
    starts = iter(range(0, size, _PIECE_BYTES))

    def copy(starts: Iterator[int], owners: object) -> None:
        for start in starts:
            ctypes.memmove(destination + start, source + start, min(_PIECE_BYTES, size - start))

    helper = threading.Thread(target=copy, args=(starts, owners), name="tensorlink-copy", daemon=True)
    if usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter is ending
            helper.start()
    copy(starts, owners)
    if helper.is_alive():
        helper.join()
