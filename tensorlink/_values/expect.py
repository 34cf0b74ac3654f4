"""Compares a message with what its receiver expects, and fills `out=`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .decode import Decoder
from .encode import subscript
from .layout import TENSOR_TYPES, ArraySpec, BlobSpec, Layout, SparseSpec, TensorSpec, rebuild

_CONTAINERS = (dict, list, tuple)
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


def check_out(skeleton: Any, out: Any, place: str = "out") -> None:
    """Raise unless `fill` can put the whole message into `out`."""
    if isinstance(skeleton, _CONTAINERS):
        for key in _shared_keys(skeleton, out, place):
            check_out(skeleton[key], out[key], place + subscript(key))
    elif _is_buffer(skeleton):
        _check_alike(skeleton, out, place)
        if not _is_writable(out):
            raise MismatchError(f"{place} cannot be written in place: it is read-only, expanded, freed or on meta")
        if isinstance(out, torch.Tensor) and out.is_sparse != isinstance(skeleton, SparseSpec):
            raise _mismatch(skeleton, out, place)
    elif isinstance(out, (*_CONTAINERS, torch.Tensor, np.ndarray)):
        raise _mismatch(skeleton, out, place)


def fill(skeleton: Any, out: Any, decoder: Decoder) -> Any:
    """Copy buffers into `out`, and replace its plain data. A tuple whose items change is made anew."""
    if isinstance(out, tuple):
        items = [fill(item, target, decoder) for item, target in zip(skeleton, out, strict=True)]
        return out if all(new is old for new, old in zip(items, out, strict=True)) else tuple(items)
    if isinstance(skeleton, _CONTAINERS):
        for key in skeleton if isinstance(skeleton, dict) else range(len(skeleton)):
            out[key] = fill(skeleton[key], out[key], decoder)
    elif isinstance(skeleton, TensorSpec):
        decoder.copy_into(skeleton, out)
    elif _is_buffer(skeleton):
        out[...] = decoder.leaf(skeleton)
    else:
        value = rebuild(skeleton, decoder.leaf)
        # Equal floats may differ in their bits, as 0.0 and -0.0 do.
        return out if type(value) is type(out) and repr(value) == repr(out) else value
    return out


def gradients_in(answer: Any, layout: Layout) -> list[torch.Tensor | None]:
    """Pick from a hand-made answer, shaped like the message, the gradient of each trainable tensor."""
    found = dict(_gradients(layout.skeleton, answer, "the gradient"))
    return [found.get(spec) for spec in layout.trainable]


def mirror(gradients: list[torch.Tensor | None], layout: Layout) -> Any:
    """The inverse: gradients in the shape of the message, with None for the other buffers."""
    return rebuild(layout.skeleton, dict(zip(layout.trainable, gradients, strict=True)).get)


def describe(thing: Any) -> str:
    """A leaf or container, of a skeleton or of a value."""
    if isinstance(thing, TensorSpec | torch.Tensor):
        sparse = isinstance(thing, SparseSpec) or getattr(thing, "is_sparse", False)
        return f"a {'sparse ' * sparse}{thing.dtype} tensor of shape {tuple(thing.shape)}"
    if isinstance(thing, ArraySpec | np.ndarray):
        return f"a numpy {thing.dtype} array of shape {thing.shape}"
    if isinstance(thing, BlobSpec):
        return "a str" if thing.is_text else "a bytes"
    if isinstance(thing, _CONTAINERS):
        return f"a {type(thing).__name__} of {len(thing)}"
    return "None" if thing is None else f"a {type(thing).__name__}"


def _gradients(skeleton: Any, answer: Any, place: str) -> Iterator[tuple[TensorSpec, torch.Tensor]]:
    if answer is None or not _has_trainable(skeleton):
        return
    if isinstance(skeleton, TensorSpec):
        _check_alike(skeleton, answer, place)
        yield skeleton, answer
        return
    if isinstance(skeleton, dict) and isinstance(answer, dict):
        # Entries that expect no gradient, such as a mask, may be left out.
        answer = {key: None for key, item in skeleton.items() if not _has_trainable(item)} | answer
    for key in _shared_keys(skeleton, answer, place):
        yield from _gradients(skeleton[key], answer[key], place + subscript(key))


def _has_trainable(skeleton: Any) -> bool:
    if isinstance(skeleton, _CONTAINERS):
        return any(map(_has_trainable, skeleton.values() if isinstance(skeleton, dict) else skeleton))
    return isinstance(skeleton, TensorSpec) and skeleton.requires_grad


def _shared_keys(skeleton: Any, other: Any, place: str) -> Any:
    if isinstance(skeleton, dict) and isinstance(other, dict):
        if skeleton.keys() != other.keys():
            missing = [key for key in skeleton if key not in other][:_NAMES_SHOWN]
            extra = [key for key in other if key not in skeleton][:_NAMES_SHOWN]
            raise MismatchError(f"{place} lacks the message's keys {missing} and has the extra keys {extra}")
        return skeleton.keys()
    if isinstance(skeleton, dict) or not isinstance(other, list | tuple) or len(skeleton) != len(other):
        raise _mismatch(skeleton, other, place)
    return range(len(skeleton))


def _is_buffer(skeleton: Any) -> bool:
    return isinstance(skeleton, TensorSpec) or (isinstance(skeleton, ArraySpec) and not skeleton.is_scalar)


def _check_alike(spec: TensorSpec | ArraySpec, other: Any, place: str) -> None:
    kind = torch.Tensor if isinstance(spec, TensorSpec) else np.ndarray
    if not isinstance(other, kind) or other.dtype != spec.dtype or tuple(other.shape) != spec.shape:
        raise _mismatch(spec, other, place)


def _is_writable(out: Any) -> bool:
    if isinstance(out, np.ndarray):
        return bool(out.flags.writeable)
    if out.is_meta or (out.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    if out.layout is not torch.strided:
        return bool(out.is_sparse)
    if type(out) in TENSOR_TYPES and out.numel() and not out.untyped_storage().nbytes():
        return False
    return out.is_contiguous() or all(step or n <= 1 for step, n in zip(out.stride(), out.shape, strict=True))


def _mismatch(skeleton: Any, other: Any, place: str) -> MismatchError:
    return MismatchError(f"{place} is {describe(other)}, but the message has {describe(skeleton)}")
