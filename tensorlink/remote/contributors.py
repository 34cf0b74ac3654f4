"""Without an optimizer, all callers' gradients add up in `.grad`. This knows whose are there."""

import threading
from collections.abc import Callable
from weakref import WeakSet

import torch

from .arithmetic import are_zero


class Contributors:
    def __init__(self, parameters: Callable[[], list[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._lock = threading.Lock()
        self._accumulators: WeakSet[object] = WeakSet()
        self._count = 0  # with those that have gone

    def __contains__(self, accumulator: object) -> bool:
        return accumulator in self._accumulators

    def is_alone(self, accumulator: object) -> bool:
        return self._count == 1 and accumulator in self._accumulators

    def gradients(self) -> list[torch.Tensor]:
        return [gradient for each in self._parameters() if (gradient := each.grad) is not None]

    def refresh(self) -> None:
        """The owner clears `.grad` without a word."""
        with self._lock:
            if self._count and are_zero(self.gradients()):
                self._accumulators, self._count = WeakSet(), 0

    def add(self, accumulator: object) -> None:
        with self._lock:
            self._count += accumulator not in self._accumulators
            self._accumulators.add(accumulator)

    def merge(self, accumulator: object, other: object) -> None:
        if other in self._accumulators:
            self._count -= accumulator in self._accumulators
            self._accumulators.add(accumulator)
            self._accumulators.discard(other)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
        self._accumulators, self._count = WeakSet(), 0
