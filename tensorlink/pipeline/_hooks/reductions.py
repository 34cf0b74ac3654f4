"""Sums and norms over all stages.

Only `tied=` makes two copies one weight. A gradient that the program sums by hand would count once for each copy in the
norm, and twice over if the weight is tied. So where `all_reduce` has summed a tensor of a parameter's shape and that
parameter's gradient is then written, clipping refuses. If the weight is tied, an optimizer's step does too.
"""

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from ... import GradientError
from ..._torch import version_of
from .._exchange.chain import Chain
from .._exchange.plan import Plan
from .._tensors.fingerprints import are_alike, fingerprint
from .._tensors.sharded import local, norms, spread_like, whole
from . import StepHook
from .optimizers import before_optimizers
from .ties import Ties, add, identity_of

# A sum so far, the identities of the parameters of its shape, and of those whose `.grad` itself is in it.
_Term = tuple[torch.Tensor | None, list[str], list[str]]


class Reductions(StepHook):
    def __init__(self, chain: Chain, ties: Ties, scaler: GradScaler | None) -> None:
        self._chain = chain
        self._ties = ties
        self._scaler = scaler
        self._watched: dict[torch.Tensor, _Gradient] = {}  # the parameters in whose shape a tensor has been summed
        self._tied: set[torch.Tensor] = set()  # those among them whose gradient is a sum already

    def begin(self, plan: Plan) -> None:
        """A sum says nothing about the gradients of a later step."""
        if self._watched and torch.is_grad_enabled():
            self._watched, self._tied = {}, set()

    def sum(self, tensor: torch.Tensor | None, parameters: Sequence[torch.Tensor]) -> Any:
        term: _Term = None, [], []
        with self._chain.gpus.collectives("all_reduce"):
            if tensor is not None:
                alike = _shaped_like(tensor, parameters)
                owners = [each for each in alike if each.grad is tensor]
                if name := next(filter(None, map(self._ties.name_of, owners)), None):
                    raise GradientError(
                        f"all_reduce() was given the gradient of the tied weight {name!r}, which step() has summed "
                        "already. Leave out this call, since tied= and split() do its work"
                    )
                own = whole(tensor.detach())
                term = own, list(map(identity_of, alike)), list(map(identity_of, owners))
        total, identities, _ = self._chain.fold("all_reduce", term, _add_once)
        if tensor is not None:
            total = spread_like(own.clone() if total is own else total, tensor)
        if total is not None:
            self._watch(_shaped_like(total, parameters), Counter(identities))
        return total

    def clip(self, max_norm: float, parameters: Sequence[torch.Tensor]) -> torch.Tensor | GradientError:
        """A refusal is returned, on every stage."""
        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        own = [
            (identity_of(parameter), self._ties.name_of(parameter), norm)
            for parameter, norm in zip(gradients, norms(list(gradients.values())), strict=True)
        ]
        is_double = any(gradient.dtype in (torch.float64, torch.complex128) for gradient in gradients.values())
        written = [tuple(each.shape) for each in self._watched if self._was_written(each)]
        reports = self._chain.gather("clip_grad_norm_", (own, is_double, written))
        stages, are_double, shapes = zip(*reports, strict=True)
        for index in (index for index, each in enumerate(shapes) if each):
            return GradientError(
                f"since the last step, all_reduce() has summed a tensor of shape {shapes[index][0]}, and stage {index} "
                "has then written the gradient of such a parameter. If that is a weight of which several stages have "
                "copies, the norm would count it once for each. Declare it with Stage(tied=...) in place of that sum"
            )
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
        self._watched = {each: _Gradient(each) for each in self._watched}  # that write was not the program's
        return total

    def _check_update(self, updated: Iterator[torch.Tensor]) -> None:
        for parameter in filter(self._was_written, self._tied.intersection(updated) if self._tied else ()):
            raise GradientError(
                f"since the last step, all_reduce() has summed a tensor of shape {tuple(parameter.shape)}, and the "
                "gradient of a tied weight of that shape has then been written. step() has summed that gradient "
                "already, so leave out the sum: tied= and split() do its work"
            )

    def _watch(self, parameters: Sequence[torch.Tensor], holders: Counter[str]) -> None:
        for parameter in parameters:
            if parameter not in self._watched:
                self._watched[parameter] = _Gradient(parameter)
            if self._ties.name_of(parameter) or holders[identity_of(parameter)] > 1:
                self._tied.add(parameter)
        if self._tied:
            before_optimizers(self._check_update)

    def _was_written(self, parameter: torch.Tensor) -> bool:
        scale, was = self._scaler.get_scale() if self._scaler else None, self._watched.get(parameter)
        return was is not None and parameter.grad is not None and not was.is_still(parameter.grad, scale)


class _Gradient:
    """A gradient as it was. Its version misses a write through `.data`, and its elements one of equal values."""

    def __init__(self, parameter: torch.Tensor) -> None:
        gradient = parameter.grad
        self._was = None if gradient is None else (weakref.ref(gradient), version_of(gradient), fingerprint(gradient))

    def is_still(self, gradient: torch.Tensor, scale: float | None) -> bool:
        """A scaler may have unscaled it."""
        if self._was is None:
            return False
        (reference, version, before), now = self._was, fingerprint(gradient)
        if scale not in (None, 1) and (not before.isfinite().all() or are_alike(before / scale, now, 1e-3)):
            return True
        return reference() is gradient and version == version_of(gradient) and are_alike(before, now, 0)


def _shaped_like(tensor: torch.Tensor, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A flattened gradient counts too."""
    return [
        each for each in parameters if tensor.shape == each.shape or (each.ndim and tensor.shape == (each.numel(),))
    ]


def _add_once(earlier: _Term, own: _Term) -> _Term:
    if set(earlier[2]) & set(own[2]):
        raise GradientError(
            "all_reduce() was given the gradient of a parameter that an earlier stage holds as the same object, so it "
            "is the sum already. Leave out this call"
        )
    return add(earlier[0], own[0]), earlier[1] + own[1], earlier[2] + own[2]


def _without_copies(stages: Sequence[Sequence[Any]]) -> list[float]:
    """One norm for each weight of the unsplit model."""
    objects, names, parts = set(), set(), []
    for identity, name, norm in (entry for stage in stages for entry in stage):
        if not (identity in objects or name in names):
            parts.append(norm)
        objects.add(identity)
        if name is not None:
            names.add(name)
    return parts
