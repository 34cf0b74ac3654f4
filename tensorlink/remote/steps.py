"""The handlers that apply, clear, measure and change a caller's gradients.

A step that reaches other services has two halves. The first makes sure that every service has all of the caller's
gradients, and that they are finite. Only then does the second apply them.
"""

import contextlib
import secrets
from abc import abstractmethod
from typing import Any

from .._base.errors import TensorlinkError
from . import arithmetic
from .accumulators import Accumulator, add_up
from .arithmetic import ElementwiseOps
from .handlers import Handler, Incoming
from .swapping import KeptGradients
from .turns import Turn

_NO_OPTIMIZER = "the service has no optimizer to step. Give one to tl.serve, as optimizer="


class OnGradients(Handler):
    _catches_up = True

    def __init__(self, incoming: Incoming) -> None:
        super().__init__(incoming)
        self._accumulators = [self._tenant.open_accumulator(state, self._target) for state in self._head.proxies]

    def runs_alone(self) -> bool:
        return True

    def _compute(self, turn: Turn) -> Any:
        first, *others = self._accumulators
        for accumulator, state in zip(self._accumulators, self._head.proxies, strict=True) if self._catches_up else ():
            accumulator.catch_up(state)
        first.absorb(others)
        return self._do(first, *self._args)

    @abstractmethod
    def _do(self, accumulator: Accumulator, *args: Any) -> Any: ...


class Measure(OnGradients):
    def _do(self, accumulator: Accumulator, *args: Any) -> float:
        return accumulator.measure(*args)


class Modify(OnGradients):
    def _do(self, accumulator: Accumulator, *args: Any) -> None:
        accumulator.change(*args)


class Clear(OnGradients):
    _catches_up = False

    def _do(self, accumulator: Accumulator, *args: Any) -> None:
        accumulator.clear(*args)


class ZeroGrad(OnGradients):
    """Unlike `Clear`, it clears a shared `.grad` for everybody."""

    _catches_up = False

    def _do(self, accumulator: Accumulator, *args: Any) -> None:
        if accumulator.kept is None:
            self._target.contributors.zero_grad(*args)
        accumulator.clear(must=True)


class Prepare(OnGradients):
    def _do(self, accumulator: Accumulator, *args: Any) -> Any:
        return self._prepare(accumulator, *args)

    def _prepare(self, accumulator: Accumulator, token: int, unscaling: ElementwiseOps) -> tuple[bool, bool]:
        """Whether all gradients are finite, and whether any optimizer is there for them."""
        accumulator.check()
        gradients = accumulator.gradients(must=bool(unscaling))
        arithmetic.change(gradients, unscaling)
        self._target.prepared[accumulator] = token
        answers = [(arithmetic.are_finite(gradients), accumulator.kept is not None)]
        answers += [proxies.prepare(branches, token, unscaling) for proxies, branches in accumulator.open_branches()]
        return all(each[0] for each in answers), any(each[1] for each in answers)

    def _commit(self, accumulator: Accumulator, token: int) -> None:
        """Calls that led here by several ways have several accumulators, whose sum is the gradient."""
        target = self._target
        total: KeptGradients = {}
        for each in [each for each, its_token in target.prepared.items() if its_token == token]:
            del target.prepared[each]
            add_up(total, each.kept or {})
        branches = accumulator.open_branches()
        target.steps += bool(branches)
        if total and target.optimizer is not None:
            with target.grad_swap.of(total):
                target.optimizer.step()
        # All leave before this handler pauses, so that no call sees the new weights here and the old ones there.
        for finish in [proxies.start_commit(each, token) for proxies, each in branches]:
            finish()


class Commit(Prepare):
    _catches_up = False

    def _do(self, accumulator: Accumulator, *args: Any) -> None:
        self._commit(accumulator, *args)


class OptimizerStep(Prepare):
    def _do(self, accumulator: Accumulator, *args: Any) -> bool:
        """False if a gradient is not finite. Whatever becomes of a step that has begun, its gradients are gone."""
        if accumulator.kept is None and (accumulator.is_in_grad or not (accumulator.branches or accumulator.problem)):
            raise ValueError(_NO_OPTIMIZER)
        token, is_empty = secrets.randbits(62), not accumulator.has_gradients
        try:
            is_finite, has_optimizer = self._prepare(accumulator, token, *args)
            if is_finite and has_optimizer:
                self._commit(accumulator, token)
        except BaseException:
            with contextlib.suppress(TensorlinkError):
                accumulator.clear(must=False)
            raise
        if not has_optimizer and not is_empty:
            raise ValueError(_NO_OPTIMIZER)
        if not is_finite:
            accumulator.clear(must=False)
        return is_finite


class SetPins(Handler):
    """Its head says all."""

    def _compute(self, turn: Turn) -> None:
        pass
