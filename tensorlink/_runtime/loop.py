"""Who reads the sockets: the thread that is waiting, else the background one.

One lock guards a client's state and sockets, and `Loop.call` takes it. A caller that must wait becomes the driver and
polls the sockets itself, so no message is handed from thread to thread. Other callers follow, asleep until something
changes. The background thread steps aside while callers are active. Unless it says otherwise, every method here and
in the layers above needs the lock.

Signals are held back during a call, so no task is cut short by one. Any other exception that a task lets out may have
left the state half changed, and ends the client.
"""

import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from tensorlink_server.wire.threads import ServiceThread, on_service_thread

from .._base.errors import TensorlinkError
from .._base.finalizers import NOTHING, Task, janitor
from .._channel import Ledger
from .._memory.copying import usable_cores
from .pace import Pace
from .poller import Events, Poller
from .signals import signals
from .spinning import WIRE_SPIN, Spinner

if TYPE_CHECKING:
    from .._channel.native import Ring

A = TypeVarTuple("A")
R = TypeVar("R")

TICK = 0.25  # the longest sleep, and the period of housekeeping
_LINGER = 2.0
_LOCK_RETRY = 0.002
_LOCK_HANDOVER = 100e-6  # for a thread that is blocked on the lock to wake up
_FROM_A_FINALIZER = (
    "a finalizer called a client in the middle of that client's own work. "
    "Only close() may be called there; for anything else, set a flag or start a thread"
)


class Loop:
    def __init__(self, name: str, ledger: Ledger, on_crash: Callable[[BaseException], None]) -> None:
        """The ledger is told when the lock is held, since its channels may be used without it at other times."""
        self.halted: Callable[[], Exception] | None = None  # makes the error that every call now raises
        self.on_halt: dict[Task, None] = {}
        self.links: set[object] = set()  # to other processes, whose frames can come sooner than a sleeper would wake
        self.stopped = False
        self.forked = False
        self.has_crashed = False
        self._spinner = Spinner() if usable_cores() > 1 else None
        self._ledger = ledger
        self._on_crash = on_crash
        self._urgent = ledger.urgent
        self._lock = threading.RLock()  # never taken twice, but it knows its owner
        self._acquire, self._release = self._lock.acquire, self._lock.release
        self.gate = ledger, self._acquire, self._release
        self._is_owned: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self._janitor: object = (one := janitor())
        self.nudge = partial(one.put, self.run_urgent_soon)  # as a built-in, for finalizers
        self._callers: set[int] = set()  # the threads that are inside `call`, with or without the lock
        self._is_wanted = False  # a thread is blocked on the lock
        self._driver: int | None = None
        self._drives = 0
        self._followers: list[threading.Lock] = []
        self._poller = Poller()
        self._front, self._back = self._poller.front, self._poller.back
        self._wake_driver = self._ring_front
        self._handlers: dict[int, Task] = {self._front.fd: self._front.silence}
        self.before_next_call = self._urgent.append  # needs no lock, and wakes nobody
        self._posted: deque[Task] = deque()
        self._deferred: deque[Task] = deque()
        self._timers: list[tuple[float, int, Task]] = []
        self._timer_numbers = itertools.count()
        self._lingering: list[threading.Event] = []
        self._parked = False
        self._unpark: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = ServiceThread(target=self._run, name=f"tensorlink-{name}", daemon=True)
        try:
            self._thread.start()
        except BaseException:
            self._poller.close()
            raise

    def call(self, work: Callable[[*A], R], *arguments: *A) -> R:
        """Run `work` under the lock, with signals held back. Needs no lock."""
        thread = get_ident()
        if thread in self._callers or self.forked:
            self.check()
            raise TensorlinkError(_FROM_A_FINALIZER)
        try:
            try:
                self._enter(thread)
                if self._urgent:
                    self._run_all(self._urgent)
                return work(*arguments)
            finally:
                self._leave(thread)
        except BaseException:
            self._leave(thread)  # again, since the exception may have struck the first attempt
            raise

    def unlocked(self, work: Callable[[*A], R], *arguments: *A) -> R:
        """Let other threads in during long work. Signals are still held back."""
        self._ledger.locked = self.halted is not None
        self._release()
        try:
            return work(*arguments)
        finally:
            self._take_lock()

    def give_way(self) -> None:
        """Between two slices of long work, let in a thread that is blocked on the lock."""
        if self._is_wanted:
            self._is_wanted = False
            self.unlocked(time.sleep, _LOCK_HANDOVER)

    def is_inside(self) -> bool:
        """Whether this thread is in the middle of a call. Needs no lock."""
        return get_ident() in self._callers

    def is_locked_out(self) -> bool:
        """Whether a second signal has kept this thread from returning to its call, so that it unwinds unlocked."""
        thread = get_ident()
        return thread not in self._callers and thread == signals.main_thread

    def check(self) -> None:
        """Needs no lock."""
        if self.halted is not None:
            raise self.halted()

    def halt(self, make_error: Callable[[], Exception]) -> None:
        """End every current and later call with an error."""
        self.halted, self._ledger.locked = self.halted or make_error, True
        self.changed()
        for task in list(self.on_halt):
            task()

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

    def leave_the_cores(self) -> None:
        """Do not spin in the next wait, because ZeroMQ's threads need the cores now."""
        if self._spinner is not None:
            self._spinner.skip_next()

    def changed(self, _: object = None) -> None:
        """Wake the waiting threads. It serves as an operation's callback."""
        if self._followers:
            self._wake_followers()
        if self._front.asleep:
            self._front.ring()

    def poll(self) -> None:
        """Take in what has arrived, without waiting."""
        if self._driver is None:
            self.sleep(0.0)

    def catch_up(self, deadline: float) -> None:
        """As `sleep`, but it lets no signal in and raises nothing."""
        if self._driver is None:
            self._drive(get_ident(), deadline - monotonic())
        else:
            self._follow(deadline - monotonic())

    def sleep(self, deadline: float, despite_halt: bool = False) -> None:
        """Make progress until something has happened, or the deadline has come."""
        thread = get_ident()
        if self.halted is None or (despite_halt and not self.stopped):
            if signals.pending and signals.holder is self._wake_driver and thread == signals.main_thread:
                self._let_signals_in(thread)
            elif self._driver is None:
                self._drive(thread, deadline - monotonic())
            else:
                self._follow(min(deadline - monotonic(), TICK / 2))
        if self.halted is not None and (self.stopped or not despite_halt):
            raise self.halted()

    def stop(self) -> None:
        """End the background thread, and wait until no caller is polling. `halt` comes first."""
        self.stopped = True
        self._unpark.put(None)
        self._back.ring()
        self.changed()
        while self._driver is not None:
            self._follow(0.005)
        self.unlocked(self._thread.join)
        for tasks in (self._urgent, self._posted, self._deferred, self._timers):
            tasks.clear()

    def linger_for(self, finished: threading.Event) -> None:
        """Have `close` wait a little for work on another thread, which the process should not end in."""
        self._lingering = [event for event in self._lingering if not event.is_set()] + [finished]

    def close(self) -> None:
        deadline = monotonic() + _LINGER
        for finished in self._lingering:
            finished.wait(deadline - monotonic())
        self._poller.close()
        self._janitor = None

    def close_in_child(self) -> None:
        """Needs no lock: whoever held it does not exist in the child."""
        self.forked = self._ledger.locked = True
        self._janitor = None
        self.halted = lambda: TensorlinkError(
            "this GroupClient belongs to the process that forked this one; make a new client here"
        )

    def _enter(self, thread: int) -> None:
        if thread == signals.main_thread and signals.holder is None:
            signals.hold(self._wake_driver)
        self._callers.add(thread)
        if not self._acquire(False):
            if on_service_thread():  # it may be working for the very thread that holds the lock
                raise TensorlinkError(_FROM_A_FINALIZER)
            self._wait_for_lock()
        self._ledger.locked = True

    def _take_lock(self) -> None:
        if not self._acquire(False):
            self._wait_for_lock()
        self._ledger.locked = True

    def _wait_for_lock(self) -> None:
        self._is_wanted = True
        while not self._acquire(timeout=_LOCK_RETRY):
            self._is_wanted = True

    def _leave(self, thread: int) -> None:
        """Undoes as much of `_enter` and `_drive` as has been done."""
        if self._driver == thread or (self._parked and self._driver is None and thread in self._callers):
            self._front.asleep = False
            self._stop_driving()
        if self._is_owned():
            self._ledger.locked = self.halted is not None
            self._release()
        self._callers.discard(thread)
        if thread == signals.main_thread and (signals.holder is self._wake_driver or signals.holder is None):
            signals.release()

    def _let_signals_in(self, thread: int) -> None:
        """Their handlers may raise, or use the client."""
        try:
            self._leave(thread)
        finally:
            self._leave(thread)
            self._enter(thread)

    def _wake(self) -> None:
        if self._front.asleep:
            self._front.ring()
        elif self._back.asleep:
            self._back.ring()

    def _ring_front(self) -> None:
        if self._front.asleep:
            self._front.ring()

    def _follow(self, timeout: float) -> None:
        bell = threading.Lock()
        bell.acquire()
        self._followers.append(bell)
        self.unlocked(bell.acquire, True, max(timeout, 0))

    def _wake_followers(self) -> None:
        while self._followers:
            self._followers.pop().release()

    def _drive(self, thread: int, timeout: float) -> None:
        self._driver, self._ledger.driven = thread, True
        self._drives += 1
        if self._back.asleep:
            self._back.ring()
            self._back.asleep = False
        if self._deferred:
            self._run_all(self._deferred)
        front, poll = self._front, self._poller.poll
        front.asleep = True  # before the look at the queue: `post` appends first, and looks at this second
        is_signalled = signals.pending and thread == signals.main_thread
        timeout = 0 if is_signalled else self._time_to_sleep(timeout)
        spinner = self._spinner if timeout and self.links else None
        events = self.unlocked(spinner.poll, poll, timeout) if spinner else self.unlocked(poll, timeout)
        front.asleep = False
        if spinner:
            self._ledger.patience = WIRE_SPIN if spinner.is_promising() else 0.0
        self._handle(events)
        self._stop_driving()

    def _stop_driving(self) -> None:
        self._driver, self._ledger.driven = None, False
        if self._followers:
            self._wake_followers()
        if self._parked:
            self._unpark.put(None)
            self._parked = False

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
            if self._posted:
                self.give_way()

    def _run_all(self, tasks: deque[Task]) -> None:
        """Those that they add wait for the next turn."""
        try:
            for _ in range(len(tasks)):
                if tasks:  # else a task has run the rest
                    tasks.popleft()()
        except BaseException as error:
            self.crash(error)
            raise

    def _run(self) -> None:
        self._callers.add(get_ident())
        pace = Pace(self._ledger)
        while not self.stopped and not self.has_crashed:
            seen = self._drives  # read without the lock, to stay out of the driver's way
            is_needed = pace.look(seen, is_driven=self._driver is not None)
            if is_needed and not self._background_turn(seen, 0 if pace.pause else TICK):
                self._unpark.get()
            elif pace.pause:
                time.sleep(pace.pause)
        self._callers.discard(get_ident())

    def _background_turn(self, seen: int, timeout: float) -> bool:
        """False if a driver is in one long sleep. It calls us when that ends."""
        try:
            self._take_lock()
            if self._driver is not None:
                self._parked = self._drives == seen and not self.stopped
                return not self._parked
            self._doze(timeout if self._drives == seen else 0)
            if self._driver is None and not self.stopped:
                self._handle(self._poller.poll_unattended())
        except Exception as error:
            self.crash(error)
        finally:
            self._ledger.locked = self.halted is not None
            self._release()
        return True

    def _doze(self, timeout: float) -> None:
        if not self.stopped:
            self._run_all(self._deferred)
            self._back.asleep = True
            self.unlocked(self._poller.doze, self._time_to_sleep(timeout))
            self._back.asleep = False
