"""Compares a message with what its receiver expects."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import is_named, kind_of
from .layout import Layout
from .refusals import subscript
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
    as_record,
    find_class,
    rebuild,
    specs_in,
    with_keys,
)

CONTAINERS = (dict, list, tuple)
_NAMES_SHOWN = 5

Received = Mapping[TensorSpec, torch.Tensor]  # what a manual receive has given for the trainable tensors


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


def gradients_in(answer: Any, layout: Layout, received: Received) -> list[torch.Tensor | None]:
    """Pick from a hand-made answer, shaped like the message, the gradient of each trainable tensor.

    A tensor that the message has in several places gets their sum. But if the receiver has made it require grad,
    autograd has summed them already and gives each place the whole, so equal ones count once.
    """
    terms = _terms(answer, layout, received)
    return [functools.reduce(torch.add, terms[spec]) if spec in terms else None for spec in layout.trainable]


def counts_twice(answer: Any, layout: Layout, received: Received) -> bool:
    """Whether the sum over a tensor's places in a hand-made answer would be too much."""
    try:
        places = list(_gradients(layout.skeleton, answer, ""))
    except MismatchError:
        return False
    return sum(map(len, _terms(answer, layout, received).values())) < len(places)


def mirror(gradients: Sequence[torch.Tensor | None], layout: Layout) -> Any:
    """The inverse: gradients in the shape of the message, with None for the other buffers.

    A repeated tensor has zeros in its later places, so that a backward pass from all of them is right.
    """
    remaining = dict(zip(layout.trainable, gradients, strict=True))

    def take(spec: Any) -> torch.Tensor | None:
        gradient = remaining.get(spec)
        if gradient is not None and layout.has_repeats:
            remaining[spec] = torch.zeros_like(gradient)
        return gradient

    return rebuild(layout.skeleton, take, as_record)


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


def _terms(answer: Any, layout: Layout, received: Received) -> dict[TensorSpec, list[torch.Tensor]]:
    terms: dict[TensorSpec, list[torch.Tensor]] = {}
    for spec, gradient in _gradients(layout.skeleton, answer, "the gradient"):
        earlier, is_whole = terms.setdefault(spec, []), spec in received and received[spec].requires_grad
        if not (is_whole and any(_is_equal(gradient, each) for each in earlier)):
            earlier.append(gradient)
    return terms


def _is_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one is other or torch.equal(one.to_dense(), other.to_dense().to(one.device))


def _gradients(skeleton: Any, answer: Any, place: str) -> Iterator[tuple[TensorSpec, torch.Tensor]]:
    if answer is None or not _has_trainable(skeleton):
        return
    if isinstance(skeleton, TensorSpec):
        check_alike(skeleton, answer, place)
        yield skeleton, answer
        return
    if isinstance(skeleton, Record):
        is_object = is_instance(answer, skeleton)
        skeleton, answer = skeleton.contents, skeleton.kind.open(answer)[0] if is_object else answer
        if is_object and isinstance(skeleton, dict):  # a ModelOutput has no entry for None
            answer = dict.fromkeys(skeleton) | answer
        yield from _gradients(skeleton, answer, place)
        return
    skeleton = keyed_like(skeleton, answer)
    if isinstance(skeleton, dict) and isinstance(answer, Mapping):
        # Entries that expect no gradient, such as a mask, may be left out.
        answer = {key: None for key, item in skeleton.items() if not _has_trainable(item)} | dict(answer.items())
    for key in shared_keys(skeleton, answer, place):
        yield from _gradients(skeleton[key], answer[key], place + subscript(key))


def _has_trainable(skeleton: Any) -> bool:
    return any(isinstance(spec, TensorSpec) and spec.requires_grad for spec in specs_in(skeleton))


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
