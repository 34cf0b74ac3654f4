"""A two-rank communicator, as jobs for the launcher."""

import threading
from time import monotonic
from typing import Any

import torch

from .cuda import Cuda
from .launcher import POSTING, WATCHING, Steps
from .nccl import Nccl, NcclError

CONNECT_SECONDS = 60.0


class Channel:
    """Any thread may set `dead`. All else runs on the launcher's thread."""

    def __init__(self, cuda: Cuda, nccl: Nccl, rank: int) -> None:
        self.dead = False
        self.rank = rank
        self.stream = cuda.new_stream()  # its own, so that a dead peer's kernel holds up no other peer's
        self._cuda = cuda
        self._nccl = nccl
        self._comm: Any = None
        self._in_use: dict[int, torch.Tensor] = {}  # a kernel may touch these until it ends or is aborted

    def connect(self, unique_id: bytes) -> Steps:
        deadline = monotonic() + CONNECT_SECONDS
        for _ in self._connect(unique_id):
            if monotonic() > deadline:
                raise NcclError(f"no connection after {CONNECT_SECONDS:g} s")
            yield POSTING

    def transfer(self, buffer: torch.Tensor, sending: bool) -> Steps:
        self._check_alive()
        self._in_use[id(buffer)] = buffer
        post = self._nccl.send if sending else self._nccl.recv
        with self._cuda.selected():
            post(self._comm, buffer.data_ptr(), buffer.numel(), 1 - self.rank, self.stream.cuda_stream)
        yield from self._until_idle()  # only then is the kernel on the stream, ahead of the event
        finished = self._cuda.mark(buffer, self.stream)
        while True:
            # An aborted kernel also "finishes". But `dead` is set before any abort, and is read after this.
            is_finished = finished.query()
            self._check_alive()
            if is_finished:
                break
            self._nccl.is_busy(self._comm)  # for its errors
            yield WATCHING
        del self._in_use[id(buffer)]

    def abort(self) -> Steps:
        """Free the communicator, and only then the memory that its kernels use. `dead` comes first."""
        if self._comm is not None:
            # On a thread of its own, because it waits for kernels that may be queued behind another dead peer's.
            aborting = threading.Thread(target=self._abort, name="tensorlink-abort", daemon=True)
            try:
                aborting.start()
            except RuntimeError:  # the interpreter is ending
                aborting.run()
            while aborting.is_alive():
                yield WATCHING
        self._in_use.clear()

    def _connect(self, unique_id: bytes) -> Steps:
        self._check_alive()
        with self._cuda.selected():
            self._comm = self._nccl.connect(unique_id, self.rank)
        yield from self._until_idle()
        # NCCL connects each direction at its first use. Doing that now makes a failure a fallback, not a loss.
        for sender in (0, 1):
            yield from self.transfer(self._cuda.empty(1, self.stream), sending=self.rank == sender)

    def _until_idle(self) -> Steps:
        while self._nccl.is_busy(self._comm):
            yield POSTING
            self._check_alive()

    def _check_alive(self) -> None:
        if self.dead:
            raise NcclError("the communicator was given up")

    def _abort(self) -> None:
        with self._cuda.selected():
            self._nccl.abort(self._comm)
            self.stream.synchronize()
