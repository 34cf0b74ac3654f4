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

# A Python handler cannot run for these, since the process never gets back to Python.
_FATAL = {signal.SIGKILL, signal.SIGSTOP, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGSYS}
_NUMBERS = tuple(map(int, signal.valid_signals() - _FATAL))
_get_handler, _set_handler = _signal.getsignal, _signal.signal


class Signals:
    """Only the main thread may call `hold` and `release`."""

    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.holder: Callable[[], None] | None = None  # wakes the call that is holding them
        self.pending: dict[int, FrameType | None] = {}
        self._seen: list[Any] = []  # all handlers, at the last look
        self._caught: list[tuple[int, Any]] = []  # those of them that are Python's
        self._swapped: list[tuple[int, Any]] = []  # and those that have yet to be given back
        self._note = self._note_signal

    def hold(self, wake: Callable[[], None]) -> None:
        if self._swapped:
            self.release()
        self.holder = wake
        handlers = [*map(_get_handler, _NUMBERS)]
        if handlers != self._seen:
            self._caught = [pair for pair in zip(_NUMBERS, handlers, strict=True) if callable(pair[1])]
            self._seen = handlers
        self._swapped = self._caught
        for number, _ in self._caught:
            _set_handler(number, self._note)

    def release(self) -> None:
        """Give the handlers back, and run them for what came meanwhile."""
        self.holder = None
        for number, handler in self._swapped:
            if _get_handler(number) is self._note:
                _set_handler(number, handler)
        self._swapped = []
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
