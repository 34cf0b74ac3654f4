"""Checks `out=` against a message, and fills it completely or not at all."""

import copy
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import Kind, Setter, kind_of
from .._torch import has_own_memory, plainly, sparse_parts
from .._torch.meshes import is_dtensor, local_tensor
from .capture import as_integers
from .decode import Decoder, Pending, copy_elements
from .expect import CONTAINERS, check_alike, is_instance, keyed_like, mismatch, shared_keys
from .extent import Extent, array_fault, extent_of, overlap, tensor_fault
from .layout import TENSOR_TYPES
from .refusals import subscript
from .skeleton import ArraySpec, CopySpec, DenseSpec, Record, SparseSpec, TensorSpec, as_object, rebuild, specs_in
from .windows import cut_out, window_of

_PLACES_SHOWN = 5


class Leeway(NamedTuple):
    """How `out` may differ from a message."""

    shards: bool = False  # it may have DTensors
    cast: bool = False


STRICT, _CHECKED = Leeway(), Leeway(True, True)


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
    for target, place in _targets(skeleton, out, "out", leeway):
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

    A tuple, or an object that cannot be changed, is made anew if its plain data differs. Raises `MismatchError`, with
    `out` untouched, for what only the data or an attempt can show: different values for one place, and a container
    that refuses a new item.
    """
    plan = _Plan(decoder)
    result = plainly(plan.add, skeleton, out, "out")
    plainly(plan.carry_out)
    return result


def rehearse(skeleton: Any, out: Any, decoder: Decoder) -> None:
    """Raise what `fill` would for different values in one place, and write nothing."""
    plainly(_Plan(decoder).add, skeleton, out, "out")


class _Change(NamedTuple):
    assign: Setter
    container: Any
    key: Any
    old: Any
    new: Any
    place: str


class _Plan:
    """Everything that may fail is done before the first write."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._sources: dict[Any, Any] = {}  # by spec
        self._shards: dict[Hashable, torch.Tensor] = {}  # of those, by source and window
        self._filled: list[tuple[Any, Any]] = []  # a spec and its part of `out`, in order
        self._kept: dict[Any, Any] = {}  # by spec
        self._dtensors: list[torch.Tensor] = []
        self._copies: dict[Hashable, tuple[Any, Any]] = {}  # a source and its target
        self._items: dict[Hashable, _Change] = {}  # whether they change or not
        self._changes: list[_Change] = []
        self._objects: list[tuple[Kind, Any, Any]] = []  # those that stay, each with the message's context

    def add(self, skeleton: Any, out: Any, place: str) -> Any:
        """What will stand where `out` does."""
        skeleton = keyed_like(skeleton, out)
        if _is_open(skeleton, out):
            if is_instance(out, skeleton):
                return self._add_object(skeleton, out, place)
            return self.add(skeleton.contents, out, place)
        if isinstance(skeleton, CONTAINERS) and isinstance(out, tuple):
            items = [self.add(skeleton[index], item, place + subscript(index)) for index, item in enumerate(out)]
            return out if all(new is old for new, old in zip(items, out, strict=True)) else tuple(items)
        if isinstance(skeleton, CONTAINERS):
            self._add_items(skeleton, out, out, operator.setitem, place)
        elif _is_buffer(skeleton):
            self._add_buffer(skeleton, out, place)
        else:
            value = rebuild(skeleton, self._keep, self._decoder.make)
            return out if _is_same(value, out) else value
        return out

    def carry_out(self) -> None:
        self._replace_items()
        copies = list(self._copies.values())
        try:
            self._copy(copies)
        except BaseException:  # an interruption: there is no way back, so finish first
            self._copy(copies)
            raise
        finally:
            if self._dtensors:
                torch.autograd.graph.increment_version(self._dtensors)
            for kind, value, context in self._objects:
                kind.refresh(value, context)

    def _keep(self, spec: Any) -> Any:
        """A leaf that has no place in `out`. It is a copy, since other readers may have the message's memory."""
        if spec not in self._kept:
            leaf = self._decoder.leaf(spec)
            self._kept[spec] = leaf.clone() if isinstance(leaf, torch.Tensor) else copy.copy(leaf)
        return self._kept[spec]

    def _add_buffer(self, spec: Any, out: Any, place: str) -> None:
        self._filled.append((spec, out))
        source = self._elements(spec, out) if isinstance(out, torch.Tensor) else self._source(spec)
        if is_dtensor(out):
            self._dtensors.append(out)
            out = local_tensor(out)
        is_subclass = isinstance(out, torch.Tensor) and type(out) not in TENSOR_TYPES and not out.is_sparse
        target = torch.Tensor.as_subclass(out, torch.Tensor) if is_subclass else out  # whose copy_ cannot refuse
        first = self._copies.setdefault(_identity(target), (source, target))[0]
        if first is not source:
            _require_same(*_comparable(first, source, target), place)

    def _elements(self, spec: Any, out: torch.Tensor) -> torch.Tensor | Pending:
        """Those that `out` is to hold on this rank."""
        window = window_of(out)
        if pending := self._decoder.pending(spec, window, out.dtype):
            return pending
        source: torch.Tensor = self._source(spec)
        if not is_dtensor(out):
            return source
        if (source, window) not in self._shards:
            self._shards[source, window] = cut_out(source, window)
        return self._shards[source, window]

    def _source(self, spec: Any) -> Any:
        """One object for the same elements, so that tied entries need no comparing."""
        if isinstance(spec, CopySpec):
            source = self._source(spec.source)
            is_alike = source.shape == spec.shape and source.stride() == spec.source_strides
            return source if is_alike else source.as_strided(spec.shape, spec.source_strides)
        if spec not in self._sources:
            decoder = self._decoder
            self._sources[spec] = decoder.tensor(spec, None) if isinstance(spec, TensorSpec) else decoder.leaf(spec)
        return self._sources[spec]

    def _add_object(self, record: Record, out: Any, place: str) -> Any:
        contents, context = record.kind.open(out)
        if assign := record.kind.setter(type(out)):
            self._add_items(keyed_like(record.contents, contents), out, contents, assign, place)
            self._objects.append((record.kind, out, record.context))
            return out
        changes, filled = len(self._changes), len(self._filled)
        is_kept = self.add(record.contents, contents, place) is contents and len(self._changes) == changes
        if is_kept and _is_same(rebuild(record.context, self._keep, as_object), context):
            result = out
        else:
            result = self._remade(record, self._filled[filled:])
        held = _targets(record.contents, record.kind.open(result)[0], place, _CHECKED)
        if not all(_identity(target) in self._copies for target, _ in held):
            raise MismatchError(
                f"{place} cannot be written in place: flattening or unflattening a {record.name} copies its data. "
                "Receive the message without out="
            )
        return result

    def _remade(self, record: Record, filled: list[tuple[Any, Any]]) -> Any:
        """A new object around the same parts of `out`. A repeated tensor may have another in each of its places."""
        parts = defaultdict(list)
        for spec, part in reversed(filled):
            parts[spec].append(part)
        return as_object(record, lambda spec: parts[spec].pop() if parts[spec] else self._keep(spec))

    def _add_items(self, skeleton: Any, container: Any, contents: Any, assign: Setter, place: str) -> None:
        for key in skeleton if isinstance(skeleton, dict) else range(len(skeleton)):
            old, here = contents[key], place + subscript(key)
            change = _Change(assign, container, key, old, self.add(skeleton[key], old, here), here)
            _require_same(self._items.setdefault((id(container), key), change).new, change.new, here)
            if change.new is not old:
                self._changes.append(change)

    def _replace_items(self) -> None:
        begun = []
        try:
            for change in self._changes:
                begun.append(change)
                try:
                    change.assign(change.container, change.key, change.new)
                except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
                    begun.pop()
                    raise MismatchError(f"{change.place} cannot be replaced: {error!r:.200}") from None
        except BaseException:
            for change in begun:
                change.assign(change.container, change.key, change.old)
            raise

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


def _targets(skeleton: Any, out: Any, place: str, leeway: Leeway) -> Iterator[tuple[Any, str]]:
    skeleton = keyed_like(skeleton, out)
    if _is_open(skeleton, out):
        yield from _targets(skeleton.contents, _contents(skeleton, out, place), place, leeway)
    elif isinstance(skeleton, CONTAINERS):
        for key in shared_keys(skeleton, out, place):
            yield from _targets(skeleton[key], out[key], place + subscript(key), leeway)
    elif _is_buffer(skeleton):
        yield _target(skeleton, out, place, leeway), place
    elif isinstance(out, (*CONTAINERS, torch.Tensor, np.ndarray)) and not _is_replaced(skeleton, out):
        raise mismatch(skeleton, out, place)


def _target(spec: Any, out: Any, place: str, leeway: Leeway) -> Any:
    """The memory that a buffer goes to."""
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


def _is_open(skeleton: Any, out: Any) -> bool:
    return isinstance(skeleton, Record) and not skeleton.kind.is_atomic and not _is_another_tally(skeleton, out)


def _is_another_tally(skeleton: Any, out: Any) -> bool:
    """The keys of a `Counter` or a `defaultdict` are data, so one of plain data is replaced when they change."""
    return (
        isinstance(out, Counter | defaultdict)
        and isinstance(skeleton, Record)
        and is_instance(out, skeleton)
        and not any(map(_is_buffer, specs_in(skeleton)))
        and not _fits(skeleton.contents, out)
    )


def _fits(skeleton: Any, out: Any) -> bool:
    try:
        list(_targets(skeleton, out, "out", STRICT))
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


def _comparable(one: Any, other: Any, target: Any) -> tuple[Any, Any]:
    """Two sources, as they are or else as each would leave the target."""
    if not isinstance(one, Pending) and not isinstance(other, Pending):
        return one, other
    results = [target.detach().resolve_conj().resolve_neg().clone() for _ in range(2)]
    for source, result in zip((one, other), results, strict=True):
        source.write(result) if isinstance(source, Pending) else copy_elements(source, result)
    return results[0], results[1]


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
        return one.dtype == other.dtype and torch.equal(as_integers(one), as_integers(other).to(one.device))
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, dict):
        return _is_same(list(one.items()), list(other.items()))
    if kind := kind_of(type(one)):
        return _is_same(kind.open(one), kind.open(other))
    if isinstance(one, np.ndarray | np.generic | float):
        one, other = np.asarray(one), np.asarray(other)
        return bool(one.dtype == other.dtype and one.tobytes() == other.tobytes())
    return bool(one == other)
