"""All that tensorlink asks of CUDA. Nothing here starts CUDA before the program has used it or is sent a tensor."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from .launcher import Launcher
from .nccl import Nccl, torchs_nccl

_launchers: dict[int, Launcher] = {}  # by process id


class Event(Protocol):
    def query(self) -> bool: ...


class Cuda:
    """One client's use of the GPUs. Transfers go through one of them, which is chosen at first need."""

    def __init__(self, device: torch.device | None) -> None:
        self.nccl: Nccl | str = torchs_nccl()
        self.launcher = _launchers.setdefault(os.getpid(), Launcher())
        self._given = device
        self._device = device if device is not None and device.type == "cuda" and device.index is not None else None
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = torch.device("cuda", 0)
        return self._device

    def identity(self) -> str:
        """Equal for two processes exactly if NCCL takes them to be on the same GPU."""
        return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(self.device).uuid}"

    def holds(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda and self._device is None:
            self._device = tensor.device
        return tensor.is_cuda

    def note_caller(self) -> None:
        """The current device is a thread's own, and it is the program's threads that set it, not ours."""
        if self._device is None and torch.cuda.is_initialized():
            self._device = torch.device("cuda", torch.cuda.current_device())

    def default_target(self) -> torch.device:
        return torch.device("cuda") if self._given is None else self._given

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def new_stream(self) -> Any:
        # From torch's high-priority pool, which programs seldom draw on. The pools hold 32 streams each.
        return torch.cuda.Stream(self.device, priority=-1)

    def empty(self, nbytes: int, stream: Any = None) -> torch.Tensor:
        """Memory that `stream`, by default the caller's, may use at once."""
        with _on(stream), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def mark(self, buffer: torch.Tensor, stream: Any = None) -> Event:
        """An event for the work on `buffer` that `stream`, by default the caller's, has been given so far."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(buffer.device) if stream is None else stream)
        return event

    def download(self, buffer: torch.Tensor) -> tuple[torch.Tensor, Event]:
        """Begin copying a finished buffer into pinned memory."""
        stream = self._side_stream(buffer.device)
        with _on(stream):
            pinned = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu", pin_memory=True)
            pinned.copy_(buffer, non_blocking=True)
        return pinned, self.mark(buffer, stream)

    def deliver(self, data: torch.Tensor, target: torch.device, copy: bool) -> torch.Tensor:
        """Finished data on `target`, in a storage of its own if `copy`, and ready for any stream."""
        if target.type != "cuda":
            return data.to(target, copy=copy)
        if target.index is None:
            target = torch.device("cuda", torch.cuda.current_device())
        if copy or data.device != target:
            stream = self._side_stream(target)  # so as not to wait for the program's own kernels
            with _on(stream):
                data = data.to(target, copy=True)
            stream.synchronize()
        data.record_stream(torch.cuda.current_stream(target))
        return data

    def finish(self, tensor: torch.Tensor) -> None:
        """Wait for a copy on the caller's stream, so that any stream may read the result."""
        torch.cuda.current_stream(tensor.device).synchronize()

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._side_streams[device]


@contextlib.contextmanager
def _on(stream: Any) -> Iterator[None]:
    # Leaving `stream` alone would select this thread's earlier device, and so start a context on GPU 0.
    with torch.cuda.device(-1 if stream is None else stream.device), torch.cuda.stream(stream):
        yield


def find_cuda(device: torch.device | None) -> Cuda | None:
    # Not is_available(), which starts the driver and so rules out a later fork.
    return Cuda(device) if torch.cuda.device_count() else None
