"""Takes a value apart, into a layout and a list of buffers."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tensorlink_server.wire.protocol import pack

from .._base import limits
from .._torch import sparse_parts, state_dict_metadata
from . import layout as fmt
from .capture import DeviceParts, Flattened, Part
from .device import Gpu

_LONGEST_PLAIN = 4096  # longer strings go in the payload
_LONE_LAYOUTS_KEPT = 1024

_TensorKind = tuple[torch.dtype, torch.Size, bool]  # the last is whether it expects a gradient
_lone_layouts: dict[_TensorKind, tuple[bytes, int]] = {}  # each with its payload's size


class _Refusal(Exception):
    """Collects the place of the offending leaf as it passes up through the containers."""

    def __init__(self, kind: type[Exception], complaint: str) -> None:
        self.kind = kind
        self.complaint = complaint
        self.place = ""


def flatten(value: object, track_gradients: bool = False, cuda: Gpu | None = None) -> Flattened:
    if (  # the common case, whose layout is cached
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_nested or value.is_conj() or value.is_neg() or (cuda is not None and cuda.holds(value)))
        and value.is_contiguous()
    ):
        trains = track_gradients and value.requires_grad
        kind = value.dtype, value.shape, trains
        layout, size = _lone_layouts.get(kind) or _learn_layout(value, kind)
        if size:
            return Flattened(layout, size, [value] if trains else [], [(value, value.data_ptr(), 0, size, False)], size)
    return _Walk(track_gradients, cuda).flatten(value)


def _learn_layout(tensor: torch.Tensor, kind: _TensorKind) -> tuple[bytes, int]:
    flat = _Walk(kind[2], None).flatten(tensor)
    if len(_lone_layouts) >= _LONE_LAYOUTS_KEPT:
        _lone_layouts.clear()
    _lone_layouts[kind] = known = flat.layout, flat.nbytes
    return known


class _Walk:
    """One pass over a value, which lists its buffers as it builds the layout's tree."""

    def __init__(self, track_gradients: bool, cuda: Gpu | None) -> None:
        self._track_gradients = track_gradients
        self._cuda = cuda
        self._nbytes = self._host_size = self._device_size = self._buffers = 0
        self._trainable: list[torch.Tensor] = []
        self._parts: list[Part] = []
        self._device_parts: list[Part] = []

    def flatten(self, value: object) -> Flattened:
        try:
            layout = pack(self._node(value, 0))
        except _Refusal as refusal:
            raise refusal.kind(f"value{refusal.place:.300} {refusal.complaint}") from None
        size = self._host_size + self._device_size
        if (
            size > limits.MAX_PAYLOAD_BYTES
            or self._buffers > limits.MAX_BUFFERS
            or len(layout) > limits.MAX_LAYOUT_BYTES
        ):
            raise ValueError(
                f"the value has {self._buffers:,} tensors, {size:,} bytes in them and {len(layout):,} "
                f"bytes of structure and plain data; the limits of one message are {limits.MAX_BUFFERS:,}, "
                f"{limits.MAX_PAYLOAD_BYTES:,} and {limits.MAX_LAYOUT_BYTES:,}. Send it in parts"
            )
        flat = Flattened(layout, self._nbytes, self._trainable, self._parts, self._host_size)
        if self._cuda is not None and self._device_parts:
            flat.device = DeviceParts(self._cuda, self._device_parts, self._device_size)
        return flat

    def _node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in fmt.TENSOR_TYPES:
            flags = 0
            if self._track_gradients and value.requires_grad:
                flags = fmt.REQUIRES_GRAD
                self._trainable.append(value)
            if value.layout is torch.strided and not value.is_nested:
                return self._dense(value, flags)
            return self._sparse(value, flags)
        if value is None or kind is bool or kind is float:
            return value
        if kind is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return fmt.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
        if kind is str or kind is bytes:
            return value if len(value) <= _LONGEST_PLAIN else self._blob(value)
        if kind is list or kind is tuple:
            return fmt.LIST if kind is list else fmt.TUPLE, self._children(enumerate(value), depth)
        if kind is dict or kind is OrderedDict:
            items, keys = self._children(value.items(), depth), [self._key(key) for key in value]
            if kind is dict:
                return fmt.DICT, items, keys
            return fmt.ORDERED_DICT, items, keys, self._node(state_dict_metadata(value), depth + 1)
        if kind is np.ndarray or kind is np.memmap or isinstance(value, np.generic):
            return self._array(np.asarray(value), isinstance(value, np.generic))
        raise _Refusal(TypeError, f"is a {kind.__qualname__}, which cannot be sent; {_cure(value)}")

    def _children(self, children: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        if depth >= limits.MAX_DEPTH:
            raise _Refusal(ValueError, f"is nested more than {limits.MAX_DEPTH} deep, or contains itself")
        nodes = []
        for key, child in children:
            try:
                nodes.append(self._node(child, depth + 1))
            except _Refusal as refusal:
                refusal.place = subscript(key) + refusal.place
                raise
        return nodes

    def _key(self, key: object) -> Any:
        if type(key) is str:
            return key
        if type(key) is int:
            return self._node(key, 0)
        raise _Refusal(TypeError, f"has the key {key!r:.80}, a {type(key).__qualname__}; use str or int keys")

    def _dense(self, tensor: torch.Tensor, flags: int) -> Any:
        dtype_name = fmt.DTYPE_NAMES.get(tensor.dtype)
        if dtype_name is None:
            raise _Refusal(TypeError, "is a quantized tensor; send .dequantize() or .int_repr()")
        shape = tuple(tensor.shape)
        if len(shape) > limits.MAX_DIMENSIONS:
            raise _Refusal(ValueError, f"has more than {limits.MAX_DIMENSIONS} dimensions")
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
            raise _Refusal(TypeError, f"is on the {tensor.device.type} device; send a CPU or CUDA tensor")
        elif in_order and not tensor.is_conj() and not tensor.is_neg():
            address = tensor.data_ptr()
        self._add(tensor, address, tensor.nbytes, flags)
        return fmt.TENSOR, dtype_name, shape, flags

    def _sparse(self, tensor: torch.Tensor, flags: int) -> Any:
        if tensor.is_nested:
            raise _Refusal(TypeError, "is a nested tensor; send list(tensor.unbind())")
        if tensor.layout is not torch.sparse_coo:
            raise _Refusal(TypeError, f"has the layout {tensor.layout}; send .to_sparse_coo() or .to_dense()")
        flags |= fmt.COALESCED if tensor.is_coalesced() else 0
        indices, values = (self._dense(part, 0) for part in sparse_parts(tensor))
        return fmt.SPARSE, tuple(tensor.shape), flags, indices, values

    def _array(self, array: np.ndarray[Any, Any], is_scalar: bool) -> Any:
        try:
            descr = array.dtype.descr if array.dtype.names is not None else array.dtype.str
            sendable = not array.dtype.hasobject and fmt.dtype_from_descr(descr) == array.dtype
        except (TypeError, ValueError):
            sendable = False
        if not sendable:
            raise _Refusal(TypeError, f"is an array of dtype {array.dtype}; send .tolist() or .astype(...)")
        ordered = array if array.flags.c_contiguous else array.copy(order="C")
        self._add(ordered, ordered.ctypes.data, ordered.nbytes)
        return fmt.ARRAY, descr, array.shape, is_scalar

    def _blob(self, value: str | bytes) -> Any:
        data = np.frombuffer(value.encode(errors="surrogatepass") if isinstance(value, str) else value, np.uint8)
        self._add(data, data.ctypes.data, data.nbytes)
        return fmt.TEXT if isinstance(value, str) else fmt.BYTES, data.nbytes

    def _add(self, owner: object, address: int, nbytes: int, flags: int = 0) -> None:
        self._buffers += 1
        self._nbytes += nbytes
        if nbytes and flags & fmt.ON_CUDA:
            offset = fmt.align(self._device_size)
            self._device_parts.append((owner, address, offset, nbytes, bool(flags & fmt.CHANNELS_LAST)))
            self._device_size = offset + nbytes
        elif nbytes:
            offset = fmt.align(self._host_size)
            self._parts.append((owner, address, offset, nbytes, bool(flags & fmt.CHANNELS_LAST)))
            self._host_size = offset + nbytes


def subscript(key: object) -> str:
    """One step of a place in a value, as Python would spell it."""
    text = repr(key)
    return f'["{text[1:-1]}"]' if isinstance(key, str) and '"' not in key else f"[{text}]"


def _cure(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "send a plain tensor, such as value.as_subclass(torch.Tensor) or value.to_local()"
    if isinstance(value, Mapping):
        return "convert it first, as in dict(batch)"
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        return "send its state_dict()"
    if hasattr(value, "__dataclass_fields__"):
        return "send dict(vars(value))"
    if isinstance(value, bytearray | memoryview):
        return "send bytes(value)"
    if isinstance(value, np.ndarray):
        return "send np.asarray(value)"
    for plain in (tuple, str, int, float):
        if isinstance(value, plain):
            return f"send {plain.__name__}(value)"
    if isinstance(value, Iterable):
        return "send list(value)"
    return "convert it to tensors, arrays, numbers, str, bytes or None, in dicts, lists and tuples"
