"""Lets a stage refuse an optimizer's step, which is the last moment before a wrong gradient reaches the weights."""

import functools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

UpdateCheck = Callable[[Iterator[torch.Tensor]], None]  # of the parameters that are about to be updated

_checks: list[weakref.WeakMethod[UpdateCheck]] = []


def before_optimizers(check: UpdateCheck) -> None:
    """Call this method before every optimizer's step in the process, for as long as its object lives."""
    _register()
    if (reference := weakref.WeakMethod(check, _checks.remove)) not in _checks:
        _checks.append(reference)


@functools.cache
def _register() -> None:
    """For good, since another thread may be going through torch's hooks."""
    register_optimizer_step_pre_hook(_run_checks)


def _run_checks(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for reference in list(_checks):
        if check := reference():
            check(each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
