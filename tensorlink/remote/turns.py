"""A service's threads, and whose turn it is.

The thread that has read a request also runs it, so nothing is handed over. Handlers start in order of arrival.

A handler that waits for another service is paused, and its place goes to *nested* ones: those that some service is
waiting for. They never wait for a paused handler, so services that call each other cannot deadlock.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

import torch

if TYPE_CHECKING:
    from .accumulators import Accumulator


class Runnable(Protocol):
    is_nested: bool
    training: bool | None  # handlers run side by side only if they agree on this
    accumulator: "Accumulator | None"  # of the caller for whom it works

    @property
    def is_wanted(self) -> bool: ...

    def runs_alone(self) -> bool: ...

    def before_pause(self) -> None: ...

    def set_up(self, stack: contextlib.ExitStack) -> None:
        """Put the target in the state that the handler needs. The stack undoes that at a pause, and at the end."""

    def run(self, turn: "Turn") -> None: ...


class _Current(threading.local):
    turn: "Turn | None" = None


_current = _Current()


def current_turn() -> "Turn | None":
    """That of the handler which this thread is running."""
    return _current.turn


class Turn:
    """A handler's time with the target. Its `with` block holds the state that the handler needs."""

    def __init__(self, threads: "Threads", handler: Runnable) -> None:
        self.handler = handler
        self.is_alone = False
        self._threads = threads
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        try:
            self.handler.set_up(self._stack)
        except BaseException:
            self._stack.close()
            raise
        _current.turn = self

    def __exit__(self, *exception: object) -> None:
        _current.turn = None
        self._stack.close()

    def add(self, state: contextlib.AbstractContextManager[Any]) -> None:
        """RemoteRef this too, until the next pause or the end."""
        self._stack.enter_context(state)

    @contextlib.contextmanager
    def giving_way(self) -> Iterator[None]:
        self.handler.before_pause()
        self.__exit__()
        self._threads.pause(self)
        try:
            yield
        finally:
            self._threads.resume(self)
            self.__enter__()


class Threads:
    def __init__(self, name: str, limit: int, read: Callable[[], Runnable | None]) -> None:
        """`read` waits a short while for the next handler, and raises nothing."""
        self._name = name
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        self._limit = limit
        self._read = read
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)  # for the idle threads, of which one is enough
        self._has_room = threading.Condition(self._lock)  # for the handlers that are resuming
        self._threads: list[threading.Thread] = []
        self._waiting: deque[Runnable] = deque()
        self._running: list[Turn] = []
        self._paused: list[Turn] = []  # with those that are resuming
        self._resuming = self._idle = 0
        self._is_reading = self._is_stopped = False

    def start(self) -> None:
        with self._lock:
            self._call_for_help()

    def stop(self) -> None:
        """Drop the handlers that have not begun. The others go on to their end."""
        with self._lock:
            self._is_stopped = True
            self._waiting.clear()
            self._has_work.notify_all()

    def join(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        if threading.current_thread() not in self._threads:  # else they may be waiting for this one
            for thread in self._threads:
                thread.join(max(deadline - monotonic(), 0))

    def pause(self, turn: Turn) -> None:
        with self._lock:
            self._running.remove(turn)
            self._paused.append(turn)
            self._call_for_help()

    def resume(self, turn: Turn) -> None:
        with self._lock:
            self._resuming += 1
            self._has_room.wait_for(lambda: self._fits(turn.handler))
            self._resuming -= 1
            self._paused.remove(turn)
            self._begin(turn)

    def _work(self) -> None:
        if self._gpu:  # a new thread is on GPU 0
            torch.cuda.set_device(self._gpu)
        with self._lock:
            self._idle -= 1
            while not self._is_stopped:
                if not self._run_next() and not self._read_next():
                    self._idle += 1
                    self._has_work.wait()
                    self._idle -= 1

    def _run_next(self) -> bool:
        handler = self._next_handler()
        if handler is None:
            return False
        self._waiting.remove(handler)
        if not handler.is_wanted:
            return True
        turn = Turn(self, handler)
        self._begin(turn)
        self._lock.release()
        try:
            handler.run(turn)
        finally:
            self._lock.acquire()
            self._running.remove(turn)
            if self._resuming:
                self._has_room.notify_all()
        return True

    def _read_next(self) -> bool:
        if not self._needs_reader():
            return False
        self._is_reading = True
        self._lock.release()
        try:
            handler = self._read()
        finally:
            self._lock.acquire()
            self._is_reading = False
        if handler is not None and not self._is_stopped:
            self._waiting.append(handler)
        return True

    def _begin(self, turn: Turn) -> None:
        turn.is_alone = turn.handler.runs_alone()
        self._running.append(turn)
        self._call_for_help()

    def _next_handler(self) -> Runnable | None:
        if not self._waiting or self._resuming:
            return None
        if self._fits(self._waiting[0], self._paused):
            return self._waiting[0]
        nested = next((handler for handler in self._waiting if handler.is_nested), None) if self._paused else None
        return nested if nested is not None and self._fits(nested) else None

    def _fits(self, handler: Runnable, paused: Sequence[Turn] = ()) -> bool:
        """Whether it may run beside those that are running, and these paused ones."""
        count = len(self._running) + len(paused)
        if not count:
            return True
        if any(turn.is_alone for turn in paused):  # a step that has reached some services, and not yet others
            return False
        agrees = all(not turn.is_alone and turn.handler.training == handler.training for turn in self._running)
        return count < self._limit and agrees and not handler.runs_alone()

    def _needs_reader(self) -> bool:
        has_room = len(self._running) < self._limit and (bool(self._paused) or not self._waiting)
        return has_room and not self._is_reading

    def _call_for_help(self) -> None:
        is_needed = not self._is_stopped and (self._needs_reader() or self._next_handler() is not None)
        if is_needed and not self._idle:
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
            self._idle += 1
        elif is_needed:
            self._has_work.notify()
        if self._resuming:
            self._has_room.notify_all()
