"""Puts one caller's gradients in the parameters' `.grad` for a while, in the place of the owner's own."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .turns import Turn

KeptGradients = dict[torch.Tensor, torch.Tensor]  # one caller's, by parameter

_GRAD: Any = torch.Tensor.grad
_USES_GRAD = (_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__, torch.Tensor.backward, torch.autograd.backward)


class GradSwap:
    """Handlers that want the same gradients there share them, and the others wait."""

    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._changed = threading.Condition()
        self._users = 0
        self._kept: KeptGradients | None = None
        self._owners: dict[torch.Tensor, torch.Tensor | None] = {}

    @property
    def is_swapped(self) -> bool:
        return self._kept is not None

    @contextlib.contextmanager
    def of(self, kept: KeptGradients | None) -> Iterator[None]:
        """None stands for the owner's own. What has become of the gradients goes back into `kept`."""
        with self._changed:  # held until they are in, or a call that wants the owner's own would find them there
            self._changed.wait_for(lambda: not self._users or self._kept is kept)
            if kept is not None and not self._users:
                self._swap_in(kept)
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._changed.notify_all()
                    self._swap_out()

    def _swap_in(self, kept: KeptGradients) -> None:
        self._kept, self._owners = kept, {parameter: parameter.grad for parameter in self._parameters()}
        try:
            for parameter in self._owners:
                _set_grad(parameter, kept.get(parameter))
        except BaseException:
            self._restore()
            raise

    def _swap_out(self) -> None:
        if (kept := self._kept) is not None:
            kept.clear()
            kept.update({parameter: parameter.grad for parameter in self._owners if parameter.grad is not None})
            self._restore()

    def _restore(self) -> None:
        owners, self._kept, self._owners = self._owners, None, {}
        for parameter, gradient in owners.items():
            _set_grad(parameter, gradient)


def _set_grad(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """A served method may have converted the module while this gradient was elsewhere."""
    try:
        parameter.grad = gradient
    except RuntimeError:
        parameter.grad = gradient if gradient is None else gradient.to(parameter.device, parameter.dtype)


class OnFirstUse(torch.overrides.TorchFunctionMode):
    """Swaps the gradients in only once this thread uses a `.grad`, so that calls which never do run side by side."""

    def __init__(self, turn: Turn, grad_swap: GradSwap, kept: KeptGradients | None) -> None:
        super().__init__()
        self._turn = turn
        self._grad_swap = grad_swap
        self._kept = kept
        self._has_them = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _USES_GRAD and not self._has_them:
            self._turn.add(self._swapped_in())
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def _swapped_in(self) -> Iterator[None]:
        self._has_them = True
        try:
            with self._grad_swap.of(self._kept):
                yield
        finally:
            self._has_them = False
