"""All that tensorlink asks of CUDA. Nothing here starts CUDA before the program has used it or is sent a tensor."""

import contextlib
import functools
import os
from collections.abc import Mapping
from itertools import islice
from typing import Any, Protocol

import torch

from .._base.errors import TensorlinkError, log
from .._torch import plainly
from .guards import OnDevice, OnStream
from .launcher import Launcher
from .nccl import Nccl, torchs_nccl

_CPU, _CURRENT = torch.device("cpu"), torch.device("cuda")
_ITEMS_SEARCHED = 32
_CLONED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.uint8}

_launchers: dict[int, Launcher] = {}  # by process id
_streams: dict[torch.Stream, torch.cuda.Stream] = {}  # few, since torch takes them from pools


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Cuda:
    """One client's use of the GPUs. Transfers go through one of them, which is chosen at first need.

    It is the `Gpu` of `_values`, which says what the methods of that protocol do.
    """

    def __init__(self, device: torch.device | None) -> None:
        self.nccl: Nccl | str = torchs_nccl()
        self.launcher = _launchers.setdefault(os.getpid(), Launcher())
        self._given = device
        self._device = device if device is not None and device.type == "cuda" and device.index is not None else None
        self._likely_index = 0
        self._was_asked_for_cpu = False
        self._side_streams: dict[torch.device, torch.cuda.Stream] = {}

    @property
    def device(self) -> torch.device:
        if self._device is None:
            self._device = torch.device("cuda", self._likely_index)
        return self._device

    @property
    def keeps_to_cpu(self) -> bool:
        """Whether the program has asked for tensors on the CPU, and so far has had none on a GPU."""
        return self._was_asked_for_cpu and self._device is None

    @functools.cached_property
    def problem(self) -> str | None:
        """Why CUDA cannot start, although there are GPUs. Asking starts it."""
        if problem := why_cuda_cannot_start():
            log.warning("CUDA tensors will arrive on the CPU, because %s", problem)
        return problem

    def identity(self) -> str:
        """Equal for two processes exactly if NCCL takes them to be on the same GPU."""
        return f"{os.environ.get('NCCL_HOSTID', '')}/{torch.cuda.get_device_properties(self.device).uuid}"

    def holds(self, tensor: torch.Tensor) -> bool:
        if tensor.is_cuda and self._device is None:
            self._device = tensor.device
        return tensor.is_cuda

    def refuse_capture(self, key: str) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise TensorlinkError(
                f"the call on {key!r} is inside the capture of a CUDA graph, whose replays would not repeat it. "
                "Send and receive outside the capture, with out= to fill the graph's inputs"
            )

    def note_receive(self, device: torch.device | None = None, out: Any = None) -> None:
        """Learn where the program wants its tensors, before any arrives."""
        if self._device is not None:
            return
        wanted = device if out is None else _first_device(out)
        if wanted is not None and wanted.type != "cuda":
            self._was_asked_for_cpu = True
        elif wanted is not None and wanted.index is not None:
            self._device = wanted
        if torch.cuda.is_initialized():
            # The current device is a thread's own. GPU 0 is where every thread starts, so it says nothing.
            self._likely_index = torch.cuda.current_device() or self._likely_index

    def default_target(self) -> torch.device:
        return self._given or (_CPU if self.problem else _CURRENT)

    def selected(self) -> contextlib.AbstractContextManager[None]:
        """The methods that take a stream need this, as does asking an event."""
        return OnDevice(self.device.index)

    def new_stream(self) -> Any:
        # From torch's high-priority pool, which programs seldom draw on. The pools hold 32 streams each.
        return torch.cuda.Stream(self.device, priority=-1)

    def empty(self, nbytes: int, stream: Any = None) -> torch.Tensor:
        """Memory that `stream`, by default the caller's, may use at once."""
        with self.selected() if stream is None else OnStream(stream):
            return plainly(_bytes, nbytes, self.device)

    def clone(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if not tensor.is_contiguous() or tensor.dtype not in _CLONED or tensor.device != self.device:
            return None
        with self.selected():
            return (tensor.detach() if tensor.requires_grad else tensor).clone()

    def mark(self, buffer: torch.Tensor, stream: Any = None) -> Event:
        """An event for the work on `buffer` that `stream`, by default the caller's, has been given so far."""
        event = torch.cuda.Event(blocking=True)  # whoever waits for it sleeps
        event.record(_current_stream(buffer.get_device()) if stream is None else stream)
        return event

    def download(self, buffer: torch.Tensor) -> torch.Tensor:
        """A finished buffer, in pinned memory. It waits for the copy."""
        with OnDevice(buffer.get_device()), OnStream(stream := self._side_stream(buffer.device)):
            pinned = torch.empty(buffer.shape, dtype=buffer.dtype, device=_CPU, pin_memory=True)
            pinned.copy_(buffer, non_blocking=True)
            self.mark(buffer, stream).synchronize()
        return pinned

    def deliver(self, data: torch.Tensor, target: torch.device, copy: bool) -> torch.Tensor:
        if target.type != "cuda":
            with OnDevice(data.get_device()) if data.is_cuda else contextlib.nullcontext():
                return data.to(target, copy=copy)
        index = torch.accelerator.current_device_index() if target.index is None else target.index
        if copy or data.get_device() != index:
            target = torch.device("cuda", index)
            self._device = self._device or target
            # On a stream of ours, so as not to wait for the program's own kernels.
            with OnDevice(index), OnStream(stream := self._side_stream(target)):
                data = data.to(target, copy=True)
                stream.synchronize()
        data.record_stream(torch.accelerator.current_stream(index))
        return data

    def finish(self, tensor: torch.Tensor) -> None:
        self._device = self._device or tensor.device
        with OnDevice(tensor.get_device()):
            torch.cuda.current_stream(tensor.get_device()).synchronize()

    def _side_stream(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._side_streams:
            self._side_streams[device] = torch.cuda.Stream(device, priority=-1)
        return self._side_streams[device]


def find_cuda(device: torch.device | None) -> Cuda | None:
    # Not is_available(), which starts the driver and so rules out a later fork.
    return Cuda(device) if torch.cuda.device_count() else None


def why_cuda_cannot_start() -> str | None:
    """torch counts GPUs even if their driver is too old for it, or the process was forked from one that uses them."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"CUDA cannot start ({error!s:.400})"
    return None


def _current_stream(index: int) -> torch.cuda.Stream:
    """As `torch.cuda.current_stream`, in a fifth of the time."""
    stream = torch.accelerator.current_stream(index)
    if stream not in _streams:
        _streams[stream] = torch.cuda.current_stream(index)
    return _streams[stream]


def _bytes(count: int, device: torch.device) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, device=device)


def _first_device(out: Any) -> torch.device | None:
    found = [out]
    for item in islice(found, _ITEMS_SEARCHED):
        if isinstance(item, torch.Tensor):
            return item.device
        if isinstance(item, Mapping | list | tuple):
            found += islice(item.values() if isinstance(item, Mapping) else item, _ITEMS_SEARCHED // 4)
    return None
