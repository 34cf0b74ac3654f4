"""The buffers of a value that is being taken apart, and their places in its payload."""

import struct
from typing import Any

import torch

from tensorlink_server.wire.protocol import pack

from .._base import limits
from .._torch import plainly
from .capture import Buffer, DeviceBuffers, Flattened
from .compression import Codec
from .device import Gpu
from .layout import CHANNELS_LAST, ON_CUDA, align
from .measure import check_limits


class BufferList:
    """The base of the walk. A field that most values do not need starts as the class's."""

    _count = _nbytes = _unfolded = _host_size = _device_size = 0
    _numbers: tuple[float, ...] = ()
    _number_codes = "<"
    _parts: list[Buffer]
    _device_parts: list[Buffer]
    _to_pack: list[tuple[list[Buffer], int, Codec]]  # each with its index among those parts

    def _add(self, owner: object, address: int, nbytes: int, flags: int = 0, codec: Codec | None = None) -> None:
        self._add_shared(nbytes)
        self._nbytes += nbytes
        if not nbytes:
            return
        size = nbytes if codec is None else codec.nbytes
        if flags & ON_CUDA:
            parts, offset = self._device_parts, align(self._device_size)
            self._device_size = offset + size
        else:
            parts, offset = self._parts, align(self._host_size)
            self._host_size = offset + size
        if codec is not None:
            self._to_pack.append((parts, len(parts), codec))
        parts.append((owner, address, offset, size, bool(flags & CHANNELS_LAST)))

    def _add_shared(self, nbytes: int) -> None:
        """One that takes no room in the payload. The limits are on what the receiver will hold."""
        self._count += 1
        self._unfolded += nbytes
        if self._unfolded > limits.MAX_PAYLOAD_BYTES:
            check_limits(self._count, self._unfolded, 0)

    def finish(self, tree: object, trainable: list[torch.Tensor], cuda: Gpu | None) -> Flattened:
        """Compression comes last, so that a value that is refused costs nothing."""
        layout = pack(tree)
        check_limits(self._count, max(self._unfolded, self._host_size + self._device_size), len(layout))
        for parts, index, codec in self._to_pack:
            parts[index] = plainly(_packed, codec, parts[index], parts is self._parts)
        size = self._host_size
        if self._numbers:
            numbers, start = struct.pack(self._number_codes, *self._numbers), align(size)
            self._parts.append((numbers, 0, start, len(numbers), False))
            size = start + len(numbers)
        flat = Flattened(layout, self._nbytes, trainable, self._parts, size)
        if cuda is not None and self._device_parts:
            flat.device = DeviceBuffers(cuda, self._device_parts, self._device_size)
        return flat


def _packed(codec: Codec, part: Buffer, is_on_host: bool) -> Buffer:
    tensor: Any
    tensor, _, offset, size, channels_last = part
    tensor = tensor.detach().resolve_neg()
    packed = codec.pack((tensor.movedim(1, -1) if channels_last else tensor).reshape(-1))
    return packed, packed.data_ptr() if is_on_host else 0, offset, size, False
