"""Who reads the sockets: the thread that is waiting, else the background one.

One lock guards a client's state and sockets, and `Loop.call` takes it. A caller that must wait becomes the driver and
polls the sockets itself, so no message is handed from thread to thread. Other callers follow, asleep until something
changes. The background thread steps aside while callers are active. Unless it says otherwise, every method here and
in the layers above needs the lock.

Signals are held back during a call, so no task is cut short by one.
"""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TypeVar, TypeVarTuple

from tensorlink_server.wire.threads import ServiceThread, on_service_thread

from .._base.errors import TensorlinkError
from .._base.finalizers import Task, janitor
from .._channel import Ledger
from .._memory.copying import usable_cores
from .agenda import TICK, Agenda
from .pace import Pace
from .signals import signals
from .spinning import WIRE_SPIN, Spinner

A = TypeVarTuple("A")
R = TypeVar("R")

_LINGER = 2.0
_LOCK_HANDOVER = 100e-6  # for a thread that is blocked on the lock to wake up
_FROM_A_FINALIZER = (
    "a finalizer called a client in the middle of that client's own work. "
    "Only close() may be called there; for anything else, set a flag or start a thread"
)


class Loop(Agenda):
    def __init__(self, name: str, ledger: Ledger, on_crash: Callable[[BaseException], None]) -> None:
        """The ledger is told when the lock is held, since its channels may be used without it at other times."""
        super().__init__(ledger.urgent, on_crash)
        self.halted: Callable[[], Exception] | None = None  # makes the error that every call now raises
        self.on_halt: dict[Task, None] = {}
        self.links: set[object] = set()  # to other processes, whose frames can come sooner than a sleeper would wake
        self._spinner = Spinner() if usable_cores() > 1 else None
        self._ledger = ledger
        self._lock = threading.RLock()  # never taken twice, but it knows its owner
        self._acquire, self._release = self._lock.acquire, self._lock.release
        self.gate = ledger, self._acquire, self._release
        self._is_owned: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]
        self._janitor: object = (one := janitor())
        self.nudge = partial(one.put, self.run_urgent_soon)  # as a built-in, for finalizers
        self._callers: set[int] = set()  # the threads that are inside `call`, with or without the lock
        self._blocked: set[int] = set()  # those that are waiting for the lock
        self._driver: int | None = None
        self._drives = 0
        self._followers: list[threading.Lock] = []
        self._wake_driver = self._ring_front  # bound once, since `signals.holder` is compared with it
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
        if self._blocked:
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
        """Asleep all the while. Many threads that woke to try again would take a busy machine from the holder."""
        thread = get_ident()
        try:
            self._blocked.add(thread)
            self._acquire()
        finally:
            self._blocked.discard(thread)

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
        if self._posted:
            self.give_way()
        self._stop_driving()

    def _stop_driving(self) -> None:
        self._driver, self._ledger.driven = None, False
        if self._followers:
            self._wake_followers()
        if self._parked:
            self._unpark.put(None)
            self._parked = False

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
                if self._posted:
                    self.give_way()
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
