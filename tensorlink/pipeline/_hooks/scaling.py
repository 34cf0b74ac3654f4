"""Keeps the stages' `GradScaler`s at one scale, and makes them skip the same steps."""

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from ..._torch import sparse_parts
from ..._torch.meshes import is_dtensor
from ..._torch.scalers import allow_steps_without_gradients, check_for_overflow
from .._exchange.chain import Chain
from .._exchange.plan import Plan
from .._tensors.backward import nodes_below
from .._tensors.sharded import local, norms
from . import StepHook


class Scaling(StepHook):
    watches_passes = True

    def __init__(
        self, scaler: GradScaler, parameters: Callable[[], Sequence[torch.Tensor]], device: torch.device
    ) -> None:
        self._scaler: Any = scaler
        self._parameters = parameters
        self._counts: dict[torch.Tensor, bool] = {}  # for each leaf of this step, whether an overflow in it does
        # Stands in for an optimizer, so that update() hears of an overflow on a stage that has none.
        self._witness = torch.zeros((), dtype=torch.float32, device=device)
        self._witnesses = types.SimpleNamespace(param_groups=[{"params": [self._witness]}])
        allow_steps_without_gradients(scaler)  # normal on a frozen or unused stage

    def begin(self, plan: Plan) -> None:
        """All take the scale of the first stage that is trained."""
        self._counts = dict.fromkeys(self._parameters(), True)
        self._scaler.scale(self._witness)  # a scaler has no scale until it has been used
        own = self._scaler.get_scale()
        if plan.scale is None:
            plan.scale = own if any(each.requires_grad for each in self._counts) else None
        elif plan.scale != own:
            self._scaler.update(plan.scale)

    def scale(self, gradient: torch.Tensor) -> torch.Tensor:
        scaled: torch.Tensor = self._scaler.scale(gradient)
        return scaled

    def before_backward(self, roots: list[torch.Tensor], is_final: bool) -> list[torch.Tensor]:
        """An optimizer may also hold leaves that are not the stage's parameters."""
        for node in nodes_below(roots):
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.Tensor) and leaf not in self._counts:
                # An old overflow in a gradient that nobody clears must not make every later step skip.
                self._counts[leaf] = leaf.grad is None or _is_finite([leaf.grad])
        return []

    def end(self, plan: Plan, chain: Chain) -> None:
        """After an overflow on any stage, make this stage's scaler find one too."""
        gradients = [leaf.grad for leaf, counts in self._counts.items() if counts and leaf.grad is not None]
        self._counts = {}
        with chain.gpus.collectives("step"):
            own = has_overflowed(gradients)
        if overflowed := any(chain.gather_all("step", own)):
            for gradient in gradients:
                _elements(gradient).fill_(math.inf)
        self._witness.grad = torch.full_like(self._witness, math.inf if overflowed else 0)
        check_for_overflow(self._scaler, self._witnesses)


def has_overflowed(gradients: Sequence[torch.Tensor]) -> bool:
    """For a sharded gradient, whether any shard has."""
    sharded = norms([each for each in gradients if is_dtensor(each)], math.inf)
    return not (all(map(math.isfinite, sharded)) and _is_finite([each for each in gradients if not is_dtensor(each)]))


def _is_finite(gradients: Sequence[torch.Tensor]) -> bool:
    checks = [_elements(gradient).isfinite().all() for gradient in gradients]
    return not checks or bool(torch.stack([check.to(checks[0].device) for check in checks]).all())


def _elements(gradient: torch.Tensor) -> torch.Tensor:
    return sparse_parts(gradient)[1] if gradient.is_sparse else local(gradient.detach())
