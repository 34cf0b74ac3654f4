"""Holds signals back while the main thread is inside a call, so that no handler runs between two lines of it.

Python runs a handler between any two bytecodes of the main thread, and the handler may raise. So for the length of a
call, every Python handler is swapped for one that only takes a note. An exception may strike the swapping itself,
which is why `release` can be called again at any point, and finishes the job.
"""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import itertools
import os
import signal
import threading
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

_ALL = tuple(map(int, signal.valid_signals()))
# Looking at every signal's handler would slow each call by a tenth. So a call looks at these, and at those that had
# a handler lately. A new handler for any other signal is noticed within 20 ms.
_USUAL = tuple(
    int(signal.Signals[f"SIG{name}"]) for name in ("INT", "TERM", "HUP", "ALRM", "VTALRM", "PROF", "USR1", "USR2")
)
_SURVEY_INTERVAL = 0.02
_get_handler, _set_handler = _signal.getsignal, _signal.signal


class Signals:
    """Only the main thread may call `hold` and `release`."""

    def __init__(self) -> None:
        self.main_thread = threading.main_thread().ident
        self.holder: Callable[[], None] | None = None  # wakes the call that is holding them
        self.pending: dict[int, FrameType | None] = {}
        self._numbers: tuple[int, ...] = _USUAL  # the signals that each call looks at
        self._handlers: list[Any] = []  # theirs, at the last look
        self._surveyed_at = 0.0
        self._caught: list[tuple[int, Any]] = []  # the signals that have a Python handler, with it
        self._releases = 0
        self._note = self._note_signal

    def hold(self, wake: Callable[[], None]) -> None:
        """Until it has finished, a handler may run and make a call of its own, whose end undoes the swapping."""
        while True:
            releases = self._releases
            is_changed = [*map(_get_handler, self._numbers)] != self._handlers
            if is_changed or monotonic() > self._surveyed_at + _SURVEY_INTERVAL:
                self._survey()
            for number, handler in self._caught:
                if _get_handler(number) is not handler:  # another that is equal to it
                    self._surveyed_at = 0.0
                    break
                _set_handler(number, self._note)
            self.holder = wake
            if self._releases == releases and self._surveyed_at:
                return
            self.release()

    def release(self) -> None:
        """Give the handlers back, and run them for what came meanwhile."""
        self.holder = None
        self._releases += 1
        self._give_back()
        if self.pending:
            self._deliver()

    def restore_in_child(self) -> None:
        self.main_thread = threading.get_ident()
        self.pending.clear()
        self.release()

    def _give_back(self) -> None:
        for number, handler in self._caught:
            if _get_handler(number) is self._note:
                _set_handler(number, handler)

    def _survey(self) -> None:
        self._surveyed_at = 0.0
        self._give_back()
        caught = tuple(itertools.compress(_ALL, map(callable, map(_get_handler, _ALL))))
        self._caught = [(number, _get_handler(number)) for number in caught]
        self._numbers = _USUAL + caught
        self._handlers = [*map(_get_handler, self._numbers)]
        self._surveyed_at = monotonic()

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
