"""Checks `out=` against a message, and fills it completely or not at all."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .._torch import has_own_memory, plainly, sparse_parts
from .capture import as_integers
from .decode import Decoder
from .encode import subscript
from .expect import CONTAINERS, check_alike, mismatch, shared_keys
from .extent import Extent, array_fault, extent_of, overlap, tensor_fault
from .layout import TENSOR_TYPES, ArraySpec, SparseSpec, TensorSpec, rebuild

_PLACES_SHOWN = 5


def check_out(skeleton: Any, out: Any) -> None:
    """Raise unless `fill` can put the whole message into `out`."""
    by_device: dict[str, dict[Hashable, tuple[Extent, str]]] = defaultdict(dict)
    for target, place in _targets(skeleton, out, "out"):
        if _has_dense_bytes(target):
            device = "cpu" if isinstance(target, np.ndarray) else str(target.device)
            by_device[device][_identity(target)] = extent_of(target), place
    for targets in by_device.values():
        extents, places = zip(*targets.values(), strict=True)
        if guilty := [places[index] for index in overlap(extents)[:_PLACES_SHOWN]]:
            why = "they share memory" if guilty[1:] else "it is expanded, or its elements share memory"
            raise MismatchError(f"{' and '.join(guilty)} cannot be written in place: {why}")


def fill(skeleton: Any, out: Any, decoder: Decoder) -> Any:
    """Copy buffers into an `out` that has been checked, and replace its plain data.

    A tuple whose items change is made anew. Raises `MismatchError`, with `out` untouched, for what only the data or an
    attempt can show: different values for one place, and a container that refuses a new item.
    """
    plan = _Plan(decoder)
    result = plainly(plan.add, skeleton, out, "out")
    plainly(plan.carry_out)
    return result


class _Plan:
    """Everything that may fail is done before the first write."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._copies: dict[Hashable, tuple[Any, Any]] = {}  # a source and its target
        self._items: dict[Hashable, tuple[Any, Any, Any, Any, str]] = {}  # a container, a key, old, new and the place

    def add(self, skeleton: Any, out: Any, place: str) -> Any:
        """What will stand where `out` does."""
        if isinstance(out, tuple):
            items = [self.add(skeleton[index], item, place + subscript(index)) for index, item in enumerate(out)]
            return out if all(new is old for new, old in zip(items, out, strict=True)) else tuple(items)
        if isinstance(skeleton, CONTAINERS):
            for key in skeleton if isinstance(skeleton, dict) else range(len(skeleton)):
                self._add_item(skeleton[key], out, key, place + subscript(key))
        elif _is_buffer(skeleton):
            decoder = self._decoder
            source = decoder.tensor(skeleton, None) if isinstance(skeleton, TensorSpec) else decoder.leaf(skeleton)
            is_subclass = isinstance(out, torch.Tensor) and type(out) not in TENSOR_TYPES and not out.is_sparse
            target = torch.Tensor.as_subclass(out, torch.Tensor) if is_subclass else out  # whose copy_ cannot refuse
            _require_same(self._copies.setdefault(_identity(target), (source, target))[0], source, place)
        else:
            value = rebuild(skeleton, self._decoder.leaf)
            return out if _is_same(value, out) else value
        return out

    def carry_out(self) -> None:
        try:
            self._replace_items()
        except BaseException:
            for container, key, old, _, _ in self._items.values():
                if container[key] is not old:
                    container[key] = old
            raise
        copies = list(self._copies.values())
        try:
            self._copy(copies)
        except BaseException:  # an interruption: there is no way back, so finish first
            self._copy(copies)
            raise

    def _add_item(self, skeleton: Any, container: Any, key: Any, place: str) -> None:
        old = container[key]
        new = self.add(skeleton, old, place)
        _require_same(self._items.setdefault((id(container), key), (container, key, old, new, place))[3], new, place)

    def _replace_items(self) -> None:
        for container, key, old, new, place in self._items.values():
            if new is not old:
                try:
                    container[key] = new
                except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
                    raise MismatchError(f"{place} cannot be replaced: {error!r:.200}") from None

    def _copy(self, copies: list[tuple[Any, Any]]) -> None:
        while copies:
            source, target = copies[-1]
            if isinstance(target, np.ndarray):
                np.asarray(target)[...] = source
                if isinstance(target, np.ma.MaskedArray) and np.ma.is_masked(target):
                    target[...] = source  # which unmasks it
            else:
                self._decoder.copy_into(source, target)
            copies.pop()


def _targets(skeleton: Any, out: Any, place: str) -> Iterator[tuple[Any, str]]:
    if isinstance(skeleton, CONTAINERS):
        for key in shared_keys(skeleton, out, place):
            yield from _targets(skeleton[key], out[key], place + subscript(key))
    elif _is_buffer(skeleton):
        if isinstance(out, torch.Tensor) and (
            torch.nn.parameter.is_lazy(out) or out.is_nested or not has_own_memory(out)
        ):
            raise MismatchError(
                f"{place} cannot be written in place: it is a {type(out).__name__} with no plain memory of its own. "
                "Receive the message without out="
            )
        check_alike(skeleton, out, place)
        if isinstance(out, torch.Tensor) and out.is_sparse != isinstance(skeleton, SparseSpec):
            raise mismatch(skeleton, out, place)
        if fault := _fault(skeleton, out):
            raise MismatchError(f"{place} cannot be written in place: it {fault}")
        yield out, place
    elif isinstance(out, (*CONTAINERS, torch.Tensor, np.ndarray)):
        raise mismatch(skeleton, out, place)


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


def _is_buffer(skeleton: Any) -> bool:
    return isinstance(skeleton, TensorSpec) or (isinstance(skeleton, ArraySpec) and not skeleton.is_scalar)


def _has_dense_bytes(target: Any) -> bool:
    return not getattr(target, "is_sparse", False) and bool(target.nbytes)


def _identity(target: Any) -> Hashable:
    """The same for tied weights, which are the same elements under two names."""
    if not _has_dense_bytes(target):
        return id(target)
    if isinstance(target, np.ndarray):
        return target.ctypes.data, target.shape, target.strides, target.dtype
    reading = target.dtype, target.is_conj(), target.is_neg()
    return target.data_ptr(), target.shape, target.stride(), reading, target.device


def _require_same(first: Any, second: Any, place: str) -> None:
    if not _is_same(first, second):
        raise MismatchError(f"{place} is tied to an earlier entry, but the message has different values for the two")


def _is_same(one: Any, other: Any) -> bool:
    """Bit for bit: equal floats may differ, as 0.0 and -0.0 do, and a NaN differs from itself."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        if one.is_sparse:
            return _is_same(sparse_parts(one), sparse_parts(other))
        return torch.equal(as_integers(one), as_integers(other).to(one.device))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, np.ndarray | np.generic | float):
        one, other = np.asarray(one), np.asarray(other)
        return bool(one.dtype == other.dtype and one.tobytes() == other.tobytes())
    return bool(one == other)
