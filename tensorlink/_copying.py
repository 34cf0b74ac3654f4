"""Large copies, on two cores: one alone cannot saturate memory, and the peer's is usually idle."""

import contextlib
import ctypes
import os
import threading

BRIEF_BYTES = 256 << 10  # a copy up to this size takes less time than giving up a lock, or the GIL, and retaking it
TWO_CORES_FROM_BYTES = 8 << 20

_PIECE_BYTES = 4 << 20

Copy = tuple[int, int, int]  # the destination, the source and the length


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def copy_on_two_cores(copies: list[Copy], owners: object) -> None:
    """Each thread takes the next piece, so a helper that gets no core holds little up.

    `owners` keep the memory alive for the helper, should an exception take the caller away.
    """
    pieces = [
        (destination + start, source + start, min(_PIECE_BYTES, size - start))
        for destination, source, size in copies
        for start in range(0, size, _PIECE_BYTES)
    ]
    remaining = iter(pieces)

    def copy(owners: object) -> None:
        for piece in remaining:
            ctypes.memmove(*piece)

    helper = threading.Thread(target=copy, args=(owners,), name="tensorlink-copy", daemon=True)
    if usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter is ending
            helper.start()
    copy(owners)
    if helper.is_alive():
        helper.join()
