"""Who reads the sockets: the thread that is waiting, else the background one.

One lock guards a client's state and sockets, and `with loop:` takes it. A caller that must wait
becomes the driver and polls the sockets itself, so no message is handed from thread to thread. Other
callers follow, asleep until something changes. The background thread steps aside while callers are active.
Unless it says otherwise, every method here and in the layers above needs the lock.
"""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic, sleep

from .._base.errors import TensorlinkError, log
from .._memory.copying import usable_cores
from .poller import Poller
from .signals import Signals
from .spinning import Spinner

Task = Callable[[], object]

TICK = 0.25  # the longest sleep, and the period of housekeeping
# How long the background thread keeps away after a wait. Each look takes the GIL, which a tight loop feels.
_STEP_ASIDE, _STEP_WELL_ASIDE = 0.002, 0.008
_TIGHT_LOOP_WAITS = 2000  # in a second
_LINGER = 2.0


class _Unlocked:
    def __init__(self, lock: "threading.Lock") -> None:
        self._lock = lock

    def __enter__(self) -> None:
        self._lock.release()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.acquire()


class Loop:
    def __init__(self, name: str) -> None:
        self.halted: Callable[[], Exception] | None = None  # makes the error that every call now raises
        self.links = 0  # to other processes, whose answers can come sooner than a sleeper would wake
        self._lock = threading.Lock()
        self._unlocked = _Unlocked(self._lock)
        self._followers = threading.Condition(self._lock)
        self._follower_count = 0
        self._interrupts = Signals(self._wake_driver)
        self._front, self._back = Poller(), Poller()
        self._handlers: dict[int, Task] = {}
        self._posted: deque[Task] = deque()
        self._deferred: dict[Task, None] = {}
        self._timers: list[tuple[float, int, Task]] = []
        self._timer_numbers = itertools.count()
        self._lingering: list[threading.Event] = []
        self._driving = False
        self._drives = 0
        self._parked = False
        self._unpark = threading.Event()
        self.stopped = False
        self.forked = False
        self.spinner = Spinner() if usable_cores() > 1 else None
        self._thread = threading.Thread(target=self._run, name=f"tensorlink-{name}", daemon=True)
        self._thread.start()

    def __enter__(self) -> None:
        if self.forked:
            self.check()
        self._interrupts.hold()
        try:
            self._lock.acquire()
        except BaseException:
            self._interrupts.release()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._lock.release()
        self._interrupts.release()

    def unlocked(self) -> _Unlocked:
        """Let other threads in during a long copy. Signals are still held back."""
        return self._unlocked

    def check(self) -> None:
        """Needs no lock."""
        if self.halted is not None:
            raise self.halted()

    def halt(self, make_error: Callable[[], Exception]) -> None:
        """End every current and later call with an error."""
        if self.halted is None:
            self.halted = make_error
            self.changed()

    def watch(self, fd: int, on_ready: Task, writable: bool = False) -> None:
        for poller in (self._front, self._back):
            poller.watch(fd, writable)
        self._handlers[fd] = on_ready
        self._wake()

    def unwatch(self, fd: int) -> None:
        if self._handlers.pop(fd, None) is not None:
            for poller in (self._front, self._back):
                poller.unwatch(fd)
                if poller.asleep:
                    poller.ring()  # a poll in progress keeps the socket open, which hides our leaving

    def post(self, task: Task) -> None:
        """Run `task` under the lock, soon. Needs no lock, so any thread or finalizer may call it."""
        if not self.forked and not self.stopped:
            self._posted.append(task)
            self._wake()

    def defer(self, task: Task) -> None:
        """Run `task` within milliseconds, but not before the caller's next send has had its chance."""
        if self._front.asleep or self._back.asleep:
            task()
        else:
            self._deferred[task] = None

    def call_later(self, delay: float, task: Task) -> None:
        heapq.heappush(self._timers, (monotonic() + delay, next(self._timer_numbers), task))
        if delay < TICK:
            self._wake()

    def changed(self) -> None:
        """Have the waiting threads look at their conditions again."""
        if self._follower_count:
            self._followers.notify_all()
        self._wake_driver()

    def poll(self) -> None:
        """Take in what has arrived, without waiting."""
        if not self._driving:
            self.wait(lambda: False, 0.0)

    def wait(self, ready: Callable[[], object], deadline: float, despite_halt: bool = False) -> bool:
        """Make progress until `ready()`. False if the deadline came first."""
        expired = False
        while True:
            if self.halted is not None and (self.stopped or not despite_halt):
                raise self.halted()
            if self._interrupts.pending and self._interrupts.due():
                self._deliver_interrupt()
                continue
            if ready():
                return True
            if expired:
                return False
            remaining = deadline - monotonic()
            expired = remaining <= 0
            if self._driving:
                self._follow(min(remaining, TICK / 2))
            else:
                self._drive(remaining)

    def stop(self) -> None:
        """End the background thread, and wait until no caller is inside. `halt` comes first."""
        self.stopped = True
        self._unpark.set()
        self._back.ring()
        self.changed()
        while self._driving or self._follower_count:
            self._followers.wait(0.005)
        with self.unlocked():
            self._thread.join()
        self._posted.clear()
        self._timers.clear()
        self._deferred.clear()

    def linger_for(self, finished: threading.Event) -> None:
        """Have `close` wait a little for work on another thread, which the process should not end in."""
        self._lingering = [event for event in self._lingering if not event.is_set()] + [finished]

    def close(self) -> None:
        deadline = monotonic() + _LINGER
        for finished in self._lingering:
            finished.wait(deadline - monotonic())
        self._front.close()
        self._back.close()

    def close_in_child(self) -> None:
        """Needs no lock: whoever held it does not exist in the child."""
        self.forked = True
        self.halted = lambda: TensorlinkError(
            "this GroupClient belongs to the process that forked this one; make a new client here"
        )

    def _deliver_interrupt(self) -> None:
        with self.unlocked():
            try:
                self._interrupts.release()
            finally:
                self._interrupts.hold()

    def _wake(self) -> None:
        if self._front.asleep:
            self._front.ring()
        elif self._back.asleep:
            self._back.ring()

    def _wake_driver(self) -> None:
        if self._front.asleep:
            self._front.ring()

    def _follow(self, timeout: float) -> None:
        self._follower_count += 1
        try:
            self._followers.wait(max(timeout, 0))
        finally:
            self._follower_count -= 1

    def _drive(self, timeout: float) -> None:
        self._driving = True
        self._drives += 1
        if self._back.asleep:
            self._back.asleep = False
            self._back.ring()
        try:
            self._turn(self._front, timeout)
        finally:
            self._driving = False
            if self._follower_count:
                self._followers.notify_all()
            if self._parked:
                self._parked = False
                self._unpark.set()

    def _turn(self, poller: Poller, timeout: float) -> None:
        """Sleep until something happens, for at most `timeout`, and deal with it."""
        while self._deferred:
            self._deferred.popitem()[0]()
        poller.asleep = True  # before the look at the queue: `post` appends first, and looks at this second
        if self._posted or (self._interrupts.pending and poller is self._front and self._interrupts.due()):
            timeout = 0
        elif self._timers:
            timeout = min(timeout, self._timers[0][0] - monotonic())
        self._lock.release()
        try:
            if timeout <= 0:
                events = poller.poll(0)
            elif self.links and self.spinner and poller is self._front:
                events = self.spinner.poll(poller.poll, min(timeout, TICK))
            else:
                events = poller.poll(min(timeout, TICK))
        finally:
            self._lock.acquire()
            poller.asleep = False
        if poller is self._back and (self._driving or self.stopped):
            poller.silence()
            return
        for fd, _ in events:
            if (handler := self._handlers.get(fd)) is not None:
                handler()
            elif fd == poller.bell_fd:
                poller.silence()
        if self._posted:
            for _ in range(len(self._posted)):
                self._posted.popleft()()
        while self._timers and self._timers[0][0] <= monotonic():
            heapq.heappop(self._timers)[2]()

    def _run(self) -> None:
        seen, pause = self._drives, _STEP_ASIDE
        while not self.stopped:
            waits, seen = self._drives - seen, self._drives  # read without the lock, to stay out of the driver's way
            is_tight = waits >= pause * _TIGHT_LOOP_WAITS
            pause = min(2 * pause, _STEP_WELL_ASIDE) if is_tight else _STEP_ASIDE
            if not (is_tight or (waits and self._driving)):
                self._background_turn(seen, 0 if waits else TICK)
            if self._parked:
                self._unpark.wait()
                self._unpark.clear()
            elif waits:
                sleep(pause)

    def _background_turn(self, seen: int, timeout: float) -> None:
        with self._lock:
            if self.stopped:
                return
            if self._driving:
                self._parked = self._drives == seen  # one long sleep: the driver calls us when it ends
                return
            try:
                self._turn(self._back, timeout if self._drives == seen else 0)
            except Exception as error:
                log.exception("the background thread failed")
                text = f"tensorlink's background thread failed: {error!r}"
                self.halt(lambda: TensorlinkError(text))
