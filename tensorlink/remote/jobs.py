"""The requests that a service carries out: what all of them share, a call, and its backward pass."""

import contextlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from .._base.errors import TensorlinkError
from . import messages
from .accounts import Account, Session
from .graphs import Graph
from .history import Moment
from .lending import OnFirstUse
from .messages import GRAD, Forgotten, Head, Refused
from .target import Target
from .turns import Turn

if TYPE_CHECKING:
    from .._calls.requests import Request, Track

_COPYING = (
    "A deep copy of a RemoteModule has no weights of its own. For a target network or an average, serve a copy of "
    "the module on another key. For another caller of the same weights, make another tl.RemoteModule"
)


def reply_with_error(request: "Request", error: BaseException) -> None:
    with contextlib.suppress(TensorlinkError):  # our client has ended, which the caller hears of
        request.reply(messages.raised(error))


class Job(ABC):
    training: bool | None = None
    account: Account | None = None
    _track: "Track | None" = None  # gets the result's tensors that require grad

    def __init__(self, request: "Request", head: Head, session: Session, target: Target) -> None:
        self.is_nested = head.is_nested
        self._request = request
        self._head = head
        self._session = session
        self._target = target

    @property
    def is_wanted(self) -> bool:
        """One who has closed in good order may still want what it has asked for."""
        return not self._request.sender.has_failed

    def runs_alone(self) -> bool:
        return False

    def set_up(self, stack: contextlib.ExitStack) -> None:
        if self.training is not None:
            stack.enter_context(self._target.mode.switched(self.training))

    def before_pause(self) -> None:  # noqa: B027
        pass

    def run(self, turn: Turn) -> None:
        try:
            if self._head.new_pins or self._head.pin:
                self._check_pins()
            with turn:
                result = self._compute(turn)
            self._finish()
            self._request.reply(messages.returned(result), compress=self._head.compress, track=self._track)
        except BaseException as error:  # even SystemExit, which would only end this thread
            reply_with_error(self._request, error)

    @abstractmethod
    def _compute(self, turn: Turn) -> Any: ...

    def _finish(self) -> None:  # noqa: B027
        """After the turn, and before the reply."""

    def _check_pins(self) -> None:
        pins, stamp, pin = self._session.pins, self._target.stamp(), self._head.pin
        for number in self._head.new_pins:
            pins.setdefault(number, stamp)
        if pin and not any(each.requires_grad for each in self._target.parameters()):
            pins.setdefault(pin, stamp)  # a frozen model is the same after a restart
        if pin and pins.get(pin) != stamp:
            raise Refused(f"its weights are no longer those from when this module was copied. {_COPYING}")


class Forward(Job):
    _weights: Moment | None = None  # those that it has been using, across a pause

    def __init__(
        self,
        request: "Request",
        head: Head,
        session: Session,
        target: Target,
        number: int,
        graph: Graph,
        args: Any,
        kwargs: Any,
    ) -> None:
        super().__init__(request, head, session, target)
        self.training = graph.training = target.mode.switch_for(head.training)
        self._function = target.method(head.method)
        self._number = number
        self._graph = graph
        self._args = args
        self._kwargs = kwargs
        if head.tabs:
            self.account, *self._others = [session.open_account(state, target) for state in head.tabs]
        if head.grad_mode == GRAD:
            session.graphs[number] = graph
            self._track = graph.end_at

    def runs_alone(self) -> bool:
        return len(self._head.tabs) > 1 or (self._weights is not None and bool(self._weights.copies))

    def before_pause(self) -> None:
        self._weights = self._weights or self._target.weights_now()

    def set_up(self, stack: contextlib.ExitStack) -> None:
        super().set_up(stack)
        if self._weights is not None and self._weights.copies:  # a nested step has come during the pause
            stack.enter_context(self._target.rewound(self._weights, is_checked=True))
        else:
            self._weights = None
        if self.account is not None:
            self.account.absorb(self._others)
            if self.account.kept is not None and not self._target.is_concurrent:
                stack.enter_context(self._target.lending.of(self.account.kept))

    def run(self, turn: Turn) -> None:
        super().run(turn)
        if self._graph.is_freed:
            self._session.graphs.pop(self._number, None)

    def _compute(self, turn: Turn) -> Any:
        head, target = self._head, self._target
        self._graph.moments = target.before_call(head.grad_mode == GRAD)
        borrows = target.is_concurrent and target.optimizer is not None and (head.tabs or head.method != "forward")
        if head.grad_mode == GRAD and not head.autocast and not borrows:
            return self._function(*self._args, **self._kwargs)
        with contextlib.ExitStack() as stack:
            target.thread_modes.enter(stack, head)
            if borrows:
                kept = None if self.account is None else self.account.kept
                stack.enter_context(OnFirstUse(turn, target.lending, kept))
            return self._function(*self._args, **self._kwargs)

    def _finish(self) -> None:
        if self._head.pin in self._session.pins:  # what a copy's own call changes is no surprise to it
            self._session.pins[self._head.pin] = self._target.stamp()


class Backward(Job):
    def __init__(
        self, request: "Request", head: Head, session: Session, target: Target, number: int, gradients: Any
    ) -> None:
        super().__init__(request, head, session, target)
        if number not in session.graphs:
            raise Forgotten("the graph of a call from before that has gone")
        self._number = number
        self._gradients = gradients
        self._graph = session.graphs[number]
        self.training = self._graph.training  # checkpointed layers run again
        self._is_caught_up = not any(state.has_failed or state.was_cleared for state in head.tabs)
        if head.accumulates:
            self.account = session.open_account(head.tabs[0], target)

    def runs_alone(self) -> bool:
        return not self._is_caught_up or any(moment.copies for moment in self._graph.moments)

    def set_up(self, stack: contextlib.ExitStack) -> None:
        super().set_up(stack)
        for moment in self._graph.moments:
            if moment.copies:
                stack.enter_context(self._target.rewound(moment))
        if self._is_caught_up and self.account is not None and self.account.kept is not None:
            stack.enter_context(self._target.lending.of(self.account.kept))

    def _compute(self, turn: Turn) -> Any:
        head, account, target = self._head, self.account, self._target
        if account is not None and not self._is_caught_up:
            account.catch_up(head.tabs[0])
            self._is_caught_up = True
            if account.kept is not None:
                turn.add(target.lending.of(account.kept))
        shares = account is not None and account.kept is None and self._shares(account)
        try:
            gradients = self._graph.backward(self._gradients, head.accumulates, head.retains)
        finally:
            if shares:
                target.sharers.add(account)
        if is_freed := self._graph.is_freed:
            self._session.graphs.pop(self._number, None)
        fills = account is not None and (account.has_gradients or self._has_filled(account))
        return messages.write_gradients(head, gradients, is_freed, fills)

    def _shares(self, account: Account) -> bool:
        """Whether it may add to a `.grad` that all callers share."""
        target = self._target
        target.find_parameters(self._graph)
        if target.sharers.is_alone(account) and not self._head.pin:
            return True
        if not any(each.requires_grad for each in target.parameters()):
            return False
        if self._head.pin:
            raise Refused(f"it has no optimizer, so a copy's gradients would be added to the original's. {_COPYING}")
        target.sharers.refresh()
        return True

    def _has_filled(self, account: Account) -> bool:
        """While they are lent, the gradients are in `.grad`."""
        return account.kept is not None and any(each.grad is not None for each in self._target.parameters())

    def _check_pins(self) -> None:
        """The graph is from before any change."""
