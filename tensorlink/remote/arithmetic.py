"""What a caller may compute from its gradients at the owner, or do to them. Only these names cross the link."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

ElementwiseOps = tuple[tuple[str, tuple[Any, ...]], ...]  # operators on each element, with their numbers

# These keep a zero as it is, so they can change a sparse gradient too.
CHANGES = frozenset({"mul", "div", "neg", "abs", "square", "sign", "clamp", "clamp_min", "clamp_max", "nan_to_num"})
ELEMENTWISE = CHANGES | {"pow", "isfinite", "isnan", "isinf", "logical_not"}
REDUCTIONS = frozenset({"norm", "sum", "max", "min", "any", "all"})


def change(gradients: Iterable[torch.Tensor], ops: ElementwiseOps) -> None:
    """In place, since a served method or the owner may hold the tensors."""
    for gradient in gradients if ops else ():
        if gradient.is_sparse:
            gradient.copy_(gradient.coalesce())
        values = _values(gradient)
        for name, numbers in ops:
            getattr(values, _checked(name, CHANGES | {"fill"}) + "_")(*numbers)


def measure(gradients: Iterable[torch.Tensor], ops: ElementwiseOps, reduction: str, order: float) -> list[float]:
    """One number for each gradient, which `combine` reduces further."""
    results = []
    for values in map(_values, gradients):
        for name, numbers in ops:
            values = getattr(values, _checked(name, ELEMENTWISE))(*numbers)
        if values.numel():
            results.append(_reduce(values.float() if values.dtype.itemsize < 4 else values, reduction, order))
    return results


def combine(parts: Sequence[float], reduction: str, order: float) -> float:
    if not parts:
        return float(reduction == "all")
    is_count = reduction == "norm" and not order
    return _reduce(torch.tensor(parts, dtype=torch.float64, device="cpu"), "sum" if is_count else reduction, order)


def are_finite(gradients: Iterable[torch.Tensor]) -> bool:
    """A sum takes no memory, and is finite only if its terms are. It may overflow by itself, though."""
    tensors = list(map(_values, gradients))
    sums: dict[torch.device, list[torch.Tensor]] = {}  # so that each GPU is waited for once
    for each in tensors:
        sums.setdefault(each.device, []).append(each.sum())
    is_sure = all(torch.stack(each).isfinite().all() for each in sums.values())
    return is_sure or all(each.isfinite().all() for each in tensors)


def are_zero(gradients: Iterable[torch.Tensor]) -> bool:
    return not any(each.any() for each in map(_values, gradients))


def add(first: torch.Tensor | None, second: torch.Tensor | None) -> torch.Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return second + first if first.is_sparse else first + second  # torch cannot add a dense one to a sparse one


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient.detach()


def _reduce(values: torch.Tensor, reduction: str, order: float) -> float:
    if _checked(reduction, REDUCTIONS) == "norm":
        return float(torch.linalg.vector_norm(values, order))
    return float(getattr(values, reduction)())


def _checked(name: str, names: frozenset[str]) -> str:
    if name not in names:
        raise ValueError(f"{name!r} is no operator on gradients")
    return name
