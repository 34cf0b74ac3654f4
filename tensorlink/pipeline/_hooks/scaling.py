"""Keeps the stages' `GradScaler`s at one scale, and makes them skip the same steps."""

import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from ..._torch import allow_steps_without_gradients, check_for_overflow, sparse_parts
from .._tensors.backward import nodes_below
from .._tensors.sharded import is_sharded, local, norms


class Scaling:
    def __init__(self, scaler: GradScaler, device: torch.device) -> None:
        self._scaler: Any = scaler
        # Stands in for an optimizer, so that update() hears of an overflow on a stage that has none.
        self._witness = torch.zeros((), dtype=torch.float32, device=device)
        self._witnesses = types.SimpleNamespace(param_groups=[{"params": [self._witness]}])
        allow_steps_without_gradients(scaler)  # normal on a frozen or unused stage

    def settle(self, earlier: float | None, is_trained: bool) -> float | None:
        """Take the scale of the first stage that is trained, and return what to tell the next stage."""
        self._scaler.scale(self._witness)  # a scaler has no scale until it has been used
        own: float = self._scaler.get_scale()
        if earlier is not None and earlier != own:
            self._scaler.update(earlier)
        return own if earlier is None and is_trained else earlier

    def scale(self, gradient: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = self._scaler.scale(gradient)
        return scaled

    def record(self, overflowed: bool, gradients: Sequence[torch.Tensor]) -> None:
        """After an overflow on any stage, make this stage's scaler find one too."""
        if overflowed:
            for gradient in gradients:
                _elements(gradient).fill_(math.inf)
        self._witness.grad = torch.full_like(self._witness, math.inf if overflowed else 0)
        check_for_overflow(self._scaler, self._witnesses)


class ReachedLeaves:
    """A stage's parameters, and the other leaves that a step's backward passes reach, which an optimizer may hold."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._counts = dict.fromkeys(parameters, True)

    def add_from(self, roots: list[torch.Tensor]) -> None:
        for node in nodes_below(roots):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.Tensor) and leaf not in self._counts:
                # An old overflow in a gradient that nobody clears must not make every later step skip.
                self._counts[leaf] = leaf.grad is None or _is_finite([leaf.grad])

    def gradients(self) -> list[torch.Tensor]:
        return [leaf.grad for leaf, counts in self._counts.items() if counts and leaf.grad is not None]


def has_overflowed(gradients: Sequence[torch.Tensor]) -> bool:
    """For a sharded gradient, whether any shard has."""
    sharded = norms([each for each in gradients if is_sharded(each)], math.inf)
    return not (all(map(math.isfinite, sharded)) and _is_finite([each for each in gradients if not is_sharded(each)]))


def _is_finite(gradients: Sequence[torch.Tensor]) -> bool:
    checks = [_elements(gradient).isfinite().all() for gradient in gradients]
    return not checks or bool(torch.stack([check.to(checks[0].device) for check in checks]).all())


def _elements(gradient: torch.Tensor) -> torch.Tensor:
    return sparse_parts(gradient)[1] if gradient.is_sparse else local(gradient.detach())
