"""Builds a value from a layout and a payload."""

import copy
import struct
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from .._base.limits import INLINE_BYTES
from .._memory.copying import TWO_CORES_FROM_BYTES, copy_on_two_cores
from .._memory.mapping import MEMORY
from .._memory.payload import DevicePart, Payload
from .._torch import plainly
from .capture import as_integers
from .device import Gpu
from .extent import Array
from .layout import NUMBER_BYTES, TENSOR_TYPES, Layout
from .skeleton import (
    ArraySpec,
    BlobSpec,
    CopySpec,
    DenseSpec,
    NumberSpec,
    PackedSpec,
    SparseSpec,
    TensorSpec,
    as_object,
    as_plain,
    rebuild,
)
from .windows import Window

CPU = torch.device("cpu")

Blank = tuple[torch.Tensor, int]  # an unfilled tensor and its address

_TEMPLATES_KEPT = 128
_templates: dict[object, torch.Tensor] = {}


def host_tensor(spec: DenseSpec, payload: Payload) -> torch.Tensor:
    """A large tensor lies on its message's block. A small one is copied out, so that keeping it keeps no more."""
    start, size = spec.offset, spec.nbytes
    if not size:
        return _empty(spec)
    if size > INLINE_BYTES and (buffer := payload.buffer(start, start + size)) is not None:
        # A storage of its own exact size, so that torch.save of one tensor does not write the others.
        flat = torch.frombuffer(buffer, dtype=spec.dtype, count=spec.count, offset=start)
        return flat if len(spec.shape) == 1 else flat.as_strided_(spec.shape, spec.strides)
    tensor, address = new_tensor(spec)
    MEMORY[address : address + size] = payload.read(start, start + size)
    return tensor


def new_tensor(spec: DenseSpec) -> Blank:
    template = spec.template
    if template is None:
        template = spec.template = plainly(_template, spec)
    tensor = torch.empty_like(template)  # half the cost of spelling it out
    try:
        address = tensor.data_ptr() if type(tensor) is torch.Tensor else 0
    except RuntimeError:
        address = 0
    if not address:  # the caller is in a mode or a transform whose tensors have no memory
        tensor = plainly(_empty, spec)
        address = tensor.data_ptr()
    return tensor, address


def _template(spec: DenseSpec) -> torch.Tensor:
    """Shared between layouts, since a text beside a tensor can make each message's layout a new one."""
    key = spec.dtype, spec.shape, spec.strides
    template = _templates.get(key)
    if template is None:
        if len(_templates) >= _TEMPLATES_KEPT:
            _templates.clear()
        template = _empty(spec)
        template.untyped_storage().resize_(0)  # only its form is used, and each link keeps hundreds of layouts
        _templates[key] = template
    return template


def _empty(spec: DenseSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=CPU)


class Pending(ABC):
    """Elements for a tensor of `out`, which do not lie in one piece."""

    @abstractmethod
    def write(self, out: torch.Tensor) -> None: ...


class Decoder:
    """Makes the leaves of one message. Large ones on a block are made in place.

    A target of None leaves a tensor where it has arrived. With `plain`, objects become dicts and tuples.
    """

    __slots__ = ("_payload", "_cuda", "_cpu_target", "_cuda_target", "make")

    def __init__(
        self,
        payload: Payload,
        cuda: Gpu | None = None,
        cpu_target: torch.device | None = None,
        cuda_target: torch.device | None = None,
        plain: bool = False,
    ) -> None:
        self.make = as_plain if plain else as_object
        self._payload = payload
        self._cuda = cuda
        self._cpu_target = cpu_target
        self._cuda_target = cuda_target

    def value(self, layout: Layout, made: dict[TensorSpec, Any] | None = None) -> Any:
        """The whole value, with the leaves in `made` taken from there. Only building an object can fail."""
        if not made and type(layout.skeleton) is DenseSpec:
            return self.leaf(layout.skeleton)
        if not made and not layout.has_repeats:
            return rebuild(layout.skeleton, self.leaf, self.make)
        leaves = dict(made or {})

        def leaf_once(spec: Any) -> Any:
            if spec not in leaves:
                leaves[spec] = self.leaf(spec)
            return leaves[spec]

        return rebuild(layout.skeleton, leaf_once, self.make)

    def leaf(self, spec: Any) -> Any:
        kind = type(spec)
        if kind is DenseSpec and not spec.on_cuda and self._cpu_target is None:
            return host_tensor(spec, self._payload)
        if kind is NumberSpec:
            return struct.unpack(
                "<q" if spec.is_int else "<d", self._payload.read(spec.offset, spec.offset + NUMBER_BYTES)
            )[0]
        if isinstance(spec, TensorSpec):
            return self.tensor(spec, self._cuda_target if spec.on_cuda else self._cpu_target)
        return self._array(spec) if kind is ArraySpec else self._blob(spec)

    def copy_of_leaf(self, spec: Any) -> Any:
        """One that does not lie on the payload."""
        leaf = self.leaf(spec)
        return self._finished(leaf.clone()) if isinstance(leaf, torch.Tensor) else copy.copy(leaf)

    def tensor(self, spec: Any, target: torch.device | None) -> torch.Tensor:
        return plainly(self._tensor, spec, target)

    def pending(self, spec: Any, window: Window, dtype: torch.dtype) -> Pending | None:
        """Those of a window, if they have come by themselves. `dtype` is that of their target."""
        return None

    def copy_into(self, source: torch.Tensor | Pending, out: torch.Tensor) -> None:
        if isinstance(source, Pending):
            source.write(out)
        else:
            copy_elements(source, out)
        self._finished(out)

    def _tensor(self, spec: Any, target: torch.device | None) -> torch.Tensor:
        if type(spec) is CopySpec:
            return self._finished(_copy_of(spec, self._tensor(spec.source, target)))
        if type(spec) is PackedSpec:
            return self._unpacked(spec, target)
        if type(spec) is SparseSpec:
            return self._sparse(spec, target)
        if spec.on_cuda and self._payload.device is not None and spec.nbytes:
            return self._from_device(spec, self._payload.device, target)
        return self._moved(host_tensor(spec, self._payload), target)

    def _moved(self, tensor: torch.Tensor, target: torch.device | None) -> torch.Tensor:
        if target is None or target == CPU:
            return tensor
        return tensor.to(target) if self._cuda is None else self._cuda.deliver(tensor, target, copy=False)

    def _unpacked(self, spec: PackedSpec, target: torch.device | None) -> torch.Tensor:
        """On a GPU if that is the target, so that the smaller form crosses the bus."""
        place = target if target is None or target.type == "cuda" else CPU
        tensor = self._finished(_unpack(spec, self._tensor(spec.packed, place)))
        return tensor if place == target else tensor.to(target)

    def _finished(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda and self._cuda is not None:
            self._cuda.finish(tensor)
        return tensor

    def _from_device(self, spec: DenseSpec, part: DevicePart, target: torch.device | None) -> torch.Tensor:
        assert self._cuda is not None
        start = spec.offset - part.start
        shares_buffer = spec.nbytes < part.size
        raw = part.buffer[start : start + spec.nbytes] if shares_buffer else part.buffer
        raw = self._cuda.deliver(raw, target or raw.device, copy=shares_buffer and target is not None)
        tensor = torch.empty(0, dtype=spec.dtype, device=raw.device)
        return tensor.set_(raw.untyped_storage(), raw.storage_offset() // spec.dtype.itemsize, spec.shape, spec.strides)

    def _sparse(self, spec: SparseSpec, target: torch.device | None) -> torch.Tensor:
        values = self._tensor(spec.values, target)
        return torch.sparse_coo_tensor(
            self._tensor(spec.indices, values.device),
            values,
            spec.shape,
            device=values.device,
            is_coalesced=spec.coalesced,
            check_invariants=not values.is_meta,  # an index out of range would write out of bounds
        )

    def _array(self, spec: ArraySpec) -> Any:
        array: Array
        if spec.nbytes:
            raw = DenseSpec(torch.uint8, (spec.nbytes,), False, False, (1,), spec.nbytes, spec.offset, spec.nbytes)
            data = plainly(lambda: host_tensor(raw, self._payload).numpy())
            array = data.view(spec.dtype).reshape(spec.shape)
        else:
            array = np.ndarray(spec.shape, spec.dtype)
        return array[()] if spec.is_scalar else array

    def _blob(self, spec: BlobSpec) -> str | bytes:
        data = bytes(self._payload.read(spec.offset, spec.offset + spec.nbytes))
        return data.decode(errors="surrogatepass") if spec.is_text else data


def copy_elements(source: torch.Tensor, out: torch.Tensor) -> None:
    """Bit for bit, unless their dtypes differ."""
    if _needs_a_second_core(source, out):
        copy_on_two_cores([(out.data_ptr(), source.data_ptr(), source.nbytes)], (source, out))
        torch.autograd.graph.increment_version(out)
    elif out.is_sparse:
        _copy_sparse(source, out)
    elif (
        out.is_neg() or out.is_complex() or (out.is_floating_point() and out.itemsize > 1) or out.dtype != source.dtype
    ):
        out.detach().copy_(source)
    else:
        as_integers(out.detach()).copy_(as_integers(source))


def _unpack(spec: PackedSpec, packed: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=packed.device)
    spec.codec.unpack(packed, tensor.as_strided((tensor.numel(),), (1,)))
    return tensor


def _copy_of(spec: CopySpec, source: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=source.device)
    as_integers(tensor).copy_(as_integers(source).as_strided(spec.shape, spec.source_strides))
    return tensor


def _copy_sparse(source: torch.Tensor, out: torch.Tensor) -> None:
    was_enabled = torch.is_grad_enabled()
    try:
        with torch.no_grad():
            out.copy_(source)
    except BaseException:
        torch.set_grad_enabled(was_enabled)  # it may have struck as the mode was to be restored
        raise


def _needs_a_second_core(source: torch.Tensor, out: torch.Tensor) -> bool:
    """Whether the copy is large, plain, and one that torch would make on one thread, as under torchrun."""
    return (
        not source.is_sparse
        and source.nbytes >= TWO_CORES_FROM_BYTES
        and torch.get_num_threads() == 1
        and type(out) in TENSOR_TYPES
        and source.is_cpu
        and out.is_cpu
        and (out.dtype, out.stride()) == (source.dtype, source.stride())
        and sum((length - 1) * step for length, step in zip(out.shape, out.stride(), strict=True)) < out.numel()
        and not (out.is_conj() or out.is_neg())
    )
