"""Without an optimizer, all callers' gradients add up in `.grad`. This knows whose are there."""

import threading
from collections.abc import Callable
from weakref import WeakSet

import torch

from .arithmetic import are_zero


class Sharers:
    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._lock = threading.Lock()
        self._accounts: WeakSet[object] = WeakSet()
        self._count = 0  # with those that have gone

    def __contains__(self, account: object) -> bool:
        return account in self._accounts

    def is_alone(self, account: object) -> bool:
        return self._count == 1 and account in self._accounts

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for each in self._parameters() if (gradient := each.grad) is not None]

    def refresh(self) -> None:
        """The owner clears `.grad` without a word."""
        with self._lock:
            if self._count and are_zero(self.gradients()):
                self._accounts, self._count = WeakSet(), 0

    def add(self, account: object) -> None:
        with self._lock:
            self._count += account not in self._accounts
            self._accounts.add(account)

    def merge(self, account: object, other: object) -> None:
        if other in self._accounts:
            self._count -= account in self._accounts
            self._accounts.add(account)
            self._accounts.discard(other)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
        self._accounts, self._count = WeakSet(), 0
