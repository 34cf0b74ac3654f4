"""Large copies, on two cores: one alone cannot saturate memory, and the peer's is usually idle."""

import _thread  # `threading` waits for a new thread to run, and so may give it this core for the whole copy
import contextlib
import ctypes
import os
from collections import deque

BRIEF_BYTES = 1 << 20  # a copy up to this size is too short to give up the GIL or a client's lock for
TWO_CORES_FROM_BYTES = 8 << 20

_PIECE_BYTES = 2 << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def copy_on_two_cores(copies: list[tuple[int, int, int]], owners: object) -> None:
    """Each thread takes the next piece, so a helper that gets no core holds little up.

    A copy is its destination, its source and its length.
    `owners` keep the memory alive for the helper, should a second exception cut the wait for it short.
    """
    pieces = iter(
        [
            (destination + start, source + start, min(_PIECE_BYTES, size - start))
            for destination, source, size in copies
            for start in range(0, size, _PIECE_BYTES)
        ]
    )
    helping, kept = _thread.allocate_lock(), [owners]

    def assist(kept: object) -> None:
        with helping:
            for piece in pieces:
                ctypes.memmove(*piece)

    if usable_cores() > 1:
        with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter is ending
            _thread.start_new_thread(assist, (kept,))
    try:
        for piece in pieces:
            ctypes.memmove(*piece)
    finally:  # after an exception too, the helper must stop before the caller goes on
        deque(pieces, maxlen=0)
        with helping:
            kept.clear()
