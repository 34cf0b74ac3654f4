"""The one thread of a process that posts to NCCL and watches CUDA events.

Its jobs are generators that never block, so a transfer that is stuck cannot keep it from aborting that
transfer. A job yields `POSTING` while no other ordered job may begin, and `WATCHING` after that.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import monotonic

from tensorlink_server.wire.threads import ServiceThread

from .ordering import Sequencer

POSTING, WATCHING = True, False
Steps = Iterator[bool]

_SHORTEST_PAUSE, _LONGEST_PAUSE = 20e-6, 1e-3


@dataclass(eq=False)
class Job:
    steps: Steps
    on_end: Callable[[Exception | None], None]  # called on the launcher's thread


class Launcher:
    """Thread-safe. The thread runs while anybody has retained it, or a job is unfinished."""

    def __init__(self) -> None:
        self.name = os.urandom(16)
        self._sequencer: Sequencer[Job] = Sequencer(self.name)
        self._changed = threading.Condition()
        self._submitted: list[Job] = []
        self._users = 0
        self._running = False

    def retain(self) -> None:
        with self._changed:
            self._users += 1
            if not self._running:
                ServiceThread(target=self._run, name="tensorlink-gpu", daemon=True).start()
                self._running = True

    def release(self) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify()

    def submit(self, job: Job) -> None:
        """Start a job that needs no place in the order."""
        with self._changed:
            self._submitted.append(job)
            self._changed.notify()

    @contextlib.contextmanager
    def order(self) -> Iterator[Sequencer[Job]]:
        with self._changed:
            yield self._sequencer
            self._changed.notify()

    def _run(self) -> None:
        jobs: list[Job] = []
        poster: Job | None = None
        last_news = 0.0
        while True:
            with self._changed:
                if poster is None and (poster := self._sequencer.pop()):
                    self._submitted.append(poster)
                if self._submitted:
                    jobs, self._submitted, last_news = jobs + self._submitted, [], monotonic()
                elif jobs:
                    # Ever more rarely, because polling through a long kernel takes the GIL from the program.
                    self._changed.wait(min(max((monotonic() - last_news) / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE))
                elif self._users:
                    self._changed.wait()
                else:
                    self._running = False
                    return
            states = {job: _step(job) for job in jobs}
            jobs = [job for job in jobs if states[job] is not None]
            if poster is not None and states[poster] is not POSTING:
                poster = None
            del states  # a finished job holds device memory


def _step(job: Job) -> bool | None:
    """None once the job has ended."""
    try:
        return next(job.steps)
    except StopIteration:
        job.on_end(None)
    except Exception as error:
        job.on_end(error)
    return None
