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


class Lending:
    """Jobs that want the same gradients there share them, and the others wait."""

    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._changed = threading.Condition()
        self._users = 0
        self._kept: KeptGradients | None = None
        self._owners: dict[torch.Tensor, torch.Tensor | None] = {}

    @property
    def is_lent(self) -> bool:
        return self._kept is not None

    @contextlib.contextmanager
    def of(self, kept: KeptGradients | None) -> Iterator[None]:
        """None stands for the owner's own. What has become of the gradients goes back into `kept`."""
        with self._changed:
            while self._users and self._kept is not kept:
                self._changed.wait()
            self._users += 1
        try:
            with self._changed:
                if kept is not None and self._kept is None:
                    self._lend(kept)
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._changed.notify_all()
                    self._take_back()

    def _lend(self, kept: KeptGradients) -> None:
        self._kept, self._owners = kept, {parameter: parameter.grad for parameter in self._parameters()}
        for parameter in self._owners:
            parameter.grad = kept.get(parameter)

    def _take_back(self) -> None:
        kept, owners, self._kept, self._owners = self._kept, self._owners, None, {}
        if kept is not None:
            kept.clear()
            kept.update({parameter: parameter.grad for parameter in owners if parameter.grad is not None})
            for parameter, gradient in owners.items():
                # The method may have converted the module.
                parameter.grad = None if gradient is None else gradient.to(parameter.device, parameter.dtype)


class OnFirstUse(torch.overrides.TorchFunctionMode):
    """Lends the gradients only once this thread uses a `.grad`, so that calls which never do still run side by side."""

    def __init__(self, turn: Turn, lending: Lending, kept: KeptGradients | None) -> None:
        super().__init__()
        self._turn = turn
        self._lending = lending
        self._kept = kept
        self._has_them = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _USES_GRAD and not self._has_them:
            self._turn.add(self._borrowed())
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[None]:
        self._has_them = True
        try:
            with self._lending.of(self._kept):
                yield
        finally:
            self._has_them = False
