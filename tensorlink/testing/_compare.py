"""Compares the outputs and gradients of two runs, and names the first tensor that differs."""

from typing import Any, NamedTuple

import numpy as np
import torch

from .._kinds import kind_of
from .._torch import pytree

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
_ARRAY_DTYPES = np.float16, np.float32, np.float64, np.complex64, np.complex128  # those that get a tolerance

Named = dict[str, Any]


class Outcome(NamedTuple):
    outputs: Named
    gradients: Named


def named_leaves(value: Any, root: str = "") -> Named:
    """Under the names that a user would write. pytree alone would not look into a dataclass or a registered type."""
    leaves: Named = {}
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        name, kind = root + pytree.keystr(path), kind_of(type(leaf))
        leaves |= named_leaves(kind.open(leaf)[0], name) if kind and not kind.is_atomic else {name: leaf}
    return leaves


def leaves_of(value: Any) -> list[Any]:
    return list(named_leaves(value).values())


def named(root: str, value: Any) -> Named:
    return {name: _comparable(leaf) for name, leaf in named_leaves(value, root).items()}


def compare(got: Outcome, expected: Outcome, tolerance: float, context: str) -> None:
    if got.outputs.keys() != expected.outputs.keys():
        raise AssertionError(f"{context}: it returns {list(got.outputs)}, not {list(expected.outputs)}")
    for prefix, ours, theirs in zip(["", "the gradient of "], got, expected, strict=True):
        # One scale for all, because a gradient that should be zero holds only the others' rounding errors.
        allowed = tolerance * max(map(_largest_magnitude, theirs.values()), default=0.0)
        for name in {**theirs, **ours}:
            if difference := _difference(ours.get(name), theirs.get(name), allowed):
                raise AssertionError(f"{context}: {prefix}{name} {difference}")


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return torch.from_numpy(leaf.copy()) if leaf.dtype in _ARRAY_DTYPES else leaf.tolist()
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _largest_magnitude(value: Any) -> float:
    if not isinstance(value, torch.Tensor) or not _is_inexact(value) or not value.numel():
        return 0.0
    return float(value.to_dense().abs().nan_to_num(nan=0.0, posinf=0.0).max())


def _difference(got: Any, expected: Any, allowed: float) -> str | None:
    if not isinstance(got, torch.Tensor) or not isinstance(expected, torch.Tensor):
        is_same = type(got) is type(expected) and got == expected
        return None if is_same else f"is {_describe(got)}, not {_describe(expected)}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {_describe(got)}, not {_describe(expected)}"
    got, expected = got.to_dense(), expected.to_dense()
    allowed = allowed if _is_inexact(got) else 0.0
    wrong = ~torch.isclose(got, expected, rtol=0.0, atol=allowed, equal_nan=True)
    if not wrong.any():
        return None
    place = tuple(wrong.nonzero()[0].tolist())
    return (
        f"is off by more than {allowed:.3g} in {int(wrong.sum())} of {wrong.numel()} elements; "
        f"at {list(place)} it is {got[place].item()}, not {expected[place].item()}"
    )


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
