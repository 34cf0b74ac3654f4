"""Selecting a device and a stream, and keeping out of the way of graph captures.

Each message selects several times, for which torch's own guards are too slow.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

_RELAXED = 2  # cudaStreamCaptureModeRelaxed


class OnDevice:
    """Selects a GPU, so that no context is made on GPU 0, and exempts this thread from the rules of graph capture.

    While any thread captures a graph, an allocation or a look at an event on any other would spoil the capture.
    """

    __slots__ = ("_selection", "_mode")

    def __init__(self, index: int) -> None:
        self._selection = None if torch.accelerator.current_device_index() == index else torch.cuda.device(index)
        self._mode = ctypes.byref(ctypes.c_int(_RELAXED))

    def __enter__(self) -> None:
        if self._selection is not None:
            self._selection.__enter__()
        _capture_mode_exchange()(self._mode)

    def __exit__(self, *error: Any) -> None:
        _capture_mode_exchange()(self._mode)
        if self._selection is not None:
            self._selection.__exit__(*error)


class OnStream:
    """For a stream of the selected GPU."""

    __slots__ = ("_stream", "_before")

    def __init__(self, stream: torch.Stream) -> None:
        self._stream = stream
        self._before = torch.accelerator.current_stream(stream.device_index)

    def __enter__(self) -> None:
        torch.accelerator.set_stream(self._stream)

    def __exit__(self, *error: Any) -> None:
        torch.accelerator.set_stream(self._before)


@functools.cache
def confine_captures() -> None:
    """From now on the rules of a graph's capture bind only the capturing thread, as they do under torch.compile.

    NCCL connects on threads of its own, which cannot be exempted, and which would spoil any capture at that time.
    """
    begin: Callable[..., None] = torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(
        self: Any, pool: Any = None, capture_error_mode: str = "global", *more: Any, **named: Any
    ) -> None:
        begin(self, pool, "thread_local" if capture_error_mode == "global" else capture_error_mode, *more, **named)

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign]


@functools.cache
def _capture_mode_exchange() -> Callable[[Any], object]:
    """torch does not offer it. A build that has CUDA's runtime linked in does not export it, but the driver does."""
    for library, prefix in (None, "cuda"), ("libcuda.so.1", "cu"):
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.CDLL(library)[f"{prefix}ThreadExchangeStreamCaptureMode"]
    return lambda mode: None
