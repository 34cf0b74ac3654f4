"""Holds Ctrl-C back while the main thread updates a client, so that it never lands between two steps."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps these in enums, at ten times the cost
import threading
from collections.abc import Callable
from signal import SIGINT
from types import FrameType
from typing import Any

_SIGINT = int(SIGINT)


class Interrupts:
    """`hold` and `release` bracket a call; `deliver` runs the program's own handler at a safe point."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending = False
        self._wake = wake
        self._main_thread = threading.main_thread().ident
        self._handler: Any = None
        self._note = self._note_interrupt

    def hold(self) -> None:
        if threading.get_ident() == self._main_thread:
            handler = _signal.getsignal(_SIGINT)
            if callable(handler) and handler is not self._note:
                self._handler = handler
                _signal.signal(_SIGINT, self._note)

    def release(self) -> None:
        if self._handler is not None and threading.get_ident() == self._main_thread:
            handler, self._handler = self._handler, None
            _signal.signal(_SIGINT, handler)
            if self.pending:
                self.pending = False
                handler(_SIGINT, None)

    def due(self) -> bool:
        return self.pending and threading.get_ident() == self._main_thread

    def _note_interrupt(self, number: int, frame: FrameType | None) -> None:
        self.pending = True
        self._wake()
