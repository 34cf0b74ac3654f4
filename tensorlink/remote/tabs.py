"""The caller's side of its gradients at the owner. A *tab* is what it knows of one account there.

A `RemoteModule` has one tab of its own. If it is part of a served target, it has another for each of that service's
callers, so that each one's step applies only what its own backward passes gave.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import GradientError, PeerLost
from .._torch import keeps_graph
from . import messages
from .arithmetic import Chain
from .graphs import Gradients
from .line import Line
from .messages import BACKWARD, CHANGE, CLEAR, COMMIT, MEASURE, PREPARE, STEP, ZERO_GRAD, TabState
from .releases import Hold
from .turns import current_turn

if TYPE_CHECKING:
    from .._calls.requests import Sender
    from .accounts import Account


class Tab:
    has_gradients = False
    has_failed = False
    is_passed_over = False  # one of the caller's own optimizers has stepped, and left these for `remote.step()`
    is_set_aside = False  # they were then cleared, which takes effect at the next backward pass, unless a step is first
    owner: "Sender | None" = None
    changes = 0

    is_half = False  # some come from calls under float16 autocast
    is_unscaled = False
    overflow: torch.Tensor | None = None  # the flag of a `GradScaler` that has looked at them
    scaler_round: object = None  # in which the last backward pass ran

    def __init__(self, line: Line) -> None:
        self.hold = Hold(line.releases, is_over=True)

    @property
    def is_open(self) -> bool:
        return self.has_gradients or self.has_failed

    def state(self, was_cleared: bool = False) -> TabState:
        self.hold.is_over = False
        return TabState(self.hold.number, self.has_gradients and not was_cleared, self.has_failed, was_cleared)

    def reset(self) -> None:
        self.has_gradients = self.has_failed = self.is_passed_over = self.is_set_aside = False
        self.is_half = self.is_unscaled = False
        self.overflow = self.scaler_round = None
        self.changes += 1


class Tabs:
    def __init__(self, line: Line) -> None:
        self.own = Tab(line)
        self._line = line
        self._fills = True  # what the last backward pass did
        self._sending = threading.Lock()  # so that no pass overtakes the one that brings news of the tab
        # Those for the callers of a service without an optimizer. Its owner is in charge of them too.
        self._shared: dict[Tab, weakref.ref[Account]] = {}

    def for_call(self, is_forward: bool) -> tuple[TabState, ...]:
        """Those whose gradients the served method will see."""
        if (account := _account()) is not None:
            tabs = account.branches.get(self, [])
        elif is_forward:  # which would otherwise add up those of all callers
            tabs = [self.own]
        else:
            tabs = self.in_view()
        return tuple([tab.state() for tab in tabs if tab.has_gradients])

    def for_backward(self) -> Tab:
        if (account := _account()) is None:
            return self.own
        if self not in account.branches:
            account.branches[self] = [Tab(self._line)]
            if account.kept is None:
                self._adopt_orphans()
                self._shared[account.branches[self][0]] = weakref.ref(account)
        return account.branches[self][0]

    def in_view(self) -> list[Tab]:
        """The open ones that this thread's code means by the module's gradients."""
        account = _account()
        is_private = account is not None and account.kept is not None
        tabs = account.branches.get(self, []) if account and is_private else [self.own, *self._shared]
        return [tab for tab in tabs if tab.is_open]

    def backward(
        self, tab: Tab | None, what: str, graph: int, gradients: Gradients, owner: "Sender", pin: int
    ) -> tuple[Gradients, bool]:
        """The gradients of a call's inputs, and whether its graph is freed. Without a tab, the owner gets none."""
        line, released = self._line, list(self._line.releases.numbers)
        flags: dict[str, Any] = {"retains": keeps_graph(), "accumulates": tab is not None}
        try:
            with self._sending:
                states = () if tab is None else (tab.state(tab.is_set_aside),)
                head = line.head(BACKWARD, states, pin, fills=self._fills and tab is not None, **flags)
                handle = line.send(messages.write_request(head, graph, tuple(gradients), {}, released))
                if tab is not None and tab.is_set_aside:
                    tab.reset()
                elif tab is not None:
                    tab.has_failed = False
            results, is_freed, fills = messages.read_gradients(head, line.finish(handle, what))
            if tab is not None:
                tab.has_gradients |= fills
                tab.owner, tab.is_passed_over, self._fills = owner, False, fills
                tab.changes += 1
        except BaseException:
            if tab is not None:
                tab.has_failed, tab.owner = True, owner
            raise
        line.releases.confirm(released)
        return results, is_freed

    def step(self, tabs: Sequence[Tab], unscaling: Chain, pin: int, new_pins: tuple[int, ...]) -> bool:
        """False if a gradient was not finite, and nothing was applied."""
        tabs = tabs or [self._idle()]
        head, before = self._line.head(STEP, _states(tabs), pin, new_pins), [tab.changes for tab in tabs]
        try:
            self._check_owner(tabs)
            is_finite: bool = self._line.ask(head, "step()", unscaling)
        except (PeerLost, GradientError):  # the program is told that they are gone
            self._abandon(tabs)
            raise
        for tab, changes in zip(tabs, before, strict=True):
            has_more = tab.changes != changes and tab.has_gradients  # another thread's pass may have come after it
            tab.reset()
            tab.has_gradients = has_more
        return is_finite

    def prepare(self, tabs: Sequence[Tab], token: int, unscaling: Chain) -> tuple[bool, bool]:
        self._check_owner(tabs)
        answer: tuple[bool, bool] = self._ask(PREPARE, tabs, "step()", token, unscaling)
        return answer

    def start_commit(self, tabs: Sequence[Tab], token: int) -> Callable[[], None]:
        handle = self._line.start(self._line.head(COMMIT, _states(tabs)), token)

        def finish() -> None:
            self._line.finish(handle, "step()")
            for tab in tabs:
                tab.reset()

        return finish

    def zero_grad(self, set_to_none: bool) -> None:
        self._clear(ZERO_GRAD, self.in_view() or [self._idle()], set_to_none)

    def clear(self, tabs: Sequence[Tab], must: bool = True) -> None:
        """An owner that has gone has taken the gradients with it."""
        self._abandon([tab for tab in tabs if tab.is_open and tab.owner is not None and tab.owner.has_gone])
        if tabs := [tab for tab in tabs if tab.is_open]:
            try:
                self._clear(CLEAR, tabs, must)
            except PeerLost:
                self._abandon(tabs)

    def measure(self, tabs: Sequence[Tab], chain: Chain, reduction: str, order: float) -> float:
        self._check_owner(tabs)
        return float(self._ask(MEASURE, tabs, "a look at the gradients", chain, reduction, order))

    def change(self, tabs: Sequence[Tab], chain: Chain) -> None:
        self._check_owner(tabs)
        with _in_doubt_after_failure(tabs):
            self._ask(CHANGE, tabs, "a change of the gradients", chain)
        for tab in tabs:
            tab.changes += 1

    def _ask(self, action: str, tabs: Sequence[Tab], what: str, *args: Any) -> Any:
        result = self._line.ask(self._line.head(action, _states(tabs)), what, *args)
        for tab in tabs:
            tab.has_failed = False
        return result

    def _clear(self, action: str, tabs: Sequence[Tab], argument: bool) -> None:
        with _in_doubt_after_failure(tabs):
            self._line.ask(self._line.head(action, _states(tabs)), "zero_grad()", argument)
        for tab in tabs:
            tab.reset()

    def _idle(self) -> Tab:
        """One to name in a request, when none is open."""
        account = _account()
        return self.for_backward() if account is not None and account.kept is not None else self.own

    def _check_owner(self, tabs: Sequence[Tab]) -> None:
        for tab in tabs:
            if tab.has_gradients and tab.owner is not None:
                tab.owner.check(f"the gradients have gone with the owner of the service {self._line.key!r}")

    def _abandon(self, tabs: Sequence[Tab]) -> None:
        for tab in tabs:
            tab.hold = Hold(self._line.releases, is_over=True)
            tab.reset()

    def _adopt_orphans(self) -> None:
        """What callers have left behind is added up, or each one that has gone would keep an account for good."""
        orphans = [tab for tab, account in list(self._shared.items()) if account() is None]
        for tab in orphans:
            self._shared.pop(tab, None)
        if orphans := [tab for tab in orphans if tab.has_gradients]:
            with contextlib.suppress(PeerLost):
                self.change([self.own, *orphans], ())
            self.own.has_gradients, self.own.owner = True, orphans[0].owner


@contextlib.contextmanager
def _in_doubt_after_failure(tabs: Sequence[Tab]) -> Iterator[None]:
    """The owner may have done it or not, unless it has refused."""
    try:
        yield
    except GradientError:
        raise
    except BaseException:
        for tab in tabs:
            tab.has_failed = tab.is_open
        raise


def _account() -> "Account | None":
    """That of the caller for whom this thread is running a service's job."""
    turn = current_turn()
    return None if turn is None else turn.job.account


def _states(tabs: Sequence[Tab]) -> tuple[TabState, ...]:
    return tuple([tab.state() for tab in tabs])
