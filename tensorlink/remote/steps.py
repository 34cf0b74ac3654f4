"""The jobs on a caller's gradients: applying, clearing, measuring and changing them.

A step that reaches other services has two halves. The first makes sure that every service has all of the caller's
gradients, and that they are finite. Only then does the second apply them.
"""

import contextlib
import secrets
from abc import abstractmethod
from typing import TYPE_CHECKING, Any

from .._base.errors import TensorlinkError
from . import arithmetic
from .accounts import Account, Session, add_up
from .arithmetic import Chain
from .jobs import Job
from .lending import KeptGradients
from .messages import Head
from .target import Target
from .turns import Turn

if TYPE_CHECKING:
    from .._calls.requests import Request

_NO_OPTIMIZER = "the service has no optimizer to step. Give one to tl.serve, as optimizer="


class OnAccounts(Job):
    _catches_up = True

    def __init__(self, request: "Request", head: Head, session: Session, target: Target, args: Any) -> None:
        super().__init__(request, head, session, target)
        self._accounts = [session.open_account(state, target) for state in head.tabs]
        self._args = args

    def runs_alone(self) -> bool:
        return True

    def _compute(self, turn: Turn) -> Any:
        first, *others = self._accounts
        for account, state in zip(self._accounts, self._head.tabs, strict=True) if self._catches_up else ():
            account.catch_up(state)
        first.absorb(others)
        return self._do(first, *self._args)

    @abstractmethod
    def _do(self, account: Account, *args: Any) -> Any: ...


class Measure(OnAccounts):
    def _do(self, account: Account, *args: Any) -> float:
        return account.measure(*args)


class Change(OnAccounts):
    def _do(self, account: Account, *args: Any) -> None:
        account.change(*args)


class Clear(OnAccounts):
    _catches_up = False

    def _do(self, account: Account, *args: Any) -> None:
        account.clear(*args)


class ZeroGrad(OnAccounts):
    """Unlike `Clear`, it clears a shared `.grad` for everybody."""

    _catches_up = False

    def _do(self, account: Account, *args: Any) -> None:
        if account.kept is None:
            self._target.sharers.zero_grad(*args)
        account.clear(must=True)


class Prepare(OnAccounts):
    def _do(self, account: Account, *args: Any) -> Any:
        return self._prepare(account, *args)

    def _prepare(self, account: Account, token: int, unscaling: Chain) -> tuple[bool, bool]:
        """Whether all gradients are finite, and whether any optimizer is there for them."""
        account.check()
        gradients = account.gradients(must=bool(unscaling))
        arithmetic.change(gradients, unscaling)
        self._target.prepared[account] = token
        answers = [(arithmetic.are_finite(gradients), account.kept is not None)]
        answers += [tabs.prepare(branches, token, unscaling) for tabs, branches in account.open_branches()]
        return all(each[0] for each in answers), any(each[1] for each in answers)

    def _commit(self, account: Account, token: int) -> None:
        """Calls that led here by several ways have several accounts, whose sum is the gradient."""
        target = self._target
        total: KeptGradients = {}
        for each in [each for each, its_token in target.prepared.items() if its_token == token]:
            del target.prepared[each]
            add_up(total, each.kept or {})
        branches = account.open_branches()
        target.steps += bool(branches)
        if total and target.optimizer is not None:
            with target.lending.of(total):
                target.optimizer.step()
        # All leave before this job pauses, so that no call sees the new weights here and the old ones there.
        for finish in [tabs.start_commit(each, token) for tabs, each in branches]:
            finish()


class Commit(Prepare):
    _catches_up = False

    def _do(self, account: Account, *args: Any) -> None:
        self._commit(account, *args)


class Step(Prepare):
    def _do(self, account: Account, *args: Any) -> bool:
        """False if a gradient is not finite. Whatever becomes of a step that has begun, its gradients are gone."""
        if account.kept is None and (account.is_in_grad or not (account.branches or account.problem)):
            raise ValueError(_NO_OPTIMIZER)
        token, is_empty = secrets.randbits(62), not account.has_gradients
        try:
            is_finite, has_optimizer = self._prepare(account, token, *args)
            if is_finite and has_optimizer:
                self._commit(account, token)
        except BaseException:
            with contextlib.suppress(TensorlinkError):
                account.clear(must=False)
            raise
        if not has_optimizer and not is_empty:
            raise ValueError(_NO_OPTIMIZER)
        if not is_finite:
            account.clear(must=False)
        return is_finite


class Pin(Job):
    """Its head says all."""

    def __init__(self, request: "Request", head: Head, session: Session, target: Target, args: Any) -> None:
        super().__init__(request, head, session, target)

    def _compute(self, turn: Turn) -> None:
        pass
