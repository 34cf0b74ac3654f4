"""A thread for work that may wait for the GPU, which must never happen under a client's lock."""

import queue
import threading
from collections.abc import Callable

from tensorlink_server.wire.threads import ServiceThread


class Worker:
    """Thread-safe. It runs its tasks in order, and they must not raise."""

    def __init__(self, name: str) -> None:
        self.is_closed = False
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_started = False
        self._ended = threading.Event()

    def start(self) -> bool:
        """False if there can be no more threads, as when Python 3.12 is ending."""
        with self._lock:
            return self._start()

    def run(self, task: Callable[[], None]) -> None:
        """On this thread if there is no other."""
        with self._lock:
            if self._start():
                self._tasks.put(task)
                return
        task()

    def close(self) -> threading.Event:
        """Returns the event of its last task's end."""
        with self._lock:
            self.is_closed = True
            self._tasks.put(None)
            if not self._is_started:
                self._ended.set()
        return self._ended

    def _start(self) -> bool:
        if not self._is_started and not self.is_closed:
            try:
                ServiceThread(target=self._work, name=self._name, daemon=True).start()
            except RuntimeError:
                return False
            self._is_started = True
        return not self.is_closed

    def _work(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # it may hold device memory
        self._ended.set()
