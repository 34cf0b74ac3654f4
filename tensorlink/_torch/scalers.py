"""The private parts of `GradScaler`."""

import functools
from typing import Any

import torch


def forget_unscaling(scaler: Any) -> None:
    """Undo what `unscale_` and `step` have noted for an `update()` that will not come."""
    if scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def check_for_overflow(scaler: Any, optimizer: Any) -> None:
    """Have a `GradScaler` look at an optimizer's gradients for its next `update()`, without unscaling them."""
    scaler._check_inf_per_device(optimizer)


def allow_steps_without_gradients(scaler: Any) -> None:
    """`GradScaler.step` refuses an optimizer that has no gradients, unless this has been called."""
    vars(scaler)["_unscale_grads_"] = functools.partial(_unscale_even_nothing, scaler)


def _unscale_even_nothing(
    scaler: Any, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
) -> Any:
    found = type(scaler)._unscale_grads_(scaler, optimizer, inv_scale, found_inf, allow_fp16)
    return found or {found_inf.device: found_inf}
