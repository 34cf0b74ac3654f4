"""Fills an `out=` that has been checked, completely or not at all."""

import operator
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import Kind, Setter, kind_of
from .._torch import plainly, sparse_parts
from .._torch.meshes import is_dtensor, local_tensor
from .capture import as_integers
from .decode import Decoder, Pending, copy_elements
from .expect import CONTAINERS, is_instance, keyed_like
from .layout import TENSOR_TYPES
from .out import Leeway, identity, is_buffer, is_open, targets_in
from .refusals import subscript
from .skeleton import CopySpec, Record, TensorSpec, as_object, rebuild
from .windows import cut_out, window_of

_CHECKED = Leeway(shards=True, cast=True)  # whatever the check has let through


def fill(skeleton: Any, out: Any, decoder: Decoder) -> Any:
    """Copy buffers into an `out` that has been checked, and replace its plain data.

    A tuple, or an object that cannot be changed, is made anew if its plain data differs. Raises `MismatchError`, with
    `out` untouched, for what only the data or an attempt can show: different values for one place, and a container
    that refuses a new item.
    """
    filling = _Filling(decoder)
    result = plainly(filling.add, skeleton, out, "out")
    plainly(filling.carry_out)
    return result


def rehearse(skeleton: Any, out: Any, decoder: Decoder) -> None:
    """Raise what `fill` would for different values in one place, and write nothing."""
    plainly(_Filling(decoder).add, skeleton, out, "out")


class _Assignment(NamedTuple):
    assign: Setter
    container: Any
    key: Any
    old: Any
    new: Any
    place: str


class _Filling:
    """Everything that may fail is done before the first write."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._sources: dict[Any, Any] = {}  # by spec
        self._shards: dict[Hashable, torch.Tensor] = {}  # of those, by source and window
        self._filled: list[tuple[Any, Any]] = []  # a spec and its part of `out`, in order
        self._kept: dict[Any, Any] = {}  # by spec
        self._dtensors: list[torch.Tensor] = []
        self._copies: dict[Hashable, tuple[Any, Any]] = {}  # a source and its target
        self._items: dict[Hashable, _Assignment] = {}  # whether they change or not
        self._changes: list[_Assignment] = []
        self._objects: list[tuple[Kind, Any, Any]] = []  # those that stay, each with the message's context

    def add(self, skeleton: Any, out: Any, place: str) -> Any:
        """What will stand where `out` does."""
        skeleton = keyed_like(skeleton, out)
        if is_open(skeleton, out):
            if is_instance(out, skeleton):
                return self._add_object(skeleton, out, place)
            return self.add(skeleton.contents, out, place)
        if isinstance(skeleton, CONTAINERS) and isinstance(out, tuple):
            items = [self.add(skeleton[index], item, place + subscript(index)) for index, item in enumerate(out)]
            return out if all(new is old for new, old in zip(items, out, strict=True)) else tuple(items)
        if isinstance(skeleton, CONTAINERS):
            self._add_items(skeleton, out, out, operator.setitem, place)
        elif is_buffer(skeleton):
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
            self._kept[spec] = self._decoder.copy_of_leaf(spec)
        return self._kept[spec]

    def _add_buffer(self, spec: Any, out: Any, place: str) -> None:
        self._filled.append((spec, out))
        source = self._elements(spec, out) if isinstance(out, torch.Tensor) else self._source(spec)
        if is_dtensor(out):
            self._dtensors.append(out)
            out = local_tensor(out)
        is_subclass = isinstance(out, torch.Tensor) and type(out) not in TENSOR_TYPES and not out.is_sparse
        target = torch.Tensor.as_subclass(out, torch.Tensor) if is_subclass else out  # whose copy_ cannot refuse
        first = self._copies.setdefault(identity(target), (source, target))[0]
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
        held = targets_in(record.contents, record.kind.open(result)[0], place, _CHECKED)
        if not all(identity(target) in self._copies for target, _ in held):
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
            change = _Assignment(assign, container, key, old, self.add(skeleton[key], old, here), here)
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
