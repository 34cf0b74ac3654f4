"""A strict stand-in for NCCL and CUDA, on which the real transport runs without a GPU.

Each client gets a GPU and a process of its own. Float and uint8 tensors count as CUDA tensors, so that other
dtypes make a value mixed. Nothing is buffered and there are no tags: a GPU runs its kernels in one order,
and a send completes only while the matching receive is first in line on the other GPU.
"""

import contextlib
import ctypes
import itertools
import os
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from tensorlink._gpu.cuda import Cuda
from tensorlink._gpu.launcher import Launcher
from tensorlink._gpu.nccl import UNIQUE_ID_BYTES, NcclError
from tensorlink._torch import plainly

GARBAGE = 0xA5
SCRIBBLED_BYTES = 1 << 16


@dataclass(eq=False)
class Comm:
    gpu: "Gpu"
    unique_id: bytes
    rank: int
    pending: "Kernel | None" = None  # called for, but not yet on the stream
    polls_left: int = 0
    aborted: bool = False
    error: str | None = None
    last: "Kernel | None" = None
    stream: int | None = None
    in_call: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Kernel:
    comm: Comm
    sending: bool
    spans: list  # the address and size of each buffer
    finished: bool = False


@dataclass
class World:
    gpus: list = field(default_factory=list)
    comms: dict = field(default_factory=dict)
    transfers: list = field(default_factory=list)  # the size of each that completed, without the warm-ups
    kernels: int = 0  # how many kernels carried them
    violations: list = field(default_factory=list)
    next_gpus: deque = field(default_factory=deque)  # keywords for the next clients' GPUs; None for no GPU
    paused: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    def find_cuda(self, device):
        options = self.next_gpus.popleft() if self.next_gpus else {}
        if options is None:
            return None
        self.gpus.append(Gpu(self, device, **options))
        return self.gpus[-1]

    def forbid(self, condition, violation):
        if condition:
            self.violations.append(violation)
            raise NcclError(violation)

    @contextlib.contextmanager
    def alone_in(self, comm):
        """Even NCCL's question for errors changes the communicator, without a lock."""
        self.forbid(not comm.in_call.acquire(blocking=False), "two calls at once on one communicator")
        try:
            yield
        finally:
            comm.in_call.release()

    def partner(self, comm):
        return self.comms.get((comm.unique_id, 1 - comm.rank))

    def facing(self, kernel):
        """The kernel that this one is paired with at the moment, if any."""
        partner = self.partner(kernel.comm)
        head = partner.gpu.queue[0] if partner.gpu.queue and not partner.gpu.dead else None
        return head if head and head.comm is partner and head.sending != kernel.sending else None

    def run(self):
        with self.lock:
            for gpu in self.gpus * (not self.paused):
                while gpu.queue and not gpu.dead and (send := gpu.queue[0]).sending and (recv := self.facing(send)):
                    sizes = [size for _, size in send.spans]
                    self.forbid(sizes != [size for _, size in recv.spans], "a send's and its receive's counts differ")
                    for (source, size), (target, _) in zip(send.spans, recv.spans, strict=True):
                        ctypes.memmove(target, source, size)
                    if sizes != [1]:
                        self.transfers += sizes
                        self.kernels += 1
                    finish(send)
                    finish(recv)


def finish(kernel, garbage=False):
    if garbage and not kernel.sending:
        for address, size in kernel.spans:
            ctypes.memset(address, GARBAGE, size)
    kernel.comm.gpu.queue.remove(kernel)
    kernel.finished = True


class Library:
    batch_limit = 32

    def __init__(self, gpu, version, fails):
        self.version = version
        self._gpu, self._world, self._fails = gpu, gpu.world, fails
        self._in_call = threading.Lock()

    @contextlib.contextmanager
    def _call(self, comm=None):
        self._world.forbid(comm is not None and comm.aborted, "a call on an aborted communicator")
        self._world.forbid(not self._in_call.acquire(blocking=False), "two threads in NCCL for one device")
        try:
            time.sleep(0)
            with self._world.lock:
                yield
        finally:
            self._in_call.release()

    def unique_id(self):
        if self._fails == "unique_id":
            raise NcclError("no usable network interface")
        return os.urandom(UNIQUE_ID_BYTES)

    def connect(self, unique_id, rank):
        with self._call():
            self._world.forbid(not self._gpu.is_selected(), "a communicator made without selecting its device")
            if self._fails == "connect":
                raise NcclError("unhandled system error")
            comm = self._world.comms[unique_id, rank] = Comm(self._gpu, unique_id, rank, polls_left=2)
            return comm

    def post(self, comm, sending, spans, peer, stream):
        kernel, forbid = Kernel(comm, sending, spans), self._world.forbid
        with self._world.alone_in(comm), self._call(comm):
            forbid(peer != 1 - comm.rank, "a transfer with the wrong rank")
            ours = [each for each in self._world.comms.values() if each.gpu is self._gpu and not each.aborted]
            forbid(comm.polls_left or any(each.pending for each in ours), "a call while another is in progress")
            forbid(self._gpu.unwritten.intersection(dict(spans)), "a send of a buffer that is still being written")
            comm.pending, comm.polls_left, comm.stream = kernel, 2, stream
            if self._fails == "first_transfer":
                comm.error = "connection refused"

    def is_busy(self, comm):
        with self._world.alone_in(comm), self._world.lock:
            self._world.forbid(comm.aborted, "a call on an aborted communicator")
            if comm.error:
                raise NcclError(comm.error)
            if self._world.partner(comm) is None:
                return True
            comm.polls_left = max(comm.polls_left - 1, 0)
            if comm.pending and not comm.polls_left:
                comm.gpu.queue.append(comm.pending)
                comm.last, comm.pending = comm.pending, None
            return bool(comm.polls_left)

    def abort(self, comm):
        with self._world.alone_in(comm), self._world.lock:
            comm.aborted = True
            for kernel in [kernel for kernel in comm.gpu.queue if kernel.comm is comm]:
                if kernel.sending and kernel is comm.gpu.queue[0] and (recv := self._world.facing(kernel)):
                    finish(recv, garbage=True)
                finish(kernel, garbage=True)


class Event:
    def __init__(self, gpu, has_happened):
        self._gpu, self._has_happened = gpu, has_happened

    def query(self):
        self._gpu.world.forbid(not self._gpu.is_selected(), "a look at an event that would spoil a graph's capture")
        return self._has_happened()

    def synchronize(self):
        while not self.query():
            time.sleep(0.001)


class Gpu(Cuda):
    """Replaces the methods that touch CUDA. The choice of a device is the real one."""

    _stream_numbers = itertools.count(1)

    def __init__(self, world, device, name=None, version=22809, fails=None, launcher=None, library=None):
        super().__init__(device)
        self.world, self.queue, self.dead = world, deque(), False
        self.nccl = library or Library(self, version, fails)
        self.launcher = launcher or Launcher()
        self.problem = None
        self.busy = False  # while true, the work on the program's stream does not finish
        self.lags = itertools.cycle([True, False])  # whether each snapshot is still unwritten at the first look
        self.unwritten, self.downloads, self.is_open = set(), 0, False
        self._name, self._thread = name or os.urandom(4).hex(), threading.local()

    def identity(self):
        self.is_open = True
        return self._name

    def holds(self, tensor):
        is_held = tensor.is_cpu and (tensor.is_floating_point() or tensor.dtype is torch.uint8)
        if is_held:
            self._device = self.device
        return is_held

    def default_target(self):
        if super().default_target().type == "cuda":
            self._device = self.device
        return self._given or torch.device("cpu")

    @contextlib.contextmanager
    def selected(self):
        before, self._thread.selected = self.is_selected(), True
        try:
            yield
        finally:
            self._thread.selected = before

    def is_selected(self):
        return getattr(self._thread, "selected", False)

    def new_stream(self):
        stream = SimpleNamespace(cuda_stream=next(self._stream_numbers), synchronize=lambda: None)
        stream.query = lambda: self.mark(None, stream).query()
        return stream

    def empty(self, nbytes, stream=None):
        self.world.forbid(stream and not self.is_selected(), "an allocation that would spoil a graph's capture")
        buffer = plainly(lambda: torch.empty(nbytes, dtype=torch.uint8, device="cpu"))
        ctypes.memset(buffer.data_ptr(), GARBAGE, min(nbytes, SCRIBBLED_BYTES))
        return buffer

    def clone(self, tensor):
        return plainly(lambda: tensor.detach().clone()) if tensor.is_contiguous() and tensor.itemsize > 1 else None

    def mark(self, buffer, stream=None):
        if stream is None:
            return self._finish_later(buffer)
        with self.world.lock:
            comms = [comm for comm in self.world.comms.values() if comm.stream == stream.cuda_stream]
            last = comms[0].last

        def has_ended():
            self.world.run()
            return last is None or last.finished

        return Event(self, has_ended)

    def download(self, buffer):
        self.world.forbid(buffer.data_ptr() in self.unwritten, "a download of a buffer that is still being written")
        self.downloads += 1
        return buffer.clone()

    def deliver(self, data, target, copy):
        return data.to(target, copy=copy)

    def _finish_later(self, buffer):
        """An event before which the start of `buffer` is garbage."""
        address, size = buffer.data_ptr(), min(buffer.nbytes, SCRIBBLED_BYTES)
        unwritten, delays = [(buffer, ctypes.string_at(address, size))], iter([next(self.lags)])
        ctypes.memset(address, GARBAGE, size)
        self.unwritten.add(address)

        def is_written():
            with self.world.lock:
                if unwritten and not self.busy and not next(delays, False):
                    ctypes.memmove(address, unwritten.pop()[1], size)
                    self.unwritten.discard(address)
                return not unwritten

        return Event(self, is_written)
