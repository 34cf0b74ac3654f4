"""A layout describes a value: its containers, its plain data, and where its buffers lie in the payload.

On the wire it is a msgpack tree in which plain data stands for itself and all else is a tagged array.
"""

import functools
import math
import struct
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from tensorlink_server.wire.protocol import ProtocolError, unpack

from .._base import limits
from .._kinds import KINDS, PLAIN_TYPES, Name
from .._memory.payload import Payload
from .._torch import with_state_dict_metadata
from .._torch.stand_ins import StandIn
from .compression import check_compress, codec_for
from .skeleton import (
    ArraySpec,
    BlobSpec,
    CopySpec,
    DenseSpec,
    Keyed,
    NumberSpec,
    PackedSpec,
    Record,
    SparseSpec,
    SpreadSpec,
    TensorSpec,
)
from .windows import Sharding

ALIGNMENT = 64

TENSOR, SPARSE, ARRAY, BYTES, TEXT, BIG_INT, LIST, TUPLE, DICT, ORDERED_DICT, RECORD, REPEAT, COPY, PACKED = range(14)
INT, FLOAT = (14,), (15,)  # whole nodes, each for the next of the numbers that follow the host's buffers
SPREAD = 16
NUMBER_BYTES, MAX_NUMBERS = 8, 64
REQUIRES_GRAD, ON_CUDA, CHANNELS_LAST, COALESCED = 1, 2, 4, 8

DTYPE_NAMES = {
    dtype: name
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (name := str(dtype).removeprefix("torch.")).startswith("q")
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter, StandIn)  # another subclass may not hold its data as these do
CHANNELS_LAST_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}

_INT = frozenset([int])
_MAX_CACHED_BYTES = 256 << 10


class Layout:
    """A parsed and checked layout. `records` has one of each class that its `skeleton` names."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.host_size = 0
        self.nbytes = 0  # of the payload, without padding, before any compression
        self.trainable: list[TensorSpec] = []
        self.has_cuda = False
        self.has_repeats = False
        self.compress: str | None = None  # how its large tensors have travelled, and so their gradients will
        self.records: dict[tuple[str, Name], Record] = {}
        self.spread: list[SpreadSpec] = []
        self._tensors: list[TensorSpec] = []
        self._unfolded = 0  # the bytes that the receiver will hold
        self._device_size = 0
        self._on_device: list[DenseSpec] = []
        self._buffers = 0
        self._has_odd_dicts = False
        self.numbers: list[NumberSpec] = []
        try:
            self.skeleton = self._node(unpack(data), 0)
        except (TypeError, ValueError, LookupError, OverflowError, RecursionError, SyntaxError) as error:
            raise ProtocolError(f"malformed layout: {error!r:.200}") from None
        if self.numbers:
            start = align(self.host_size)
            self.host_size = start + NUMBER_BYTES * len(self.numbers)
            for number in self.numbers:
                number.offset += start
        self.size = align(self.host_size) + self._device_size if self._device_size else self.host_size
        self.is_lone = type(self.skeleton) is DenseSpec and self.size > 0 and not self.has_cuda  # one host tensor
        # A plain layout has dicts, lists and tuples of host tensors and numbers only.
        # Its payload can be copied straight out of a wire.
        self.dense = [spec for spec in self._tensors if type(spec) is DenseSpec and spec.nbytes and not spec.on_cuda]
        is_odd = self.records or self._has_odd_dicts or len(self.dense) < self._buffers
        self.is_plain = not is_odd and self.size <= limits.MAX_LINE_BYTES
        self.number_format = struct.Struct("<" + "".join("q" if number.is_int else "d" for number in self.numbers))
        for spec in self._on_device:  # CUDA tensors come last, so that they can travel apart
            spec.offset += align(self.host_size)

    @property
    def has_tensors(self) -> bool:
        return bool(self._tensors)

    def _node(self, node: Any, depth: int) -> Any:
        if type(node) is not tuple:
            _require(type(node) in PLAIN_TYPES)
            return node
        tag = node[0]
        if tag == TENSOR:
            return self._note(self._dense(*node[1:]))
        if node in (INT, FLOAT):
            _require(len(self.numbers) < MAX_NUMBERS)
            self.numbers.append(NumberSpec(node == INT, NUMBER_BYTES * len(self.numbers)))
            return self.numbers[-1]
        if tag == PACKED:
            return self._note(self._packed(*node[1:]))
        if tag == REPEAT:
            self.has_repeats = True
            self._count(0)
            return self._earlier(*node[1:])
        if tag == COPY:
            return self._note(self._copy(*node[1:]))
        if tag == RECORD:
            return self._record(depth, *node[1:])
        if tag == SPARSE:
            return self._note(self._sparse(*node[1:]))
        if tag == SPREAD:
            return self._note(self._spread(*node[1:]))
        if tag == ARRAY:
            return self._array(*node[1:])
        if tag in (BYTES, TEXT):
            return BlobSpec(tag == TEXT, self._reserve(node[1]), node[1])
        if tag == BIG_INT:
            return int.from_bytes(node[1], "little", signed=True)
        _require(depth < limits.MAX_DEPTH and type(node[1]) is tuple)
        items = [self._node(item, depth + 1) for item in node[1]]
        if tag in (LIST, TUPLE):
            return items if tag == LIST else tuple(items)
        buffers = self._buffers + len(self.numbers)
        keys = [self._node(key, depth + 1) for key in node[2]]
        mapping = dict(zip(keys, items, strict=True))
        _require(buffers == self._buffers + len(self.numbers) and len(mapping) == len(keys))
        if tag != DICT:
            _require(tag == ORDERED_DICT)
            mapping = with_state_dict_metadata(OrderedDict(mapping), self._node(node[3], depth + 1))
        has_plain_keys = all(type(key) in PLAIN_TYPES for key in keys)
        self._has_odd_dicts |= tag != DICT or not has_plain_keys
        return mapping if has_plain_keys else Keyed(mapping)

    def _record(self, depth: int, label: str, name: Any, contents: Any, context: Any) -> Record:
        _require(depth < limits.MAX_DEPTH and tuple(map(type, name)) == (str, str, int))
        is_nested = type(contents) is tuple and contents[0] == RECORD  # a container counts itself
        contents = self._node(contents, depth + is_nested)
        record = Record(KINDS[label], Name(*name), contents, self._node(context, depth + 1))
        self.records[label, record.name] = record
        return record

    def _earlier(self, index: int) -> TensorSpec:
        _require(type(index) is int and index >= 0)
        return self._tensors[index]

    def _copy(self, index: int, shape: tuple[int, ...], flags: int, source_strides: tuple[int, ...]) -> CopySpec:
        source, (count, strides) = self._earlier(index), _geometry(shape, flags)
        _require(isinstance(source, DenseSpec | PackedSpec | SpreadSpec) and 0 < count == math.prod(source.shape))
        _require(
            type(source_strides) is tuple and all(type(each) is int and 0 <= each <= count for each in source_strides)
        )
        _require(sum((length - 1) * each for length, each in zip(shape, source_strides, strict=True)) < count)
        self._count(0 if isinstance(source, SpreadSpec) else count * source.dtype.itemsize)
        return CopySpec(
            source.dtype, shape, bool(flags & REQUIRES_GRAD), source.on_cuda, strides, source, source_strides
        )

    def _note(self, spec: TensorSpec) -> TensorSpec:
        if spec.requires_grad:
            _require(spec.dtype.is_floating_point or spec.dtype.is_complex)
            self.trainable.append(spec)
        self.has_cuda |= spec.on_cuda
        self._tensors.append(spec)
        return spec

    def _dense(self, dtype_name: str, shape: tuple[int, ...], flags: int) -> DenseSpec:
        dtype, (count, strides) = DTYPES[dtype_name], _geometry(shape, flags)
        nbytes = count * dtype.itemsize
        on_cuda = bool(flags & ON_CUDA)
        offset = self._reserve(nbytes, on_cuda)
        spec = DenseSpec(dtype, shape, bool(flags & REQUIRES_GRAD), on_cuda, strides, count, offset, nbytes)
        if on_cuda:
            self._on_device.append(spec)
        return spec

    def _packed(self, dtype_name: str, shape: tuple[int, ...], flags: int, method: str) -> PackedSpec:
        dtype, (count, strides) = DTYPES[dtype_name], _geometry(shape, flags)
        codec = codec_for(method, dtype, shape, bool(flags & CHANNELS_LAST))
        if codec is None:
            raise ValueError("such a tensor is never compressed")
        saved = count * dtype.itemsize - codec.nbytes
        self.nbytes += saved
        self._unfolded += saved
        self.compress = method
        packed = self._dense("uint8", (codec.nbytes,), flags & ON_CUDA)
        return PackedSpec(dtype, shape, bool(flags & REQUIRES_GRAD), packed.on_cuda, strides, codec, packed)

    def _spread(
        self, dtype_name: str, shape: tuple[int, ...], flags: int, fields: Any, method: str | None
    ) -> SpreadSpec:
        dtype, (count, strides), sharding = DTYPES[dtype_name], _geometry(shape, flags), Sharding(*fields)
        check_compress(method, may_be_delta=True)
        _require(_element_count(sharding.mesh) == len(sharding.places) and len(sharding.cuts) == len(sharding.mesh))
        _require(all(type(place) is int and place >= 0 for place in sharding.places))
        for dimension, factor in (cut for cut in sharding.cuts if cut is not None):
            _require(_INT.issuperset([type(dimension), type(factor)]))
            _require(0 <= dimension < len(shape) and 0 < factor <= limits.MAX_BUFFERS)
        self.nbytes += count * dtype.itemsize
        self._count(0)  # the limit is on each part, since nobody need hold them all
        self.spread.append(SpreadSpec(dtype, shape, False, bool(flags & ON_CUDA), strides, sharding, method))
        return self.spread[-1]

    def _sparse(self, shape: tuple[int, ...], flags: int, index_node: Any, value_node: Any) -> SparseSpec:
        _element_count(shape)
        indices = self._dense(*index_node[1:])
        values = self._packed(*value_node[1:]) if value_node[0] == PACKED else self._dense(*value_node[1:])
        sparse_dims, entries = indices.shape
        _require(indices.dtype is torch.int64 and sparse_dims <= len(shape))
        _require(values.shape == (entries, *shape[sparse_dims:]))
        requires_grad, coalesced = bool(flags & REQUIRES_GRAD), bool(flags & COALESCED)
        return SparseSpec(values.dtype, shape, requires_grad, values.on_cuda, indices, values, coalesced)

    def _array(self, descr: Any, shape: tuple[int, ...], is_scalar: bool) -> ArraySpec:
        dtype = dtype_from_descr(descr)
        _require(not dtype.hasobject and not dtype.shape and not (is_scalar and shape))
        nbytes = _element_count(shape) * dtype.itemsize
        return ArraySpec(dtype, shape, bool(is_scalar), self._reserve(nbytes), nbytes)

    def _reserve(self, nbytes: int, on_cuda: bool = False) -> int:
        _require(type(nbytes) is int and nbytes >= 0)
        offset = align(self._device_size if on_cuda else self.host_size)
        if nbytes and on_cuda:
            self._device_size = offset + nbytes
        elif nbytes:
            self.host_size = offset + nbytes
        self.nbytes += nbytes
        self._count(nbytes)
        _require(self.host_size + self._device_size <= limits.MAX_PAYLOAD_BYTES)
        return offset

    def _count(self, nbytes: int) -> None:
        self._buffers += 1
        self._unfolded += nbytes
        _require(self._unfolded <= limits.MAX_PAYLOAD_BYTES and self._buffers <= limits.MAX_BUFFERS)


_cached_layout = functools.lru_cache(maxsize=128)(Layout)


def parse_layout(data: bytes) -> Layout:
    """Cached, because training sends the same layouts again and again. Treat the result as read-only."""
    return _cached_layout(data) if len(data) <= _MAX_CACHED_BYTES else Layout(data)


def check_payload(layout: Layout, payload: Payload) -> None:
    """Raises `ProtocolError` if the size of a payload that has arrived is not its layout's."""
    size = payload.size if payload.device is None else payload.device.start + payload.device.size
    if layout.size != size or (payload.device is not None and payload.size != layout.host_size):
        raise ProtocolError(f"a payload of {size} bytes for a layout of {layout.size}")


def align(offset: int) -> int:
    return (offset + ALIGNMENT - 1) & -ALIGNMENT


def dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    innermost_first = [1, *range(len(shape) - 1, 1, -1), 0] if channels_last else reversed(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for dimension in innermost_first:
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)


def dtype_from_descr(descr: Any) -> np.dtype[Any]:
    def fields_as_lists(descr: Any) -> Any:
        if type(descr) is str:
            return descr
        return [(name, fields_as_lists(kind), *shape) for name, kind, *shape in descr]

    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(fields_as_lists(descr))
    return dtype


def has_strides(shape: tuple[int, ...]) -> bool:
    """Whether dense strides fit in 64 bits, which a sparse or an empty tensor's need not."""
    return math.prod(filter(None, shape)) < 1 << 63


def _geometry(shape: tuple[int, ...], flags: int) -> tuple[int, tuple[int, ...]]:
    """A dense tensor's count of elements, and its strides."""
    _require(type(shape) is tuple and _INT.issuperset(map(type, shape)))  # the cache takes 1.0 for 1
    return _cached_geometry(shape, bool(flags & CHANNELS_LAST))


@functools.lru_cache(maxsize=1024)
def _cached_geometry(shape: tuple[int, ...], channels_last: bool) -> tuple[int, tuple[int, ...]]:
    _require(not channels_last or len(shape) in CHANNELS_LAST_FORMATS)
    return _element_count(shape), dense_strides(shape, channels_last)


def _element_count(shape: tuple[int, ...]) -> int:
    _require(type(shape) is tuple and len(shape) <= limits.MAX_DIMENSIONS)
    _require(all(type(length) is int and length >= 0 for length in shape))
    _require(has_strides(shape))
    return math.prod(shape)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("it breaks a rule or a limit of the format")
