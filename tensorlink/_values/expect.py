"""Compares a message with what its receiver expects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .encode import subscript
from .layout import ArraySpec, BlobSpec, Layout, SparseSpec, TensorSpec, rebuild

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


def gradients_in(answer: Any, layout: Layout) -> list[torch.Tensor | None]:
    """Pick from a hand-made answer, shaped like the message, the gradient of each trainable tensor."""
    found = dict(_gradients(layout.skeleton, answer, "the gradient"))
    return [found.get(spec) for spec in layout.trainable]


def mirror(gradients: list[torch.Tensor | None], layout: Layout) -> Any:
    """The inverse: gradients in the shape of the message, with None for the other buffers."""
    return rebuild(layout.skeleton, dict(zip(layout.trainable, gradients, strict=True)).get)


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
    if isinstance(thing, CONTAINERS):
        return f"a {type(thing).__name__} of {len(thing)}"
    return "None" if thing is None else f"a {type(thing).__name__}"


def _gradients(skeleton: Any, answer: Any, place: str) -> Iterator[tuple[TensorSpec, torch.Tensor]]:
    if answer is None or not _has_trainable(skeleton):
        return
    if isinstance(skeleton, TensorSpec):
        check_alike(skeleton, answer, place)
        yield skeleton, answer
        return
    if isinstance(skeleton, dict) and isinstance(answer, dict):
        # Entries that expect no gradient, such as a mask, may be left out.
        answer = {key: None for key, item in skeleton.items() if not _has_trainable(item)} | answer
    for key in shared_keys(skeleton, answer, place):
        yield from _gradients(skeleton[key], answer[key], place + subscript(key))


def _has_trainable(skeleton: Any) -> bool:
    if isinstance(skeleton, CONTAINERS):
        return any(map(_has_trainable, skeleton.values() if isinstance(skeleton, dict) else skeleton))
    return isinstance(skeleton, TensorSpec) and skeleton.requires_grad


def shared_keys(skeleton: Any, other: Any, place: str) -> Any:
    if isinstance(skeleton, dict) and isinstance(other, dict):
        if skeleton.keys() != other.keys():
            missing = [key for key in skeleton if key not in other][:_NAMES_SHOWN]
            extra = [key for key in other if key not in skeleton][:_NAMES_SHOWN]
            raise MismatchError(f"{place} lacks the message's keys {missing} and has the extra keys {extra}")
        return skeleton.keys()
    if isinstance(skeleton, dict) or not isinstance(other, list | tuple) or len(skeleton) != len(other):
        raise mismatch(skeleton, other, place)
    return range(len(skeleton))


def check_alike(spec: TensorSpec | ArraySpec, other: Any, place: str) -> None:
    kind = torch.Tensor if isinstance(spec, TensorSpec) else np.ndarray
    if not isinstance(other, kind) or other.dtype != spec.dtype or tuple(other.shape) != spec.shape:
        raise mismatch(spec, other, place)


def mismatch(skeleton: Any, other: Any, place: str) -> MismatchError:
    return MismatchError(f"{place} is {describe(other)}, but the message has {describe(skeleton)}")
