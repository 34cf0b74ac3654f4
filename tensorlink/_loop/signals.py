"""Holds signals back while the main thread updates a client, so that no handler runs between two steps."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._base.errors import TensorlinkError

# Ctrl-C, and those by which schedulers announce the end of a job.
_HELD = (int(signal.SIGINT), int(signal.SIGTERM), int(signal.SIGUSR1))


class Signals:
    """`hold` and `release` bracket a call. `release` runs the program's handlers for what came meanwhile."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending: list[int] = []
        self._wake = wake
        self._main_thread = threading.main_thread().ident
        self._handlers: dict[int, Any] | None = None
        self._note = self._note_signal

    def hold(self) -> None:
        if threading.get_ident() != self._main_thread:
            return
        if self._handlers is not None:
            raise TensorlinkError(
                "a signal handler or finalizer called a client in the middle of another call on the same thread. "
                "Only handlers of SIGINT, SIGTERM and SIGUSR1 may do that; elsewhere, set a flag or raise"
            )
        handlers = {}
        for number in _HELD:
            if callable(_signal.getsignal(number)):
                handlers[number] = _signal.signal(number, self._note)
        self._handlers = handlers

    def release(self) -> None:
        handlers = self._handlers
        if handlers is not None and threading.get_ident() == self._main_thread:
            self._handlers = None
            for number in reversed(handlers):  # Ctrl-C last, since it may strike at once
                _signal.signal(number, handlers[number])
            if self.pending:
                self._deliver(handlers)

    def due(self) -> bool:
        return bool(self.pending) and threading.get_ident() == self._main_thread

    def _deliver(self, handlers: dict[int, Any]) -> None:
        number = self.pending.pop(0)
        try:
            if number in handlers:
                handlers[number](number, None)
        finally:
            if self.pending:
                self._deliver(handlers)

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        if number not in self.pending:
            self.pending.append(number)
        self._wake()
