"""A two-rank communicator, as jobs for the launcher."""

import contextlib
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

import torch

from .._base.errors import log
from .._memory.payload import DevicePart
from .cuda import Cuda
from .launcher import POSTING, WATCHING, Steps
from .nccl import Nccl, NcclError

CONNECT_SECONDS = 60.0


class Channel:
    """Any thread may call `abort`. The steps run on the launcher's."""

    def __init__(self, cuda: Cuda, nccl: Nccl, rank: int) -> None:
        self._cuda = cuda
        self._nccl = nccl
        self._rank = rank
        self._stream = cuda.new_stream()  # its own, so that a dead peer's kernel holds up no other peer's
        self._comm: Any = None
        self._dead = False
        self._in_call = threading.Lock()
        self._in_use: dict[int, torch.Tensor] = {}  # a kernel may touch these until it ends or is aborted

    def connect(self, unique_id: bytes) -> Steps:
        deadline = monotonic() + CONNECT_SECONDS
        for _ in self._connect(unique_id):
            if monotonic() > deadline:
                raise NcclError(f"no connection after {CONNECT_SECONDS:g} s")
            yield POSTING

    def send(self, buffer: torch.Tensor) -> Steps:
        return self._transfer(buffer, sending=True)

    def receive(self, part: DevicePart) -> Steps:
        # Allocated only now. It may wait for the GPU, and by now that holds only transfers that come earlier.
        try:
            part.buffer = self._cuda.empty(part.size, self._stream)
        except torch.OutOfMemoryError:
            raise MemoryError(f"no room on the GPU for a message of {part.size:,} bytes") from None
        yield from self._transfer(part.buffer, sending=False)

    def abort(self) -> threading.Event:
        """Mark the channel dead, then abort it, then free its buffers. Returns the event of that end.

        On a thread of its own, because the launcher may be waiting for the very kernel that this ends.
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
        with self._calling():
            self._comm = self._nccl.connect(unique_id, self._rank)
        while self._is_busy():
            yield POSTING
        # NCCL connects each direction at its first use. Doing that now makes a failure a fallback, not a loss.
        for sender in (0, 1):
            yield from self._transfer(self._cuda.empty(1, self._stream), sending=self._rank == sender)

    def _transfer(self, buffer: torch.Tensor, sending: bool) -> Steps:
        post = self._nccl.send if sending else self._nccl.recv
        with self._calling():
            self._in_use[id(buffer)] = buffer
            post(self._comm, buffer.data_ptr(), buffer.numel(), 1 - self._rank, self._stream.cuda_stream)
        while self._is_busy():  # only after that is the kernel on the stream, ahead of the event
            yield POSTING
        finished = self._cuda.mark(buffer, self._stream)
        while True:
            is_finished = finished.query()
            self._is_busy()  # raises for a dead channel, whose aborted kernel would also have "finished"
            if is_finished:
                break
            yield WATCHING
        self._in_use.pop(id(buffer), None)

    def _is_busy(self) -> bool:
        with self._calling():
            return self._nccl.is_busy(self._comm)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        with self._in_call, self._cuda.selected():
            if self._dead:
                raise NcclError("the communicator was given up")
            yield

    def _abort(self, finished: threading.Event) -> None:
        with self._in_call:
            comm = self._comm  # no call is under way, and none can follow
        try:
            if comm is not None:
                with self._cuda.selected():
                    self._nccl.abort(comm)
                    self._stream.synchronize()
            self._in_use.clear()
        except RuntimeError as error:
            log.warning("could not abort an NCCL communicator: %s", error)
        finally:
            finished.set()
