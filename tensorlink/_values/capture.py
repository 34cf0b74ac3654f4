"""A value that has been taken apart, and the copying of its buffers into a payload."""

import ctypes
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.limits import INLINE_BYTES
from .._memory.copying import BRIEF_BYTES, TWO_CORES_FROM_BYTES, copy_on_two_cores
from .._memory.mapping import MEMORY, buffer_at
from .._memory.payload import Borrowed, DevicePart, Inline, Payload
from .._memory.pool import Pool
from .._torch import plainly
from .device import Gpu
from .layout import ALIGNMENT, align, dense_strides

_PADDING = memoryview(bytes(ALIGNMENT))
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# A buffer's owner, its address (0 unless it lies in order in host memory), offset, length and channels_last.
Buffer = tuple[Any, int, int, int, bool]


class DeviceBuffers(NamedTuple):
    cuda: Gpu
    parts: list[Buffer]
    size: int


@dataclass(slots=True, eq=False)
class Flattened:
    """A value's layout and buffers. The buffers are still the caller's until `capture` copies them."""

    layout: bytes
    nbytes: int  # without padding, and before any compression
    trainable: list[torch.Tensor]
    parts: list[Buffer]
    host_size: int
    device: DeviceBuffers | None = None

    def capture(self, pool: Pool, inline_limit: int = INLINE_BYTES) -> Payload:
        """Copy the buffers, once, to where the receiver will use them if the transport allows."""
        size, parts = self.host_size, self.parts
        payload: Payload
        if size > inline_limit:
            payload = block = pool.allocate(size)
            self._write(block.address, block)
        elif len(parts) == 1 and (address := parts[0][1]):
            payload = Inline(MEMORY[address : address + size].tobytes())
        else:
            payload = Inline(self._gather() if parts else b"")
        if self.device is not None:
            payload.device = plainly(_capture_on_device, align(size), *self.device)
        return payload

    def borrow(self) -> Payload | None:
        """The payload where it lies, if that is in large pieces. Valid only until the caller goes on."""
        if self.device is not None or self.host_size <= INLINE_BYTES * len(self.parts):
            return None
        pieces = self._pieces()
        return None if pieces is None else Borrowed(pieces, self)

    def _pieces(self) -> list[memoryview] | None:
        """The buffers and the padding between them, if all lie in order in host memory."""
        pieces, end = [], 0
        for owner, address, offset, nbytes, _ in self.parts:
            if not address and type(owner) is not bytes:
                return None
            if offset > end:
                pieces.append(_PADDING[: offset - end])
            pieces.append(MEMORY[address : address + nbytes] if address else memoryview(owner))
            end = offset + nbytes
        return pieces

    def _gather(self) -> bytes:
        pieces = self._pieces()
        if pieces is not None:
            return b"".join(pieces)
        scratch = np.empty(self.host_size, np.uint8)
        self._write(scratch.ctypes.data, scratch)
        return scratch.tobytes()

    def _write(self, destination: int, keeper: object) -> None:
        large, end = [], destination
        for owner, address, offset, nbytes, channels_last in self.parts:
            start = destination + offset
            if start > end:  # the padding would show what an earlier message held
                MEMORY[end:start] = _PADDING[: start - end]
            end = start + nbytes
            if not address:
                _put_in_order(owner, buffer_at(destination, keeper), offset, nbytes, channels_last)
            elif nbytes <= BRIEF_BYTES:
                MEMORY[start : start + nbytes] = MEMORY[address : address + nbytes]
            elif self.host_size < TWO_CORES_FROM_BYTES:
                ctypes.memmove(start, address, nbytes)
            else:
                large.append((start, address, nbytes))
        if large:
            copy_on_two_cores(large, (self, keeper))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, for `copy_`, which has no kernel for some dtypes."""
    return tensor.view(_SAME_WIDTH_INTEGER.get(tensor.element_size(), tensor.dtype))


def _put_in_order(source: Any, buffer: Any, offset: int, nbytes: int, channels_last: bool) -> None:
    if isinstance(source, torch.Tensor):
        plainly(_copy, source, torch.frombuffer(buffer, dtype=torch.uint8, count=nbytes, offset=offset), channels_last)
        return
    raw = np.frombuffer(buffer, np.uint8, nbytes, offset)
    if isinstance(source, str | bytes):
        raw.data[:] = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    else:
        opaque = np.dtype((np.void, source.itemsize))  # so that the padding between fields is written too
        raw.view(opaque).reshape(source.shape)[...] = source.view(opaque)


def _capture_on_device(start: int, cuda: Gpu, parts: list[Buffer], size: int) -> DevicePart:
    # On the caller's stream, so it follows whatever produced the value and precedes whatever changes it.
    buffer = cuda.clone(parts[0][0]) if len(parts) == 1 else None
    if buffer is None:
        buffer = cuda.empty(size)
        if sum(part[3] for part in parts) < size:  # the padding would show what the memory held before
            buffer.zero_()
        for owner, _, offset, nbytes, channels_last in parts:
            _copy(owner, buffer[offset : offset + nbytes], channels_last)
    return DevicePart(start, size, buffer, cuda.mark(buffer))


def _copy(source: torch.Tensor, raw: torch.Tensor, channels_last: bool) -> None:
    source = as_integers(source.detach().resolve_conj().resolve_neg())
    raw.view(source.dtype).as_strided(source.shape, dense_strides(source.shape, channels_last)).copy_(source)
