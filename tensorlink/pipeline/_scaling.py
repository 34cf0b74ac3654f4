"""Keeps the stages' `GradScaler`s at one scale, and makes them skip the same steps."""

import functools
import math
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler


class Scaling:
    def __init__(self, scaler: GradScaler, device: torch.device) -> None:
        self._scaler: Any = scaler
        # Stands in for an optimizer, so that update() hears of an overflow on a stage that has none.
        self._witness = torch.zeros((), dtype=torch.float32, device=device)
        self._witnesses = types.SimpleNamespace(param_groups=[{"params": [self._witness]}])
        vars(scaler)["_unscale_grads_"] = functools.partial(_unscale_even_nothing, scaler)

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
        self._scaler._check_inf_per_device(self._witnesses)


class ReachedLeaves:
    """A stage's parameters, and the other leaves that a step's backward passes reach, which an optimizer may hold."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._counts = dict.fromkeys(parameters, True)

    def add_from(self, roots: list[torch.Tensor]) -> None:
        pending: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots]
        seen = set(pending)
        while pending:
            node = pending.pop()
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.Tensor) and leaf not in self._counts:
                # An old overflow in a gradient that nobody clears must not make every later step skip.
                self._counts[leaf] = leaf.grad is None or not has_overflowed([leaf.grad])
            new = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= new
            pending += new

    def gradients(self) -> list[torch.Tensor]:
        return [leaf.grad for leaf, counts in self._counts.items() if counts and leaf.grad is not None]


def has_overflowed(gradients: Sequence[torch.Tensor]) -> bool:
    checks = [_elements(gradient).isfinite().all() for gradient in gradients]
    return bool(checks) and not torch.stack([check.to(checks[0].device) for check in checks]).all()


def _elements(gradient: torch.Tensor) -> torch.Tensor:
    return gradient._values() if gradient.is_sparse else gradient


def _unscale_even_nothing(
    scaler: Any, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
) -> Any:
    """`GradScaler.step` refuses an optimizer without gradients, which is normal on a frozen or unused stage."""
    found = type(scaler)._unscale_grads_(scaler, optimizer, inv_scale, found_inf, allow_fp16)
    return found or {found_inf.device: found_inf}
