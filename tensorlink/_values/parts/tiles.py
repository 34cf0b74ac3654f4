"""Slabs of a part, and the stream in which they travel.

A slab is cut into tiles of at most one chunk, which follow each other in the stream. Each tile of a delta starts with
two counts of 4 bytes: its values, and the bytes of their positions, which come next. With no such bytes it has all its
values, or none. The values start and end at multiples of 16 bytes.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tensorlink_server.wire.protocol import ProtocolError, is_count, is_flag, many, optional, pack, record, unpack

from ..._base.limits import CHUNK_BYTES, MAX_DIMENSIONS, MAX_PAYLOAD_BYTES
from ..._memory.mapping import buffer_at
from ..._memory.payload import Payload
from ..extent import Array
from ..layout import DTYPE_NAMES, DTYPES
from ..windows import Shape

COUNTS = struct.Struct("<II")

_ALIGNMENT = 16


class Slab(NamedTuple):
    """Some elements of a part, as a strided view."""

    offset: int  # of the shard that they are in, in bytes
    start: int  # from there, in elements
    extents: Shape
    strides: Shape
    dtype: torch.dtype
    wire_dtype: torch.dtype  # a narrower one, if the reader would convert to that anyway
    is_delta: bool

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.extents)

    @property
    def stop(self) -> int:
        return (
            self.start + 1 + sum((length - 1) * step for length, step in zip(self.extents, self.strides, strict=True))
        )

    @property
    def most_bytes(self) -> int:
        """In a stream, if it is one tile."""
        return padded(self.count * self.wire_dtype.itemsize) + _ALIGNMENT * self.is_delta

    def tiles(self) -> Iterator[tuple[Shape, "Slab"]]:
        """Each with its place in the slab."""
        extents, limit = self.extents, CHUNK_BYTES // self.dtype.itemsize
        if self.count <= limit:
            yield (0,) * len(extents), self
            return
        cut = next(dimension for dimension in range(len(extents)) if math.prod(extents[dimension + 1 :]) <= limit)
        inner = extents[cut + 1 :]
        step = limit // math.prod(inner)
        for outer in np.ndindex(*extents[:cut]):
            for row in range(0, extents[cut], step):
                at, lengths = (*outer, row, *[0] * len(inner)), (*[1] * cut, min(step, extents[cut] - row), *inner)
                yield at, self._replace(start=self.start + offset_of(at, self.strides), extents=lengths)

    def view(self, data: Array) -> torch.Tensor:
        """Of the bytes of a whole part."""
        first = self.offset + self.start * self.dtype.itemsize
        return tensor_on(data, first, self.stop - self.start, self.dtype).as_strided(self.extents, self.strides)


class Tile(NamedTuple):
    """One that has arrived. The positions are those of its values, unless it has them all."""

    at: Shape
    extents: Shape
    values: torch.Tensor
    positions: Array | None


def bytes_slab(start: int, length: int) -> Slab:
    return Slab(start, 0, (length,), (1,), torch.uint8, torch.uint8, False)


def offset_of(at: Shape, strides: Shape) -> int:
    return sum(index * step for index, step in zip(at, strides, strict=True))


def padded(nbytes: int) -> int:
    return (nbytes + _ALIGNMENT - 1) & -_ALIGNMENT


def bytes_of(payload: Payload) -> Array:
    return np.frombuffer(payload.pieces()[0], np.uint8)


def tensor_on(data: Array, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    """By way of the address, since torch objects to memory that is read-only."""
    if not count:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer_at(data.ctypes.data + offset, data), dtype=dtype, count=count)


def pack_request(base: int | None, slabs: list[Slab]) -> bytes:
    """`base` is the ticket of the part that the reader has the elements of."""
    return pack((base, [(*each[:4], DTYPE_NAMES[each.dtype], DTYPE_NAMES[each.wire_dtype], each[6]) for each in slabs]))


def _is_dtype(name: object) -> bool:
    return type(name) is str and name in DTYPES


_is_slab = record(is_count, is_count, many(is_count), many(is_count), _is_dtype, _is_dtype, is_flag)
_is_request = record(optional(is_count), many(_is_slab))


def parse_request(request: bytes, size: int) -> tuple[int | None, list[Slab]]:
    """Raises `ProtocolError` unless all its slabs lie within that many bytes."""
    fields: Any = unpack(request)
    if not _is_request(fields):
        raise ProtocolError("a malformed request")
    slabs = [Slab(*each[:4], DTYPES[each[4]], DTYPES[each[5]], each[6]) for each in fields[1]]  # type: ignore[call-arg]
    for each in slabs:
        is_sound = len(each.extents) == len(each.strides) <= MAX_DIMENSIONS and 0 < each.count <= size
        is_cast = each.dtype.is_floating_point and each.wire_dtype.is_floating_point
        if not is_sound or each.offset + each.stop * each.dtype.itemsize > size or max(each.strides, default=0) > size:
            raise ProtocolError("a slab outside its part")
        if each.wire_dtype is not each.dtype and not (is_cast and each.wire_dtype.itemsize < each.dtype.itemsize):
            raise ProtocolError("a slab with a wider dtype")
    if sum(each.most_bytes for each in slabs) > MAX_PAYLOAD_BYTES:
        raise ProtocolError("too large a request")
    return fields[0], slabs


def read_stream(slabs: list[Slab], data: Array) -> list[list[Tile]]:
    """Each slab's tiles, which lie on the data. Raises `ProtocolError` if that is not their stream."""
    found: list[list[Tile]] = []
    end = 0
    for slab in slabs:
        found.append([])
        for at, tile in slab.tiles():
            count, listed, start = tile.count, 0, end
            if tile.is_delta and end + COUNTS.size <= len(data):
                count, listed = COUNTS.unpack_from(data.data, end)
                start = padded(end + COUNTS.size + listed)
            positions = data[end + COUNTS.size :][:listed] if count < tile.count else None
            end = padded(start + count * tile.wire_dtype.itemsize)
            if end > len(data) or count > tile.count:
                raise ProtocolError("a stream that does not fit its request")
            found[-1].append(Tile(at, tile.extents, tensor_on(data, start, count, tile.wire_dtype), positions))
    return found
