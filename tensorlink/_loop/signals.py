"""Holds signals back while the main thread is inside a call, so that no handler runs between two lines of it.

Python runs a handler between any two bytecodes of the main thread, and the handler may raise. So for the length of a
call, every Python handler is swapped for one that only takes a note. An exception may strike the swapping itself,
which is why `release` can be called again at any point, and finishes the job.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# Ctrl-C comes first, and so is given back last.
_NUMBERS = sorted(map(int, signal.valid_signals()), key=lambda number: number != signal.SIGINT)


class Signals:
    """Only the main thread may call `hold` and `release`."""

    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.holder: Callable[[], None] | None = None  # wakes the call that is holding them
        self.pending: dict[int, FrameType | None] = {}
        self._swapped: dict[int, Any] = {}  # the program's own handlers
        self._seen: list[Any] = []
        self._caught: dict[int, Any] = {}  # those of `_seen` that are Python's
        self._note = self._note_signal

    def hold(self, wake: Callable[[], None]) -> None:
        self.holder = wake
        handlers = [*map(_signal.getsignal, _NUMBERS)]
        if handlers != self._seen:
            pairs = zip(_NUMBERS, handlers, strict=True)
            self._caught = {number: each for number, each in pairs if callable(each) and each is not self._note}
            self._seen = handlers
        self._swapped.update(self._caught)
        for number in self._caught:
            _signal.signal(number, self._note)

    def release(self) -> None:
        """Give the handlers back, and run them for what came meanwhile."""
        self.holder = None
        swapped = self._swapped
        for number in [*reversed(swapped)]:
            if number in swapped:  # else a handler has made a call of its own meanwhile
                _signal.signal(number, swapped[number])
                swapped.pop(number, None)
        if self.pending:
            self._deliver()

    def restore_in_child(self) -> None:
        self.main_thread = threading.get_ident()
        self.pending.clear()
        self.release()

    def _deliver(self) -> None:
        number = next(iter(self.pending))
        frame, handler = self.pending.pop(number), _signal.getsignal(number)
        try:
            if callable(handler):
                handler(number, frame)
        finally:
            if self.pending:
                self._deliver()

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self.pending[number] = frame
        if self.holder is not None:
            self.holder()
        else:  # `release` is under way, or was cut short
            self.release()


signals = Signals()
os.register_at_fork(after_in_child=signals.restore_in_child)
