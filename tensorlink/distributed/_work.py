"""The handle of a call, and the order in which a group's collectives run."""

import math
import queue
import threading
from collections import deque
from datetime import timedelta
from typing import Any

import torch
from torch.futures import Future

from .._base.errors import TensorlinkError
from .._torch.process_groups import PythonWork
from ._arguments import seconds
from ._errors import RankTimeout
from ._exchange import Collective, Exchange

# Up to here, overlapping a collective with other work gains less than waking a worker costs.
_BRIEF_BYTES, _BRIEF_BYTES_ON_ONE_HOST = 64 << 10, 2 << 20

_settling = threading.RLock()


class Work(PythonWork):
    """A call that is over, unless a subclass says otherwise."""

    is_done = True
    _promise: "Future[Any] | None" = None
    _future: "Future[Any] | None" = None

    def __init__(self, outputs: list[torch.Tensor], error: BaseException | None = None) -> None:
        super().__init__()
        self._outputs, self.error = outputs, error

    @property
    def has_future(self) -> bool:
        return self._future is not None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_done:
            self._await(timeout)
        if self.error is not None:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self.is_done

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Any:
        return self.error

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> "Future[Any]":
        with _settling:
            if self._future is None:
                future: Future[Any] = Future()
                self._future = future
                if self.is_done and self.error is None:
                    future.set_result(self._outputs)
                else:
                    # C++ takes an exception that Python has set for a value, and crashes. One that is raised is safe.
                    self._future, self._promise = future.then(Future.wait), future
        if self.is_done:
            self.notify()
        return self._future

    def settle(self, error: BaseException | None) -> bool:
        """End the waits. True if there is a future, which `notify` must then complete."""
        with _settling:
            self.error, self.is_done = error, True
            return self._promise is not None

    def notify(self) -> None:
        """Runs the future's callbacks, so it must be called without any lock."""
        with _settling:
            promise, self._promise = self._promise, None
        if promise is not None and self.error is None:
            promise.set_result(self._outputs)
        elif promise is not None:
            promise.set_exception(self.error if isinstance(self.error, Exception) else RuntimeError(repr(self.error)))

    def _await(self, timeout: timedelta | None) -> None:
        raise NotImplementedError


class Queued(Work):
    """A collective that is waiting for its turn, or is running."""

    is_done = False

    def __init__(self, collectives: "CollectiveQueue", collective: Collective, timeout: float) -> None:
        super().__init__(collective.outputs)
        self._collectives, self._collective, self._timeout = collectives, collective, timeout
        self._signature = collective.signature
        self._running = threading.Lock()
        self._running.acquire()
        collectives.unfinished.add(self)

    def run(self, exchange: Exchange) -> bool:
        """True if `notify` is due."""
        failure = None
        try:
            exchange.run(self._collective, self._timeout)
        except BaseException as error:
            failure = error.with_traceback(None)
        del self._collective
        self._collectives.unfinished.remove(self)
        has_future = self.settle(failure)
        self._running.release()
        return has_future

    def _await(self, timeout: timedelta | None) -> None:
        limit = seconds(timeout, math.inf)  # the collective has the group's own
        if limit == math.inf:
            self._collectives.lend_a_hand(self)
        if not self._running.acquire(timeout=min(limit, threading.TIMEOUT_MAX)):
            raise RankTimeout(f"{self._signature} has not finished after {limit:g} s, and goes on")
        self._running.release()


class CollectiveQueue:
    """Runs collectives one at a time, in the order of their calls.

    A blocking call runs on its own thread. So does a brief asynchronous one unless another rank is late, and any that
    is waited for before a worker has begun it. A future's callbacks may wait for later collectives, so a worker hands
    the queue to another before it runs them.
    """

    def __init__(self, exchange: Exchange, is_on_one_host: bool) -> None:
        self.unfinished: set[Queued] = set()
        self._exchange = exchange
        self._brief_bytes = _BRIEF_BYTES_ON_ONE_HOST if is_on_one_host else _BRIEF_BYTES
        self._lock = threading.RLock()  # a signal's handler may call in
        self._queue: deque[Queued] = deque()
        self._busy: int | None = None  # the thread on which a collective is running
        self._is_called = False  # a worker is on its way to the queue
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_stopping = False
        self._workers: list[threading.Thread] = []
        self._idle = 0

    def start(self, collective: Collective, timeout: float, is_async: bool) -> Work:
        thread = threading.get_ident()
        is_for_a_worker = is_async and not self._is_brief(collective)
        with self._lock:
            if self._busy == thread and not is_async:
                raise RuntimeError(f"a signal's handler called {collective.signature} in the middle of a collective")
            is_queued = is_for_a_worker or self._busy or self._queue
            if is_queued:
                self._queue.append(work := Queued(self, collective, timeout))
                self._call_worker()
            else:
                self._busy = thread
        if is_queued:
            if not is_async:
                work.wait()
            return work
        try:
            if not self._exchange.run(collective, timeout, is_hasty=is_async):
                self._queue.appendleft(work := Queued(self, collective, timeout))
                return work
        except TensorlinkError as error:
            if not is_async:
                raise
            return Work(collective.outputs, error)
        finally:
            self._make_way()
        return Work(collective.outputs)

    def lend_a_hand(self, work: Queued) -> None:
        with self._lock:
            if self._busy or not self._queue or self._queue[0] is not work:
                return
            self._busy = threading.get_ident()
            self._queue.popleft()
        try:
            work.run(self._exchange)
        finally:
            self._make_way()
        work.notify()

    def stop(self) -> None:
        """Return when the workers have emptied the queue and ended. Python aborts if it ends one inside torch."""
        with self._lock:
            self._is_stopping, idle, self._idle = True, self._idle, 0
        for _ in range(idle):
            self._bell.put(None)
        for worker in self._workers:  # which may still grow
            if worker is not threading.current_thread():
                worker.join()

    def _is_brief(self, collective: Collective) -> bool:
        if self._exchange.size == 1:
            return True
        return sum(math.inf if each.is_sparse else each.nbytes for each in collective.outputs) <= self._brief_bytes

    def _make_way(self) -> None:
        with self._lock:
            self._busy = None
            if self._queue:
                self._call_worker()

    def _call_worker(self) -> None:
        if self._busy or self._is_called:
            return
        self._is_called = True
        if self._idle:
            self._idle -= 1
            self._bell.put(None)
        else:
            self._workers.append(threading.Thread(target=self._serve, name="tensorlink-collectives", daemon=True))
            self._workers[-1].start()

    def _serve(self) -> None:
        while (work := self._next()) is not None:
            if work.run(self._exchange):
                self._make_way()
                work.notify()
            else:
                self._busy = None
            del work  # and its tensors

    def _next(self) -> Queued | None:
        while True:
            with self._lock:
                self._is_called = False
                if self._queue and not self._busy:
                    self._busy = threading.get_ident()
                    return self._queue.popleft()
                if self._is_stopping:
                    return None
                self._idle += 1
            self._bell.get()
