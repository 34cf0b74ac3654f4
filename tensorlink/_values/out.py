"""Checks that a message fits into `out=`, and that all of that can be written."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import kind_of
from .._torch import has_own_memory
from .._torch.meshes import is_dtensor, local_tensor
from .expect import CONTAINERS, check_alike, is_instance, keyed_like, mismatch, shared_keys
from .extent import Extent, array_fault, extent_of, overlap, tensor_fault
from .layout import TENSOR_TYPES
from .refusals import subscript
from .skeleton import ArraySpec, DenseSpec, Record, SparseSpec, TensorSpec, specs_in
from .windows import window_of

_PLACES_SHOWN = 5


class Leeway(NamedTuple):
    """How `out` may differ from a message."""

    shards: bool = False  # it may have DTensors
    cast: bool = False


STRICT = Leeway()


def address_in(spec: DenseSpec, out: Any) -> int:
    """Where a lone host tensor's bytes go, if `out` is plainly one like it in torch's own memory. Else 0."""
    if type(out) not in TENSOR_TYPES or out.dtype is not spec.dtype or not out.is_cpu:
        return 0
    try:
        address: int = out.data_ptr()
        is_alike = address and out.shape == spec.shape and out.stride() == spec.strides
    except RuntimeError:  # it is sparse, nested or transformed
        return 0
    if not is_alike or out.is_neg() or out.is_conj() or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return 0
    storage = out.untyped_storage()
    start = storage.data_ptr()
    return address if start and address + spec.nbytes <= start + storage.nbytes() and storage.resizable() else 0


def check_out(skeleton: Any, out: Any, leeway: Leeway) -> None:
    """Raise unless `fill` can put the whole message into `out`."""
    by_device: dict[str, dict[Hashable, tuple[Extent, str]]] = defaultdict(dict)
    for target, place in targets_in(skeleton, out, "out", leeway):
        if _has_dense_bytes(target):
            device = "cpu" if isinstance(target, np.ndarray) else str(target.device)
            by_device[device][identity(target)] = extent_of(target), place
    for targets in by_device.values():
        extents, places = zip(*targets.values(), strict=True)
        if guilty := [places[index] for index in overlap(extents)[:_PLACES_SHOWN]]:
            why = "they share memory" if guilty[1:] else "it is expanded, or its elements share memory"
            raise MismatchError(f"{' and '.join(guilty)} cannot be written in place: {why}")


def targets_in(skeleton: Any, out: Any, place: str, leeway: Leeway) -> Iterator[tuple[Any, str]]:
    """The memory that each buffer goes to, with its place in `out`. Raises `MismatchError` at one that has none."""
    skeleton = keyed_like(skeleton, out)
    if is_open(skeleton, out):
        yield from targets_in(skeleton.contents, _contents(skeleton, out, place), place, leeway)
    elif isinstance(skeleton, CONTAINERS):
        for key in shared_keys(skeleton, out, place):
            yield from targets_in(skeleton[key], out[key], place + subscript(key), leeway)
    elif is_buffer(skeleton):
        yield _target(skeleton, out, place, leeway), place
    elif isinstance(out, (*CONTAINERS, torch.Tensor, np.ndarray)) and not _is_replaced(skeleton, out):
        raise mismatch(skeleton, out, place)


def _target(spec: Any, out: Any, place: str, leeway: Leeway) -> Any:
    target = out
    if is_dtensor(out):
        if not leeway.shards:
            raise MismatchError(
                f"{place} is a DTensor, which only latest() can fill. Have the sender publish() the value, or receive "
                "the message without out="
            )
        try:
            window_of(out)
        except ValueError as error:
            raise MismatchError(f"{place} {error}") from None
        target = local_tensor(out)
    if isinstance(target, torch.Tensor) and (
        torch.nn.parameter.is_lazy(target) or target.is_nested or not has_own_memory(target)
    ):
        raise MismatchError(
            f"{place} cannot be written in place: it is a {type(target).__name__} with no plain memory of its own. "
            "Receive the message without out="
        )
    check_alike(spec, out, place, leeway.cast)
    if isinstance(target, torch.Tensor) and target.is_sparse != isinstance(spec, SparseSpec):
        raise mismatch(spec, out, place)
    if fault := _fault(spec, target):
        raise MismatchError(f"{place} cannot be written in place: it {fault}")
    return target


def _contents(record: Record, out: Any, place: str) -> Any:
    """An object's contents. Plain containers may stand in for it."""
    if not is_instance(out, record):
        if kind_of(type(out)) is not None:
            raise mismatch(record, out, place)
        return out
    try:
        return record.kind.open(out)[0]
    except Exception as error:
        raise MismatchError(f"{place} cannot be written in place: {error!r:.200}") from error


def is_open(skeleton: Any, out: Any) -> bool:
    """Whether it is an object whose contents are filled one by one."""
    return isinstance(skeleton, Record) and not skeleton.kind.is_atomic and not _is_another_tally(skeleton, out)


def _is_another_tally(skeleton: Any, out: Any) -> bool:
    """The keys of a `Counter` or a `defaultdict` are data, so one of plain data is replaced when they change."""
    return (
        isinstance(out, Counter | defaultdict)
        and isinstance(skeleton, Record)
        and is_instance(out, skeleton)
        and not any(map(is_buffer, specs_in(skeleton)))
        and not _fits(skeleton.contents, out)
    )


def _fits(skeleton: Any, out: Any) -> bool:
    try:
        list(targets_in(skeleton, out, "out", STRICT))
    except MismatchError:
        return False
    return True


def _is_replaced(skeleton: Any, out: Any) -> bool:
    """Whether a container counts as plain data: a tally, a `torch.Size`, or a tuple that stands in for one."""
    kind = skeleton.kind if isinstance(skeleton, Record) else kind_of(type(out))
    return (isinstance(out, tuple) and kind is not None and kind.is_atomic) or _is_another_tally(skeleton, out)


def _fault(spec: Any, out: Any) -> str | None:
    if isinstance(out, np.ndarray):
        if not out.flags.writeable:
            return "is read-only"
        return array_fault(out, writing=True) if out.nbytes else None
    if out.is_meta:
        return "is on the meta device"
    if out.is_inference() and not torch.is_inference_mode_enabled():
        return "is read-only outside inference mode"
    if isinstance(spec, SparseSpec):
        dimensions = spec.indices.shape[0]
        return None if out.sparse_dim() == dimensions else f"has {out.sparse_dim()} sparse dimensions, not {dimensions}"
    if out.layout is not torch.strided:
        return f"has the layout {out.layout}"
    return tensor_fault(out, writing=True) if out.numel() else None


def is_buffer(skeleton: Any) -> bool:
    return isinstance(skeleton, TensorSpec) or (isinstance(skeleton, ArraySpec) and not skeleton.is_scalar)


def _has_dense_bytes(target: Any) -> bool:
    return not getattr(target, "is_sparse", False) and bool(target.nbytes)


def identity(target: Any) -> Hashable:
    """The same for tied weights, which are the same elements under two names."""
    if not _has_dense_bytes(target):
        return id(target)
    if isinstance(target, np.ndarray):
        return target.ctypes.data, target.shape, target.strides, target.dtype
    reading = target.dtype, target.is_conj(), target.is_neg()
    return target.data_ptr(), target.shape, target.stride(), reading, target.device
