"""One link's work on the GPU. It may end on any thread, and its result is handled under the client's lock.

A thread that is waiting in a call looks at an event itself, between its polls of the sockets, so that a small message
passes through no other thread. Otherwise a worker sleeps until the event has happened.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from tensorlink_server.wire.threads import on_service_thread

from .._links.reactor import Reactor
from .communicator import Kernel
from .cuda import Cuda, Event
from .launcher import Launch, Steps
from .worker import Worker

Then = Callable[[], None]

_WATCH = 1e-3  # how long a waiting thread looks at an event


class GpuWork:
    def __init__(self, cuda: Cuda, loop: Reactor, on_error: Callable[[BaseException], None]) -> None:
        self.linger_for = loop.linger_for
        self._cuda = cuda
        self._loop = loop
        self.on_error = on_error
        # Three, because a snapshot may be behind any of the program's kernels, and a transfer waits for its peer.
        self._copies = Worker("tensorlink-gpu-copies")
        self._posts = Worker("tensorlink-gpu-posts")
        self._kernels = Worker("tensorlink-gpu-kernels")
        self._closed = False

    def prepare_for_nccl(self) -> None:
        if not (self._posts.start() and self._kernels.start()):
            raise RuntimeError("no thread can be started")

    def connection(self, steps: Steps, then: Callable[[BaseException | None], None]) -> Launch:
        return Launch(steps, self._cuda.selected, lambda error: self.report(partial(then, error)), self._posts, False)

    def transfer(self, kernel: Kernel, steps: Steps, then: Then) -> Launch:
        """`steps` post the kernel, and `then` follows its end."""

        def on_posted(error: BaseException | None) -> None:
            if error is not None:
                self.report(partial(self.on_error, error))
            elif kernel.unfinished is None:
                self.report(then)
            else:
                self._watch(kernel, self._kernels, then)

        return Launch(steps, self._cuda.selected, on_posted, self._posts, True)

    def has_happened(self, event: Event) -> bool:
        """False also if this thread may not ask."""
        if not self._cuda.launcher.is_safe_here():
            return False
        with self._cuda.selected():
            return event.query()

    def after(self, event: Event, then: Then) -> None:
        """For an event of the program's streams."""
        self._watch(event, self._copies, then)

    def run(self, work: Callable[[], None], then: Then) -> None:
        """For work that needs no place in the order."""
        self._copies.run(partial(self._attempt, work, then))

    def report(self, then: Then) -> None:
        """Run it once under the lock, unless the link has closed by then. Needs no lock."""
        is_reported = False

        def task() -> None:
            nonlocal is_reported
            if self._closed or is_reported:
                return
            try:
                then()
                is_reported = True
            except BaseException as interruption:  # half of it may have been done, so it cannot be done again
                self.on_error(interruption)
                raise

        self._loop.post(task)

    def close(self) -> None:
        self._closed = True
        for worker in self._copies, self._posts, self._kernels:
            self.linger_for(worker.close())

    def _watch(self, event: Event, worker: Worker, then: Then) -> None:
        if on_service_thread():
            self._hand_over(event, worker, then)
        else:
            self.report(partial(self._look, event, worker, then, monotonic() + _WATCH))

    def _look(self, event: Event, worker: Worker, then: Then, until: float) -> None:
        try:
            has_happened = self.has_happened(event)
        except RuntimeError as error:
            self.on_error(error)
            return
        if has_happened:
            then()
        elif on_service_thread() or monotonic() > until:
            self._hand_over(event, worker, then)
        else:
            self._cuda.launcher.give_way()
            self.report(partial(self._look, event, worker, then, until))

    def _hand_over(self, event: Event, worker: Worker, then: Then) -> None:
        worker.run(partial(self._attempt, event.synchronize, then))

    def _attempt(self, work: Callable[[], None], then: Then) -> None:
        if self._closed:
            return
        try:
            with self._cuda.selected():
                work()
        except Exception as error:
            then = partial(self.on_error, error)
        self.report(then)
