"""A two-rank communicator, as steps for the launcher."""

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

import torch

from .._base.errors import log
from .._memory.payload import DevicePart
from .cuda import Cuda, Event
from .launcher import Steps
from .nccl import Nccl, NcclError

CONNECT_SECONDS = 60.0


class Kernel:
    """The transfers that are posted together. Once they are, it serves as the event of their end.

    It raises if the communicator has failed or been given up, which ends a kernel too soon.
    """

    def __init__(self, communicator: "Communicator") -> None:
        self.unfinished: Event | None = None  # stays None if it had ended by the time it was seen to be posted
        self._communicator = communicator

    def query(self) -> bool:
        has_ended = self.unfinished is None or self.unfinished.query()
        if has_ended:
            self._communicator.release(self)
        return has_ended

    def synchronize(self) -> None:
        if self.unfinished is not None:
            self.unfinished.synchronize()
        self._communicator.release(self)


class Communicator:
    """`check` and `abort` run under the client's lock, and the steps on whichever thread has the launcher's turn.

    No two calls on a communicator may overlap. That includes asking for errors, which frees the last call's job.
    """

    def __init__(self, cuda: Cuda, nccl: Nccl, rank: int) -> None:
        self.peer_has_begun = False  # to connect
        self._cuda = cuda
        self._nccl = nccl
        self._rank = rank
        self._stream = cuda.new_stream()  # its own, so that a dead peer's kernel holds up no other peer's
        self._comm: Any = None
        self._dead = False
        self._in_call = threading.Lock()
        self._in_use: dict[Kernel, Sequence[torch.Tensor]] = {}  # it may touch them until it ends or is aborted

    def connect(self, unique_id: bytes) -> Steps:
        while not self.peer_has_begun:  # a hub makes its connections one by one, and that time does not count
            self._require_alive()
            yield
        deadline = monotonic() + CONNECT_SECONDS
        for _ in self._connect(unique_id):
            if monotonic() > deadline:
                raise NcclError(f"no connection after {CONNECT_SECONDS:g} s")
            yield

    def send(self, kernel: Kernel, parts: list[DevicePart]) -> Steps:
        yield from self._post(kernel, True, [part.buffer for part in parts])

    def receive(self, kernel: Kernel, parts: list[DevicePart]) -> Steps:
        # Allocated only now. It may wait for the GPU, and by now that holds only transfers that come earlier.
        for part in parts:
            try:
                part.buffer = self._cuda.empty(part.size, self._stream)
            except torch.OutOfMemoryError:
                raise MemoryError(f"no room on the GPU for a message of {part.size:,} bytes") from None
        yield from self._post(kernel, False, [part.buffer for part in parts])

    def release(self, kernel: Kernel) -> None:
        """After its end. If this raises, NCCL's own threads may be at its buffers until the abort."""
        self._is_busy()
        self._in_use.pop(kernel, None)
        self._cuda.launcher.kernels.discard(kernel)

    def check(self) -> None:
        """Raises if the communicator has failed, in which case a kernel may never end."""
        self._require_alive()
        if self._in_call.acquire(blocking=False):  # else a call is under way, which may be waiting for the GPU
            try:
                self._nccl.is_busy(self._comm)
            finally:
                self._in_call.release()

    def abort(self) -> threading.Event:
        """Mark the communicator dead, then abort it, then free its buffers. Returns the event of that end.

        On a thread of its own, because the workers may be waiting for the very kernel that this ends.
        """
        self._dead = True
        finished = threading.Event()
        aborting = threading.Thread(target=self._abort, args=(finished,), name="tensorlink-abort", daemon=True)
        try:
            aborting.start()
        except RuntimeError:  # the interpreter is ending
            aborting.run()
        return finished

    def _connect(self, unique_id: bytes) -> Steps:
        with self._in_call:
            self._require_alive()
            self._comm = self._nccl.connect(unique_id, self._rank)
        while self._is_busy():
            yield
        # NCCL connects each direction at its first use. Doing that now makes a failure a fallback, not a loss.
        for sender in (0, 1):
            kernel = Kernel(self)
            yield from self._post(kernel, self._rank == sender, [self._cuda.empty(1, self._stream)])
            while not kernel.query():
                self._is_busy()
                yield

    def _post(self, kernel: Kernel, sending: bool, buffers: list[torch.Tensor]) -> Steps:
        spans = [(buffer.data_ptr(), buffer.nbytes) for buffer in buffers]
        with self._in_call:
            self._require_alive()
            self._in_use[kernel] = buffers
            self._cuda.launcher.kernels.add(kernel)
            self._nccl.post(self._comm, sending, spans, 1 - self._rank, self._stream.cuda_stream)
        while self._is_busy():  # only after that is the kernel on the stream, ahead of the event
            yield
        if self._stream.query():
            self.release(kernel)
        else:
            kernel.unfinished = self._cuda.mark(buffers[0], self._stream)

    def _is_busy(self) -> bool:
        with self._in_call:
            self._require_alive()
            return self._nccl.is_busy(self._comm)

    def _require_alive(self) -> None:
        if self._dead:
            raise NcclError("the communicator was given up")

    def _abort(self, finished: threading.Event) -> None:
        with self._in_call:
            comm = self._comm  # no call is under way, and none can follow
        try:
            if comm is not None:
                with self._cuda.selected():
                    self._nccl.abort(comm)
                    self._stream.synchronize()
            self._cuda.launcher.kernels.difference_update(list(self._in_use))
            self._in_use.clear()
        except RuntimeError as error:
            log.warning("could not abort an NCCL communicator: %s", error)
        finally:
            finished.set()
