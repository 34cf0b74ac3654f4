"""Sums and norms over all stages."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from .. import MismatchError
from ._chain import Chain


class Reductions:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._sums = 0
        # Which sum a parameter's gradient went into, and which sum a result came from. Either marks a tied weight.
        self._ties = WeakTensorKeyDictionary()

    def sum(self, tensor: torch.Tensor | None, parameters: Sequence[torch.Tensor]) -> Any:
        self._sums += 1
        own = None if tensor is None else tensor.detach()
        total = self._chain.fold("all_reduce", own, _add)
        if own is not None:
            total = total.to(own.device, copy=total is own)
        for marked in [total, *_owners(tensor, parameters)]:
            if marked is not None:
                self._ties[marked] = self._sums
        return total

    def clip(self, max_norm: float, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        norms = [(self._ties.get(grad, self._ties.get(each)), _norm(grad)) for each, grad in gradients.items()]
        own: list[tuple[int | None, torch.Tensor]] = [(tie, norm.cpu()) for tie, norm in norms if tie is not None]
        own.append((None, _norm_of_norms([norm for tie, norm in norms if tie is None])))
        parts = _without_copies(self._chain.fold("clip_grad_norm_", own, list.__add__))
        total = _norm_of_norms(parts)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
        for gradient in gradients.values():
            gradient.mul_(factor)
        return total


def _owners(tensor: torch.Tensor | None, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters whose gradient `tensor` is, or else the only one of whose gradient it is a copy."""
    if owners := [each for each in parameters if _are_one(each.grad, tensor)]:
        return owners
    owners = [each for each in parameters if _is_copy(each.grad, tensor)]
    return owners if len(owners) == 1 else []


def _is_copy(gradient: torch.Tensor | None, tensor: torch.Tensor | None) -> bool:
    if gradient is None or tensor is None or gradient.is_sparse or tensor.is_sparse:
        return False
    is_alike = gradient.shape == tensor.shape and tensor.is_floating_point() and gradient.is_floating_point()
    return is_alike and torch.equal(gradient.to(tensor), tensor)


def _are_one(gradient: torch.Tensor | None, tensor: torch.Tensor | None) -> bool:
    if gradient is None or tensor is None:
        return False
    is_dense = not (gradient.is_sparse or tensor.is_sparse)
    return gradient is tensor or (is_dense and gradient.device == tensor.device and gradient.is_set_to(tensor))


def _without_copies(norms: list[tuple[int | None, torch.Tensor]]) -> list[torch.Tensor]:
    """Gradients that met in one sum and have one norm are copies of a tied weight, which the model has once."""
    seen: dict[int, float] = {}
    parts = []
    for tie, norm in norms:
        if tie not in seen or not math.isclose(seen[tie], norm, rel_tol=1e-4):  # devices round differently
            parts.append(norm)
        if tie is not None:
            seen.setdefault(tie, float(norm))
    return parts


def _add(earlier: torch.Tensor | None, own: torch.Tensor | None) -> torch.Tensor | None:
    if earlier is None or own is None:
        return own if earlier is None else earlier
    if (earlier.shape, earlier.dtype) != (own.shape, own.dtype):
        raise MismatchError(
            f"all_reduce() was given {own.dtype} of shape {tuple(own.shape)} here, "
            f"but {earlier.dtype} of shape {tuple(earlier.shape)} on an earlier stage"
        )
    earlier = earlier.to(own.device)
    return own + earlier if earlier.is_sparse else earlier.add_(own)


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    elements = gradient.coalesce().values() if gradient.is_sparse else gradient.detach()
    norm: torch.Tensor = torch.linalg.vector_norm(elements, dtype=torch.promote_types(elements.dtype, torch.float32))
    return norm


def _norm_of_norms(norms: list[torch.Tensor]) -> torch.Tensor:
    if not norms:
        return torch.zeros((), dtype=torch.float32, device="cpu")
    dtype = functools.reduce(torch.promote_types, (norm.dtype for norm in norms))
    total: torch.Tensor = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device, dtype) for norm in norms]))
    return total.cpu()
