"""Takes a value apart, into a layout and a list of buffers."""

import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tensorlink_server.wire.protocol import pack, unpack

from .._base import limits
from .._kinds import Exact, kind_of
from .._memory.mapping import is_readable
from .._torch import (
    has_tangent,
    in_dual_level,
    is_transformed,
    is_zero_tensor,
    plainly,
    sparse_parts,
    state_dict_metadata,
)
from . import layout as fmt
from .buffers import BufferList
from .capture import DeviceBuffers, Flattened
from .compression import check_compress, codec_for
from .cures import cure_for
from .device import Gpu
from .extent import Array, array_fault, tensor_fault
from .measure import LONGEST_PLAIN, check_size, encoded_length
from .plain import Recent, note_layout, recognise
from .refusals import BadLeaf, check_depth, check_shape, check_sparse, has_container, open_object, subscript, zeros_like
from .skeleton import Keyed, Record
from .ties import strides_within

_UNMEASURED = 1 << 20  # how much work a walk does before it makes sure of the whole value's size
_ITEM_WORK = 32  # that of one item, where a byte of plain data is 1
_KINDS_KEPT = 1024
_VIEWS_COMPARED = 8  # of one address and size, so that a value with very many stays quick
_TEXT = frozenset([str])
_FIRST_NAME = re.compile(r'^\["(\w+)"\]')

_TensorKind = tuple[torch.dtype, torch.Size, bool, bool]  # whether it expects a gradient, and is on a GPU
_usual_kinds: dict[_TensorKind, tuple[Any, bytes, int]] = {}  # each with its node, that as a layout, and its size


def flatten(
    value: object,
    track_gradients: bool = False,
    cuda: Gpu | None = None,
    compress: str | None = None,
    apart: bool = False,
    is_mirrored: bool = False,
    recent: Recent | None = None,
) -> Flattened:
    """Raises `TypeError` or `ValueError`, before any copy, for whatever a receiver could not build again.

    `compress` is as for `send`. With `apart`, even one tensor object that is in the value twice arrives as two. A
    value that `is_mirrored` lends its layout to its gradient, so its numbers stay in there. `recent` is the key's.
    """
    is_exact = compress is None and not in_dual_level()
    if recent is not None and recognise is not None and is_exact and not is_mirrored:
        flat = recognise(recent, value, track_gradients)
        if flat is None or (cuda is not None and any(cuda.holds(part[0]) for part in flat.parts if part[1])):
            note_layout(recent, (flat := flatten(value, track_gradients, cuda, None, apart)).layout)
        return flat
    if compress is not None:
        check_compress(compress)
    if type(value) is torch.Tensor and is_exact and (value.is_cpu or (cuda is not None and cuda.holds(value))):
        trains, on_gpu = track_gradients and value.requires_grad, cuda is not None and cuda.holds(value)
        if usual := _usual(value, trains, on_gpu):  # a value of one leaf needs no walk
            (_, layout, size), address = usual
            trainable, parts = [value] if trains else [], [(value, address, 0, size, False)]
            if on_gpu and cuda is not None:
                return Flattened(layout, size, trainable, [], 0, DeviceBuffers(cuda, parts, size))
            return Flattened(layout, size, trainable, parts, size)
    return Walk(value, track_gradients, cuda, compress, apart, is_exact, is_mirrored).run()


def _usual(tensor: torch.Tensor, trains: bool, on_gpu: bool) -> tuple[tuple[Any, bytes, int], int] | None:
    """What is known of the tensor's kind, and its address. None unless its elements simply lie there in order."""
    try:
        address = tensor.data_ptr()
        kind = tensor.dtype, tensor.shape, trains, on_gpu
    except RuntimeError:  # it is sparse, nested or transformed
        return None
    if not address or not tensor.is_contiguous() or tensor.is_neg() or (kind[0].is_complex and tensor.is_conj()):
        return None
    known = _usual_kinds.get(kind) or _learn(kind)
    # Its storage may have been freed or shrunk, or lie in a file that was cut short.
    storage, end = tensor.untyped_storage(), address + known[2]
    start = storage.data_ptr()
    is_backed = start and address < end <= start + storage.nbytes()
    return (known, address) if is_backed and (storage.resizable() or is_readable(end - 1)) else None


def _learn(kind: _TensorKind) -> tuple[Any, bytes, int]:
    """The size is 0 for a kind that the walk has to judge."""
    dtype, shape, trains, on_gpu = kind
    size = math.prod(shape) * dtype.itemsize
    if dtype not in fmt.DTYPE_NAMES or len(shape) > limits.MAX_DIMENSIONS or size > limits.MAX_PAYLOAD_BYTES:
        return None, b"", 0
    if len(_usual_kinds) >= _KINDS_KEPT:
        _usual_kinds.clear()
    node = fmt.TENSOR, fmt.DTYPE_NAMES[dtype], tuple(shape), fmt.REQUIRES_GRAD * trains | fmt.ON_CUDA * on_gpu
    _usual_kinds[kind] = known = node, pack(node), size
    return known


class Walk(BufferList):
    """One pass over a value, which lists its buffers as it builds the layout's tree."""

    _unmeasured: float = _UNMEASURED

    def __init__(
        self,
        value: object,
        track_gradients: bool,
        cuda: Gpu | None,
        compress: str | None,
        apart: bool,
        is_exact: bool,
        is_mirrored: bool,
    ) -> None:
        self.trainable: list[torch.Tensor] = []
        self._value = value
        self._track_gradients = track_gradients
        self._cuda = cuda
        self._compress = compress
        self._apart = apart
        self._is_exact = is_exact  # no tensor is compressed or has a tangent
        self._is_literal = is_mirrored  # numbers stay in the layout, as they must inside a key or an object
        self._tensors: list[torch.Tensor] = []  # as the receiver numbers them
        self._indices: dict[int, int] = {}  # by id
        self._extents: dict[tuple[int, int], list[tuple[int, int]]] = {}  # indices and flags, by address and size
        self._checked: dict[int, int] = {}  # by id: the sparse tensors that are sound, and the lengths of long texts
        self._parts, self._device_parts, self._to_pack = [], [], []

    def run(self) -> Flattened:
        try:
            return self.finish(self.node(self._value, 0), self.trainable, self._cuda)
        except BadLeaf as refusal:
            raise refusal.kind(f"value{refusal.place:.300} {refusal.complaint}") from refusal.__cause__

    def node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in fmt.TENSOR_TYPES:
            return self._tensor(value)
        if value is None or kind is bool:
            return value
        if kind is float or (kind is int and -(1 << 63) <= value < 1 << 63):
            if self._is_literal or len(self._numbers) == fmt.MAX_NUMBERS:
                return value
            self._numbers += (value,)
            self._number_codes += "q" if kind is int else "d"
            return fmt.INT if kind is int else fmt.FLOAT
        if kind is int:
            if 0 < value < 1 << 64:
                return value
            self._spend(value.bit_length() // 8)
            return fmt.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        if kind is str or kind is bytes:
            if len(value) > LONGEST_PLAIN:
                return self._blob(value)
            self._spend(len(value))
            return value
        if kind is list or kind is tuple:
            return fmt.LIST if kind is list else fmt.TUPLE, self._children(enumerate(value), len(value), depth)
        if kind is dict or kind is OrderedDict:
            items, keys = self._children(value.items(), len(value) + 1, depth), [*value]
            if _TEXT.issuperset(map(type, keys)):
                self._unmeasured -= sum(map(len, keys))
            else:
                keys = [self._key(key, depth) for key in keys]
            if self._unmeasured < 0:
                self._spend(0)
            if kind is dict:
                return fmt.DICT, items, keys
            return fmt.ORDERED_DICT, items, keys, self._literal(state_dict_metadata(value), depth + 1)
        if kind is np.ndarray or kind is np.memmap or isinstance(value, np.generic):
            return self._array(np.asarray(value), isinstance(value, np.generic))
        return self._object(value, depth)

    def _literal(self, value: Any, depth: int) -> Any:
        was_literal, self._is_literal = self._is_literal, True
        node = self.node(value, depth)
        self._is_literal = was_literal
        return node

    def _object(self, value: Any, depth: int) -> Any:
        if type(value) is Keyed:
            return self.node(value.items, depth)
        if type(value) is Exact and (compress := self._compress):
            self._compress = None
            node = self._object(value, depth)
            self._compress = compress
            return node
        if type(value) is not Record:
            if kind := kind_of(type(value)):
                value = open_object(kind, value)
            elif isinstance(value, Mapping):
                return self.node(dict(value.items()), depth)
            else:
                raise BadLeaf(TypeError, f"is a {type(value).__qualname__}, which cannot be sent; {cure_for(value)}")
        check_depth(depth)
        self._spend(_ITEM_WORK)
        try:
            contents = self._literal(value.contents, depth + (type(value.contents) not in (list, tuple, dict, Keyed)))
        except BadLeaf as refusal:
            if value.kind.has_attributes:
                refusal.place = _FIRST_NAME.sub(r".\1", refusal.place)
            raise
        return fmt.RECORD, value.kind.label, tuple(value.name), contents, self._context(value, depth + 1)

    def _context(self, record: Record, depth: int) -> Any:
        trainable = len(self.trainable)
        try:
            node = self._literal(record.context, depth)
            if len(self.trainable) > trainable:
                raise BadLeaf(TypeError, "holds a tensor that requires grad, which belongs in the children")
        except BadLeaf as refusal:
            refusal.complaint = f"is a {record.name.qualname} whose context{refusal.place:.80} {refusal.complaint}"
            refusal.place = ""
            raise
        return node

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self._indices and not self._apart:
            self._add_shared(0)
            return fmt.REPEAT, self._indices[id(tensor)]
        trains = self._track_gradients and tensor.requires_grad
        is_on_host = tensor.is_cpu and (self._cuda is None or not self._cuda.holds(tensor))
        if self._is_exact and is_on_host and (usual := _usual(tensor, trains, False)):
            (node, _, size), address = usual
            if (address, size) not in self._extents:  # else it may have an earlier tensor's elements
                self._extents[address, size] = [(len(self._tensors), node[3])]
                self._indices[id(tensor)] = len(self._tensors)
                self._tensors.append(tensor)
                if trains:
                    self.trainable.append(tensor)
                offset = (self._host_size + fmt.ALIGNMENT - 1) & -fmt.ALIGNMENT
                self._parts.append((tensor, address, offset, size, False))
                self._host_size = offset + size
                self._count += 1
                self._nbytes += size
                self._unfolded += size
                return node
        if is_transformed(tensor):
            raise BadLeaf(TypeError, "belongs to a torch.func transform, such as vmap; send what that returns")
        if has_tangent(tensor):
            raise BadLeaf(
                TypeError, "has a forward-mode tangent; send tuple(torch.autograd.forward_ad.unpack_dual(value))"
            )
        flags = 0
        if trains:
            flags = fmt.REQUIRES_GRAD
            self.trainable.append(tensor)
        if tensor.layout is torch.strided and not tensor.is_nested:
            node = self._dense(tensor, flags, is_whole=True)
        else:
            node = self._sparse(tensor, flags)
        self._indices[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return node

    def _spend(self, work: int) -> None:
        """A small value may unfold into an endless one, if its parts are shared."""
        self._unmeasured -= work
        if self._unmeasured < 0:
            self._unmeasured = math.inf
            check_size(self._value)

    def _children(self, children: Iterable[tuple[Any, Any]], count: int, depth: int) -> list[Any]:
        self._unmeasured -= _ITEM_WORK * count
        if self._unmeasured < 0 or depth >= limits.MAX_DEPTH:
            self._spend(0)
            check_depth(depth)
        nodes = []
        for key, child in children:
            try:
                nodes.append(self._tensor(child) if type(child) is torch.Tensor else self.node(child, depth + 1))
            except BadLeaf as refusal:
                refusal.place = subscript(key) + refusal.place
                raise
        return nodes

    def _key(self, key: object, depth: int) -> Any:
        if type(key) is str:
            self._spend(len(key))
            return key
        buffers = self._count
        try:
            node = self._literal(key, depth + 1)
            if self._count == buffers and type(key) is not float and not has_container(node):
                return node
        except BadLeaf as refusal:
            if refusal.kind is not TypeError:
                raise
        raise BadLeaf(TypeError, f"has the key {key!r:.80}, a {type(key).__qualname__}; use str or int keys")

    def _dense(self, tensor: torch.Tensor, flags: int, is_whole: bool = False) -> Any:
        """`is_whole` is false for a part of a sparse tensor."""
        if tensor.dtype not in fmt.DTYPE_NAMES:
            raise BadLeaf(TypeError, "is a quantized tensor; send value.dequantize()")
        shape = tuple(tensor.shape)
        nbytes = math.prod(shape) * tensor.itemsize  # torch's own count can overflow
        if not nbytes or len(shape) > limits.MAX_DIMENSIONS:
            check_shape(shape)
        in_order = tensor.is_contiguous()
        if not in_order and (channels_last := fmt.CHANNELS_LAST_FORMATS.get(len(shape))):
            in_order = tensor.is_contiguous(memory_format=channels_last)
            batch, channel, *spatial = tensor.stride()
            steps = [batch, *spatial, channel]
            if in_order or (channel and steps == sorted(steps, reverse=True)):  # or a slice of such a tensor
                flags |= fmt.CHANNELS_LAST
        address = 0
        if self._cuda is not None and self._cuda.holds(tensor):
            flags |= fmt.ON_CUDA
        elif not tensor.is_cpu:
            cure = "it has no data" if tensor.is_meta else "send value.cpu()"
            raise BadLeaf(TypeError, f"is on the {tensor.device.type} device; {cure}")
        elif in_order and not tensor.is_conj() and not tensor.is_neg():
            address = tensor.data_ptr()
        if nbytes:
            if is_zero_tensor(tensor):
                tensor, address = plainly(zeros_like, tensor, tensor.device), 0
            elif fault := tensor_fault(tensor):
                raise BadLeaf(ValueError, fault)
        if is_whole and nbytes and (copy := self._copy(tensor, address or tensor.data_ptr(), nbytes, flags)):
            return copy
        return self._store(tensor, address, nbytes, flags, is_whole)

    def _store(self, tensor: torch.Tensor, address: int, nbytes: int, flags: int, is_whole: bool) -> Any:
        dtype_name, shape = fmt.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        if self._compress and (
            codec := codec_for(self._compress, tensor.dtype, shape, bool(flags & fmt.CHANNELS_LAST))
        ):
            self._add(tensor, 0, nbytes, flags, codec)
            return fmt.PACKED, dtype_name, shape, flags, self._compress
        self._add(tensor, address, nbytes, flags)
        return fmt.TENSOR, dtype_name, shape, flags

    def _copy(self, tensor: torch.Tensor, address: int, nbytes: int, flags: int) -> Any:
        """The node for a tensor whose elements are in the message already, or None."""
        earlier = self._extents.setdefault((address, nbytes), [])
        for number, its_flags in earlier:
            strides = strides_within(self._tensors[number], bool(its_flags & fmt.CHANNELS_LAST), tensor)
            if strides is not None and its_flags & fmt.ON_CUDA == flags & fmt.ON_CUDA:
                self._add_shared(nbytes)
                return fmt.COPY, number, tuple(tensor.shape), flags, strides
        if len(earlier) < _VIEWS_COMPARED:
            earlier.append((len(self._tensors), flags))
        return None

    def _sparse(self, tensor: torch.Tensor, flags: int) -> Any:
        if tensor.is_nested:
            raise BadLeaf(TypeError, "is a nested tensor; send list(value.unbind())")
        if tensor.layout is not torch.sparse_coo:
            cure = "value.to_sparse_coo() or " * (not tensor.is_mkldnn) + "value.to_dense()"
            raise BadLeaf(TypeError, f"has the layout {tensor.layout}; send {cure}")
        flags |= fmt.COALESCED if tensor.is_coalesced() else 0
        indices, values = (self._dense(part, 0) for part in plainly(sparse_parts, tensor))
        node = fmt.SPARSE, check_shape(tuple(tensor.shape)), flags, indices, values
        if id(tensor) not in self._checked:
            plainly(check_sparse, tensor)
            self._checked[id(tensor)] = 0
        return node

    def _array(self, array: Array, is_scalar: bool) -> Any:
        try:
            descr = array.dtype.str
            if array.dtype.names is not None:
                descr = unpack(pack(array.dtype.descr))  # as the receiver will see it
            sendable = not array.dtype.hasobject and fmt.dtype_from_descr(descr) == array.dtype
        except (TypeError, ValueError, OverflowError, RecursionError):
            sendable = False
        if not sendable:
            raise BadLeaf(TypeError, f"is an array of dtype {array.dtype!s:.200}; send value.tolist()")
        if array.nbytes and (fault := array_fault(array)):
            raise BadLeaf(ValueError, fault)
        self._add(array, array.ctypes.data if array.flags.c_contiguous else 0, array.nbytes)
        return fmt.ARRAY, descr, check_shape(array.shape), is_scalar

    def _blob(self, value: str | bytes) -> Any:
        if isinstance(value, bytes):
            self._add(value, np.frombuffer(value, np.uint8).ctypes.data, len(value))
            return fmt.BYTES, len(value)
        if id(value) not in self._checked:
            self._checked[id(value)] = encoded_length(value)
        nbytes = self._checked[id(value)]
        self._add(value, 0, nbytes)
        return fmt.TEXT, nbytes
