"""Posts a process's transfers to NCCL, one at a time and in the order that all processes share.

The thread that learns of a launch's turn posts it, unless that might wait for the GPU. Then a worker does, since a
thread that is stuck behind a dead peer's kernel could not read the news that leads to its abort.
"""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import monotonic

from tensorlink_server.wire.threads import on_service_thread

from .ordering import Sequencer
from .worker import Worker

Steps = Iterator[None]  # yields whenever NCCL is still busy, which it offers no way to wait for

_CALLERS_PATIENCE = 2e-3
_SPIN = 2e-3  # what takes longer is a connection, or the loading of a kernel
_LONGEST_PAUSE = 1e-3
_LOST_SLICE = 700e-6  # a yield that lasts this long went to another program
_CROWDED_SECONDS = 0.25


@dataclass(eq=False)
class Launch:
    steps: Steps
    selected: Callable[[], contextlib.AbstractContextManager[None]]  # encloses the steps
    on_end: Callable[[BaseException | None], None]  # called on any thread
    worker: Worker  # once that has closed, the launch is dropped
    is_brief: bool


class Launcher:
    """Thread-safe."""

    def __init__(self) -> None:
        self.name = os.urandom(16)
        self.kernels: set[object] = set()  # those that may still be on a GPU
        self.sequencer: Sequencer[Launch] = Sequencer(self.name)
        self.lock = threading.Lock()  # guards the sequencer
        self._posting: Launch | None = None
        self._crowded_until = 0.0

    def is_safe_here(self) -> bool:
        """Whether this thread may call CUDA under a client's lock.

        Freeing memory waits for every kernel, and holds up other threads' calls meanwhile. With one of our kernels
        on the GPU, that leaves only a thread of the program's, while no worker is allocating.
        """
        return not self.kernels or (self._posting is None and not on_service_thread())

    def give_way(self) -> None:
        """Let NCCL's threads run. On a crowded machine each yield loses a time slice, and the shortest sleep less."""
        began = monotonic()
        if began < self._crowded_until:
            time.sleep(1e-6)
            return
        os.sched_yield()
        if monotonic() > began + _LOST_SLICE:
            self._crowded_until = began + _CROWDED_SECONDS

    def proceed(self) -> None:
        """Post whatever is next. Call it after each change to the order."""
        while launch := self._take_turn():
            has_ended = False
            try:
                has_ended = launch.is_brief and not self.kernels and self._post(launch, _CALLERS_PATIENCE)
            finally:
                if not has_ended:
                    launch.worker.run(partial(self._finish, launch))

    def _take_turn(self) -> Launch | None:
        with self.lock:
            while self._posting is None and (launch := self.sequencer.pop()):
                if not launch.worker.is_closed:
                    self._posting = launch
                    return launch
        return None

    def _finish(self, launch: Launch) -> None:
        if self._posting is launch:  # else an interrupt came as it ended
            self._post(launch, math.inf)
        self.proceed()

    def _post(self, launch: Launch, patience: float) -> bool:
        """False if the launch has not ended in that time."""
        began = monotonic()
        try:
            with launch.selected():
                for _ in launch.steps:
                    waited = monotonic() - began
                    if waited > patience:
                        return False
                    if waited < _SPIN:
                        self.give_way()
                    else:
                        time.sleep(min(waited / 8, _LONGEST_PAUSE))
        except BaseException as error:
            self._posting = None
            launch.on_end(error)
            if not isinstance(error, Exception):
                raise
        else:
            self._posting = None
            launch.on_end(None)
        return True
