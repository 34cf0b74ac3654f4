"""What a client's threads have to do: descriptors to serve, tasks and timers. The `Loop` decides which thread does it.

Unless it says otherwise, every method needs the client's lock. An exception that a task lets out may have left the
state half changed, and ends the client.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from .._base.finalizers import NOTHING, Task
from .poller import Events, Poller

if TYPE_CHECKING:
    from .._channel.native import Ring

TICK = 0.25  # the longest sleep, and the period of housekeeping


class Agenda:
    def __init__(self, urgent: deque[Task], on_crash: Callable[[BaseException], None]) -> None:
        self.stopped = False
        self.forked = False
        self.has_crashed = False
        self.before_next_call = urgent.append  # needs no lock, and wakes nobody
        self._on_crash = on_crash
        self._poller = Poller()
        self._front, self._back = self._poller.front, self._poller.back
        self._handlers: dict[int, Task] = {self._front.fd: self._front.silence}
        self._urgent = urgent
        self._posted: deque[Task] = deque()
        self._deferred: deque[Task] = deque()
        self._timers: list[tuple[float, int, Task]] = []
        self._timer_numbers = itertools.count()

    def crash(self, error: BaseException) -> None:
        """An exception has struck work that cannot bear one."""
        if not self.has_crashed:
            self.has_crashed = True
            self._on_crash(error)

    def watch(self, fd: int, on_ready: Task, writable: bool = False) -> None:
        self._handlers[fd] = on_ready
        self._poller.watch(fd, writable)
        self._wake()

    def unwatch(self, fd: int) -> None:
        if fd in self._handlers:
            self._poller.unwatch(fd)
            del self._handlers[fd]
            for bell in (self._front, self._back):
                if bell.asleep:
                    bell.ring()  # a poll in progress keeps the socket open, which hides our leaving

    def watch_ring(self, ring: "Ring", on_ready: Task) -> None:
        """Its bell must be watched too."""
        self._handlers[self._poller.watch_ring(ring)] = on_ready
        self._wake()

    def unwatch_ring(self, ring: "Ring") -> None:
        self._handlers.pop(self._poller.unwatch_ring(ring), None)

    def post(self, task: Task) -> None:
        """Run `task` under the lock, soon. Needs no lock, so any thread or finalizer may call it."""
        if not self.forked and not self.stopped:
            self._posted.append(task)
            self._wake()

    def run_urgent_soon(self) -> None:
        """After `before_next_call`, in case there is no next call."""
        self.post(partial(self._run_all, self._urgent))

    def defer(self, task: Task) -> None:
        """Run `task` within milliseconds, but not before the caller's next send has had its chance."""
        if self._front.asleep or self._back.asleep:
            task()
        else:
            self._deferred.append(task)

    def call_later(self, delay: float, task: Task) -> None:
        heapq.heappush(self._timers, (monotonic() + delay, next(self._timer_numbers), task))
        if delay < TICK:
            self._wake()

    def _wake(self) -> None:
        if self._front.asleep:
            self._front.ring()
        elif self._back.asleep:
            self._back.ring()

    def _time_to_sleep(self, timeout: float) -> float:
        if self._posted or timeout <= 0:
            return 0
        return max(min(timeout, TICK, self._timers[0][0] - monotonic()), 0) if self._timers else min(timeout, TICK)

    def _handle(self, events: Events) -> None:
        try:
            for fd, _ in events:
                self._handlers.get(fd, NOTHING)()
        except BaseException as error:
            self.crash(error)
            raise
        timers = self._timers
        while timers and timers[0][0] <= monotonic():
            self._posted.append(heapq.heappop(timers)[2])
        if self._posted:
            self._run_all(self._posted)

    def _run_all(self, tasks: deque[Task]) -> None:
        """Those that they add wait for the next turn."""
        try:
            for _ in range(len(tasks)):
                if tasks:  # else a task has run the rest
                    tasks.popleft()()
        except BaseException as error:
            self.crash(error)
            raise
