"""Takes a value apart, and copies its buffers into a payload."""

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from tensorlink_server.protocol import pack

from .._copying import TWO_CORES_FROM_BYTES, copy_on_two_cores
from .._gpu.cuda import Cuda
from .._memory import Block, Payload, Pool, SplitPayload, view_at
from . import layout as fmt

INLINE_BYTES = 32 << 10  # a payload up to this size travels inside its header's frame

_LONGEST_PLAIN = 4096  # longer strings go in the payload
_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
_SAME_WIDTH_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


# A buffer's owner, its address (0 unless it lies in order in host memory), offset, length and channels_last.
_Part = tuple[Any, int, int, int, bool]


class _Refusal(Exception):
    """Collects the place of the offending leaf as it passes up through the containers."""

    def __init__(self, kind: type[Exception], complaint: str) -> None:
        self.kind = kind
        self.complaint = complaint
        self.place = ""


class Flattened:
    """A value's layout and buffers. The buffers are still the caller's until `capture` copies them."""

    __slots__ = (
        *("layout", "size", "nbytes", "trainable"),
        *("_parts", "_host_size", "_device_parts", "_device_size", "_buffers", "_track_gradients", "_cuda"),
    )

    def __init__(self, value: object, track_gradients: bool = False, cuda: Cuda | None = None) -> None:
        self.nbytes = self._host_size = self._device_size = self._buffers = 0
        self.trainable: list[torch.Tensor] = []
        self._parts: list[_Part] = []
        self._device_parts: list[_Part] = []
        self._track_gradients = track_gradients
        self._cuda = cuda
        if type(value) is torch.Tensor and cuda is None and _is_plain(value):  # the common case: its layout is cached
            flags = fmt.REQUIRES_GRAD if track_gradients and value.requires_grad else 0
            self.layout, size = _plain_layout(value.dtype, value.shape, flags)
            if size:
                self.trainable = [value] if flags else []
                self._parts.append((value, value.data_ptr(), 0, size, False))
                self.size = self.nbytes = self._host_size = size
                return
        try:
            node = self._node(value, 0)
        except _Refusal as refusal:
            raise refusal.kind(f"value{refusal.place:.300} {refusal.complaint}") from None
        self.layout = pack(node)
        self.size = self._host_size + self._device_size
        if (
            self.size > fmt.MAX_PAYLOAD_BYTES
            or self._buffers > fmt.MAX_BUFFERS
            or len(self.layout) > fmt.MAX_LAYOUT_BYTES
        ):
            raise ValueError(
                f"the value has {self._buffers:,} tensors, {self.size:,} bytes in them and {len(self.layout):,} "
                f"bytes of structure and plain data; the limits of one message are {fmt.MAX_BUFFERS:,}, "
                f"{fmt.MAX_PAYLOAD_BYTES:,} and {fmt.MAX_LAYOUT_BYTES:,}. Send it in parts"
            )

    @property
    def is_small(self) -> bool:
        """Whether `capture` takes no time, and nothing from the pool."""
        return self.size <= INLINE_BYTES and not self._device_parts

    def capture(self, pool: Pool) -> Payload:
        """Copy the buffers, once, to where the receiver will use them if the transport allows."""
        host = self._capture_host(pool)
        if self._cuda is None or not self._device_parts:
            return host
        # On the caller's stream, so it follows whatever produced the value and precedes whatever changes it.
        buffer = self._cuda.empty(self._device_size)
        for owner, _, offset, nbytes, channels_last in self._device_parts:
            _copy(owner, buffer[offset : offset + nbytes], channels_last)
        return SplitPayload(host, fmt.align(self._host_size), self._device_size, buffer, self._cuda.mark(buffer))

    def borrow(self) -> memoryview | None:
        """The payload where it lies, if it is one large piece. Valid only until the caller goes on."""
        if self.size > INLINE_BYTES and len(self._parts) == 1 and not self._device_parts and self._parts[0][1]:
            return view_at(self._parts[0][1], self.size)
        return None

    def _capture_host(self, pool: Pool) -> bytes | Block:
        size = self._host_size
        if size > INLINE_BYTES:
            block = pool.allocate(size)
            self._write(block.address, block.buffer)
            return block
        if len(self._parts) == 1 and (address := self._parts[0][1]):
            return ctypes.string_at(address, size)
        if not self._parts:
            return b""
        scratch = torch.zeros(size, dtype=torch.uint8, device="cpu").numpy()
        self._write(scratch.ctypes.data, lambda: scratch)
        return scratch.tobytes()

    def _write(self, destination: int, buffer: Any) -> None:
        for owner, address, offset, nbytes, channels_last in self._parts:
            if address and nbytes >= TWO_CORES_FROM_BYTES:
                copy_on_two_cores(destination + offset, address, nbytes, (owner, buffer))
            elif address:
                ctypes.memmove(destination + offset, address, nbytes)
            else:
                _copy(owner, torch.frombuffer(buffer(), dtype=torch.uint8, count=nbytes, offset=offset), channels_last)

    def _node(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _TENSOR_TYPES:
            flags = 0
            if self._track_gradients and value.requires_grad:
                flags = fmt.REQUIRES_GRAD
                self.trainable.append(value)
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
            return fmt.ORDERED_DICT, items, keys, self._node(getattr(value, "_metadata", None), depth + 1)
        if kind is np.ndarray or kind is np.memmap or isinstance(value, np.generic):
            return self._array(np.asarray(value), isinstance(value, np.generic))
        raise _Refusal(TypeError, f"is a {kind.__qualname__}, which cannot be sent; {_cure(value)}")

    def _children(self, children: Iterable[tuple[Any, Any]], depth: int) -> list[Any]:
        if depth >= fmt.MAX_DEPTH:
            raise _Refusal(ValueError, f"is nested more than {fmt.MAX_DEPTH} deep, or contains itself")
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
        if len(shape) > fmt.MAX_DIMENSIONS:
            raise _Refusal(ValueError, f"has more than {fmt.MAX_DIMENSIONS} dimensions")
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
        indices, values = self._dense(tensor._indices(), 0), self._dense(tensor._values(), 0)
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
        self.nbytes += nbytes
        if nbytes and flags & fmt.ON_CUDA:
            offset = fmt.align(self._device_size)
            self._device_parts.append((owner, address, offset, nbytes, bool(flags & fmt.CHANNELS_LAST)))
            self._device_size = offset + nbytes
        elif nbytes:
            offset = fmt.align(self._host_size)
            self._parts.append((owner, address, offset, nbytes, bool(flags & fmt.CHANNELS_LAST)))
            self._host_size = offset + nbytes


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
    )


@functools.lru_cache(maxsize=256)
def _plain_layout(dtype: torch.dtype, shape: torch.Size, flags: int) -> tuple[bytes, int]:
    """The layout and size of a lone contiguous tensor. The size is 0 if it needs a closer look."""
    size = shape.numel() * dtype.itemsize
    if dtype not in fmt.DTYPE_NAMES or len(shape) > fmt.MAX_DIMENSIONS or size > fmt.MAX_PAYLOAD_BYTES:
        return b"", 0
    return pack((fmt.TENSOR, fmt.DTYPE_NAMES[dtype], tuple(shape), flags)), size


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits, for `copy_`, which has no kernel for some dtypes."""
    return tensor.view(_SAME_WIDTH_INTEGER.get(tensor.element_size(), tensor.dtype))


def _copy(source: torch.Tensor, raw: torch.Tensor, channels_last: bool) -> None:
    source = as_integers(source.detach().resolve_conj().resolve_neg())
    raw.view(source.dtype).as_strided(source.shape, fmt.dense_strides(source.shape, channels_last)).copy_(source)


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
