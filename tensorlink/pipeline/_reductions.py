"""Sums and norms over all stages."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from .. import MismatchError
from ._chain import Chain


class Reductions:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._sums = 0
        self._ties: dict[torch.Tensor, int] = {}  # for a parameter, the latest sum that its gradient went into

    def sum(self, tensor: torch.Tensor | None, parameters: Sequence[torch.Tensor]) -> Any:
        self._sums += 1
        if tensor is None:
            return self._chain.fold("all_reduce", None, _add)
        self._ties.update({parameter: self._sums for parameter in parameters if parameter.grad is tensor})
        own = tensor.detach()
        total = self._chain.fold("all_reduce", own, _add)
        return total.to(own.device, copy=total is own)

    def clip(self, max_norm: float, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        norms = [(self._ties.get(parameter), _norm(gradient)) for parameter, gradient in gradients.items()]
        own: list[tuple[int | None, torch.Tensor]] = [
            (None, _norm_of_norms([norm for tie, norm in norms if tie is None]))
        ]
        own += [(tie, norm.cpu()) for tie, norm in norms if tie is not None]
        parts: dict[object, torch.Tensor] = {}
        for tie, norm in self._chain.fold("clip_grad_norm_", own, list.__add__):
            part = object() if tie is None else tie  # the copies of a tied weight are one part of the model
            parts[part] = torch.maximum(parts.get(part, norm), norm)
        total = _norm_of_norms(list(parts.values()))
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
        for gradient in gradients.values():
            gradient.mul_(factor)
        return total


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
