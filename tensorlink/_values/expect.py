"""Compares a message with what its receiver expects."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import is_named, kind_of
from .layout import Layout
from .skeleton import (
    ArraySpec,
    BlobSpec,
    Keyed,
    NumberSpec,
    Record,
    SparseSpec,
    TensorSpec,
    as_object,
    as_plain,
    find_class,
    with_keys,
)

CONTAINERS = (dict, list, tuple)
_NAMES_SHOWN = 5


def check_tensor(skeleton: Any, shape: tuple[int, ...] | None, dtype: Any) -> None:
    is_array = isinstance(skeleton, ArraySpec) and not isinstance(dtype, torch.dtype)
    if not (
        (is_array or isinstance(skeleton, TensorSpec))
        and (shape is None or shape == skeleton.shape)
        and (dtype is None or dtype == skeleton.dtype)
    ):
        stated = [f"dtype {dtype}"] * (dtype is not None) + [f"shape {shape}"] * (shape is not None)
        raise MismatchError(f"expected {' and '.join(stated)}, but the message is {describe(skeleton)}")


def check_classes(layout: Layout) -> None:
    for record in layout.records.values():
        find_class(record)


def describe(thing: Any) -> str:
    """A leaf or container, of a skeleton or of a value."""
    if isinstance(thing, torch.Tensor) and (thing.is_nested or torch.nn.parameter.is_lazy(thing)):
        return "a tensor without a shape"
    if isinstance(thing, TensorSpec | torch.Tensor):
        sparse = isinstance(thing, SparseSpec) or getattr(thing, "is_sparse", False)
        return f"a {'sparse ' * sparse}{thing.dtype} tensor of shape {tuple(thing.shape)}"
    if isinstance(thing, ArraySpec | np.ndarray):
        return f"a numpy {thing.dtype} array of shape {thing.shape}"
    if isinstance(thing, BlobSpec):
        return "a str" if thing.is_text else "a bytes"
    if isinstance(thing, NumberSpec):
        return describe(0 if thing.is_int else 0.0)
    if isinstance(thing, Record):
        return f"a {thing.name}"
    if isinstance(thing, Keyed):
        return describe(thing.items)
    if isinstance(thing, CONTAINERS):
        return f"a {type(thing).__name__} of {len(thing)}"
    return "None" if thing is None else f"a {type(thing).__name__}"


def is_instance(value: Any, record: Record) -> bool:
    return is_named(type(value), record.name) and kind_of(type(value)) is record.kind


def keyed_like(skeleton: Any, other: Any) -> Any:
    """A dict's skeleton under keys that are objects, or plain if those of `other` are. Any other stays as it is."""
    if not isinstance(skeleton, Keyed):
        return skeleton
    plain = with_keys(skeleton, as_plain)
    with contextlib.suppress(MismatchError):
        items = with_keys(skeleton, as_object)
        if items and not (
            plain and isinstance(other, Mapping) and set(other) <= set(plain) and set(other) - set(items)
        ):
            return items
    return plain or skeleton.items


def shared_keys(skeleton: Any, other: Any, place: str) -> Any:
    if isinstance(skeleton, dict) and isinstance(other, Mapping):
        if skeleton.keys() != (theirs := dict.fromkeys(other.keys())).keys():
            missing = [key for key in skeleton if key not in theirs][:_NAMES_SHOWN]
            extra = [key for key in theirs if key not in skeleton][:_NAMES_SHOWN]
            raise MismatchError(f"{place} lacks the message's keys {missing} and has the extra keys {extra}")
        return skeleton.keys()
    if isinstance(skeleton, dict) or not isinstance(other, list | tuple) or len(skeleton) != len(other):
        raise mismatch(skeleton, other, place)
    return range(len(skeleton))


def check_alike(spec: TensorSpec | ArraySpec, other: Any, place: str, cast: bool = False) -> None:
    """With `cast`, any floating-point dtype is like any other."""
    kind = torch.Tensor if isinstance(spec, TensorSpec) else np.ndarray
    if not isinstance(other, kind) or tuple(other.shape) != spec.shape:
        raise mismatch(spec, other, place)
    if other.dtype != spec.dtype and not (cast and _is_float(other.dtype) and _is_float(spec.dtype)):
        raise mismatch(spec, other, place)


def _is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating_point if isinstance(dtype, torch.dtype) else dtype.kind == "f")


def mismatch(skeleton: Any, other: Any, place: str) -> MismatchError:
    return MismatchError(f"{place} is {describe(other)}, but the message has {describe(skeleton)}")
