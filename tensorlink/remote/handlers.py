"""A handler carries out one request. Here are their base class, and those of a call and of its backward pass."""

import contextlib
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.errors import TensorlinkError
from . import messages
from .accumulators import Accumulator, Tenant
from .graphs import Graph
from .history import Stash
from .messages import GRAD, Forgotten, Head, Refused
from .swapping import OnFirstUse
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


class Incoming(NamedTuple):
    """A request that has been opened."""

    request: "Request"
    tenant: Tenant
    target: Target
    graph: Graph  # which begins at its arguments
    head: Head
    number: int  # of the graph that it makes or uses
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Handler(ABC):
    training: bool | None = None
    accumulator: Accumulator | None = None
    _track: "Track | None" = None  # gets the result's tensors that require grad

    def __init__(self, incoming: Incoming) -> None:
        self._request, self._tenant, self._target, self._graph = incoming[:4]
        self._head, self._number, self._args, self._kwargs = incoming[4:]
        self.is_nested = self._head.is_nested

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
        pins, stamp, pin = self._tenant.pins, self._target.stamp(), self._head.pin
        for number in self._head.new_pins:
            pins.setdefault(number, stamp)
        if pin and not any(each.requires_grad for each in self._target.parameters()):
            pins.setdefault(pin, stamp)  # a frozen model is the same after a restart
        if pin and pins.get(pin) != stamp:
            raise Refused(f"its weights are no longer those from when this module was copied. {_COPYING}")


class Forward(Handler):
    _weights: Stash | None = None  # those that it has been using, across a pause

    def __init__(self, incoming: Incoming) -> None:
        super().__init__(incoming)
        head, tenant, target, graph = self._head, self._tenant, self._target, self._graph
        self.training = graph.training = target.mode.switch_for(head.training)
        self._function = target.method(head.method)
        if head.proxies:
            self.accumulator, *self._others = [tenant.open_accumulator(state, target) for state in head.proxies]
        if head.grad_mode == GRAD:
            tenant.graphs[self._number] = graph
            self._track = graph.end_at

    def runs_alone(self) -> bool:
        return len(self._head.proxies) > 1 or (self._weights is not None and bool(self._weights.copies))

    def before_pause(self) -> None:
        self._weights = self._weights or self._target.weights_now()

    def set_up(self, stack: contextlib.ExitStack) -> None:
        super().set_up(stack)
        if self._weights is not None and self._weights.copies:  # a nested step has come during the pause
            stack.enter_context(self._target.rewound(self._weights, is_checked=True))
        else:
            self._weights = None
        if self.accumulator is not None:
            self.accumulator.absorb(self._others)
            if self.accumulator.kept is not None and not self._target.is_concurrent:
                stack.enter_context(self._target.grad_swap.of(self.accumulator.kept))

    def run(self, turn: Turn) -> None:
        super().run(turn)
        if self._graph.is_freed:
            self._tenant.graphs.pop(self._number, None)

    def _compute(self, turn: Turn) -> Any:
        head, target = self._head, self._target
        self._graph.stashes = target.before_call(head.grad_mode == GRAD)
        swaps = target.is_concurrent and target.optimizer is not None and (head.proxies or head.method != "forward")
        if head.grad_mode == GRAD and not head.autocast and not swaps:
            return self._function(*self._args, **self._kwargs)
        with contextlib.ExitStack() as stack:
            target.thread_modes.enter(stack, head)
            if swaps:
                kept = None if self.accumulator is None else self.accumulator.kept
                stack.enter_context(OnFirstUse(turn, target.grad_swap, kept))
            return self._function(*self._args, **self._kwargs)

    def _finish(self) -> None:
        if self._head.pin in self._tenant.pins:  # what a copy's own call changes is no surprise to it
            self._tenant.pins[self._head.pin] = self._target.stamp()


class Backward(Handler):
    def __init__(self, incoming: Incoming) -> None:
        super().__init__(incoming)
        head, tenant, target = self._head, self._tenant, self._target
        if self._number not in tenant.graphs:
            raise Forgotten("the graph of a call from before that has gone")
        self._graph = tenant.graphs[self._number]
        self.training = self._graph.training  # checkpointed layers run again
        self._is_caught_up = not any(state.has_failed or state.was_cleared for state in head.proxies)
        if head.accumulates:
            self.accumulator = tenant.open_accumulator(head.proxies[0], target)

    def runs_alone(self) -> bool:
        return not self._is_caught_up or any(stash.copies for stash in self._graph.stashes)

    def set_up(self, stack: contextlib.ExitStack) -> None:
        super().set_up(stack)
        for stash in self._graph.stashes:
            if stash.copies:
                stack.enter_context(self._target.rewound(stash))
        if self._is_caught_up and self.accumulator is not None and self.accumulator.kept is not None:
            stack.enter_context(self._target.grad_swap.of(self.accumulator.kept))

    def _compute(self, turn: Turn) -> Any:
        head, accumulator, target = self._head, self.accumulator, self._target
        if accumulator is not None and not self._is_caught_up:
            accumulator.catch_up(head.proxies[0])
            self._is_caught_up = True
            if accumulator.kept is not None:
                turn.add(target.grad_swap.of(accumulator.kept))
        shares = accumulator is not None and accumulator.kept is None and self._shares(accumulator)
        try:
            gradients = self._graph.backward(self._args, head.accumulates, head.retains)
        finally:
            if shares:
                target.contributors.add(accumulator)
        if is_freed := self._graph.is_freed:
            self._tenant.graphs.pop(self._number, None)
        fills = accumulator is not None and (accumulator.has_gradients or self._has_filled(accumulator))
        return messages.write_gradients(head, gradients, is_freed, fills)

    def _shares(self, accumulator: Accumulator) -> bool:
        """Whether it may add to a `.grad` that all callers share."""
        target = self._target
        target.find_parameters(self._graph)
        if target.contributors.is_alone(accumulator) and not self._head.pin:
            return True
        if not any(each.requires_grad for each in target.parameters()):
            return False
        if self._head.pin:
            raise Refused(f"it has no optimizer, so a copy's gradients would be added to the original's. {_COPYING}")
        target.contributors.refresh()
        return True

    def _has_filled(self, accumulator: Accumulator) -> bool:
        """While they are swapped in, the gradients are in `.grad`."""
        return accumulator.kept is not None and any(each.grad is not None for each in self._target.parameters())

    def _check_pins(self) -> None:
        """The graph is from before any change."""
