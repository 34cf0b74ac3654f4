"""Sums and norms over all stages."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from ... import GradientError
from .._exchange.chain import Chain
from .._exchange.plan import Plan
from .._tensors.sharded import local, norms, spread_like, whole
from . import StepHook
from .ties import Ties, add, identity_of

_Term = tuple[torch.Tensor | None, list[str]]  # a sum so far, and the parameters whose gradients are in it


class _Sum(NamedTuple):
    number: int
    norm_before: float
    norm_after: float


class Reductions(StepHook):
    def __init__(self, chain: Chain, ties: Ties) -> None:
        self._chain = chain
        self._ties = ties
        self._sums = 0
        self._results = WeakTensorKeyDictionary()  # the number of the sum that each is the result of
        self._summed = WeakTensorKeyDictionary()  # the sum that each parameter's gradient went into

    def begin(self, plan: Plan) -> None:
        """A sum says nothing about the gradients of a later step."""
        if torch.is_grad_enabled():
            self._results.clear()
            self._summed.clear()

    def sum(self, tensor: torch.Tensor | None, parameters: Sequence[torch.Tensor]) -> Any:
        self._sums += 1
        term: _Term = None, []
        with self._chain.gpus.collectives("all_reduce"):
            if tensor is not None:
                own, owners = whole(tensor.detach()), _owners(tensor, parameters)
                term = own, self._summands(tensor, owners)
        total, _ = self._chain.fold("all_reduce", term, _add_once)
        if tensor is not None:
            for owner in owners:
                self._summed[owner] = _Sum(self._sums, *norms([own, total]))
            total = spread_like(own.clone() if total is own else total, tensor)
        if total is not None:
            self._results[total] = self._sums
        return total

    def clip(self, max_norm: float, parameters: Sequence[torch.Tensor]) -> torch.Tensor:
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        own = [
            (identity_of(parameter), self._ties.name_of(parameter), self._sum_held_by(parameter, norm), norm)
            for parameter, norm in zip(gradients, norms(list(gradients.values())), strict=True)
        ]
        is_double = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients.values())
        stages, are_double = zip(*self._chain.gather("clip_grad_norm_", (own, is_double)), strict=True)
        squares = sum(norm * norm for norm in _without_copies(stages))
        total = torch.tensor(
            math.sqrt(squares), dtype=torch.float64 if any(are_double) else torch.float32, device="cpu"
        )
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)  # as in torch.nn.utils.clip_grad_norm_
        # Stages on threads may hold one parameter. The first of them scales it, and the others wait for that.
        earlier = {entry[0] for stage in stages[: self._chain.index] for entry in stage}
        for (identity, *_), gradient in zip(own, gradients.values(), strict=True):
            if identity not in earlier:
                local(gradient).mul_(factor)
        if len({entry[0] for stage in stages for entry in stage}) < sum(map(len, stages)):
            self._chain.gather("clip_grad_norm_", None)
        return total

    def _summands(self, tensor: torch.Tensor, owners: list[torch.Tensor]) -> list[str]:
        """The identities of the parameters whose gradient is being summed. Zeros may be anybody's."""
        if not owners or (owners[0].grad is not tensor and not norms([tensor])[0]):
            return []
        names = [self._ties.name_of(owner) for owner in owners]
        if None not in names:
            raise GradientError(
                f"all_reduce() was given the gradient of the tied weight {names[0]!r}, which step() has summed "
                "already. Leave out either this call or tied="
            )
        return [identity_of(owners[0])] if len(owners) == 1 else []

    def _sum_held_by(self, parameter: torch.Tensor, norm: float) -> int | None:
        """Which `all_reduce` has given the parameter its gradient, if any has."""
        number: int | None = self._results.get(parameter.grad) if self._results else None
        if number is None and self._summed and (went_into := self._summed.get(parameter)):
            if _are_close(norm, went_into.norm_before) and not _are_close(norm, went_into.norm_after):
                del self._summed[parameter]  # the sum was not kept
            else:
                number = went_into.number
        return number


def _add_once(earlier: _Term, own: _Term) -> _Term:
    if set(earlier[1]) & set(own[1]):
        raise GradientError(
            "all_reduce() was given the gradient of a parameter that an earlier stage holds as the same object, so it "
            "is the sum already. Leave out this call, or give each stage a copy of the parameter"
        )
    return add(earlier[0], own[0]), earlier[1] + own[1]


def _owners(tensor: torch.Tensor, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters whose gradient `tensor` is, or else is a copy of."""
    gradients = {each: each.grad for each in parameters if each.grad is not None and each.shape == tensor.shape}
    owners = [each for each, gradient in gradients.items() if gradient is tensor]
    return owners or [each for each, gradient in gradients.items() if _is_copy(local(gradient), local(tensor))]


def _is_copy(gradient: torch.Tensor, tensor: torch.Tensor) -> bool:
    is_dense = not (gradient.is_sparse or tensor.is_sparse)
    is_alike = is_dense and (
        tensor.dtype == gradient.dtype or (tensor.is_floating_point() and gradient.is_floating_point())
    )
    return is_alike and torch.equal(gradient.to(tensor), tensor)


def _without_copies(stages: Sequence[Sequence[Any]]) -> list[float]:
    """One norm for each weight of the unsplit model."""
    objects, names, parts = set(), set(), []
    sums: list[tuple[int, float]] = []
    for stage in stages:
        for identity, name, held, norm in stage:
            holds_an_earlier_sum = any(held == number and _are_close(norm, other) for number, other in sums)
            if not (identity in objects or name in names or holds_an_earlier_sum):
                parts.append(norm)
            objects.add(identity)
            if name is not None:
                names.add(name)
        sums += [(held, norm) for _, _, held, norm in stage if held is not None]
    return parts


def _are_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-4)  # devices round differently
