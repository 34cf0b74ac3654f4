"""The requests that a service carries out, and what it keeps for each client between them."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base.errors import TensorlinkError
from . import messages
from .graphs import Graph
from .messages import BACKWARD, CALL, GRAD, RELEASE, STEP, ZERO_GRAD, Forgotten, Head
from .target import KeptGradients, Target
from .turns import Turn

if TYPE_CHECKING:
    from .._calls.requests import Request, Track


class Session:
    """What one client has left with the service. It goes when that client does."""

    def __init__(self) -> None:
        self.graphs: dict[int, Graph] = {}  # by request
        self.gradients: dict[int, KeptGradients] = {}  # by caller


def read_job(request: "Request", session: Session, target: Target) -> "Job | None":
    """None if the request needs no turn, and has been answered."""
    try:
        graph = Graph()
        head, args, kwargs, released = messages.read_request(request.open(graph.begin_at))
        for number in released:
            session.graphs.pop(number, None)
            session.gradients.pop(number, None)
        if head.action == CALL:
            return _Forward(request, head, session, target, graph, args, kwargs)
        if head.action != RELEASE:
            return _JOBS[head.action](request, head, session, target, *args)
        request.reply(messages.returned(None))
    except Exception as error:
        _reply_with_error(request, error)
    return None


def _reply_with_error(request: "Request", error: BaseException) -> None:
    with contextlib.suppress(TensorlinkError):  # our client has ended, which the caller hears of
        request.reply(messages.raised(error))


class Job(ABC):
    training: bool | None = None
    _track: "Track | None" = None  # gets the result's tensors that require grad

    def __init__(self, request: "Request", head: Head, session: Session, target: Target) -> None:
        self.is_nested = head.is_nested
        self._request = request
        self._head = head
        self._session = session
        self._target = target

    def runs_alone(self) -> bool:
        return False

    def set_up(self, stack: contextlib.ExitStack) -> None:
        if self.training is not None:
            stack.enter_context(self._target.mode.switched(self.training))

    def run(self, turn: Turn) -> None:
        try:
            with turn:
                result = self._compute()
            self._request.reply(messages.returned(result), compress=self._head.compress, track=self._track)
        except BaseException as error:  # even SystemExit, which would only end this thread
            _reply_with_error(self._request, error)

    @abstractmethod
    def _compute(self) -> Any: ...


class _Forward(Job):
    def __init__(
        self, request: "Request", head: Head, session: Session, target: Target, graph: Graph, args: Any, kwargs: Any
    ) -> None:
        super().__init__(request, head, session, target)
        self.training = graph.training = target.mode.switch_for(head.training)
        self._function = target.method(head.method)
        self._graph = graph
        self._args = args
        self._kwargs = kwargs
        if head.grad_mode == GRAD:
            session.graphs[request.number] = graph
            self._track = graph.end_at

    def run(self, turn: Turn) -> None:
        super().run(turn)
        if self._graph.is_freed:
            self._session.graphs.pop(self._request.number, None)

    def _compute(self) -> Any:
        head = self._head
        self._graph.moments = self._target.before_call(head.grad_mode == GRAD)
        if head.grad_mode == GRAD and not head.autocast:
            return self._function(*self._args, **self._kwargs)
        with contextlib.ExitStack() as stack:
            self._target.thread_modes.enter(stack, head)
            return self._function(*self._args, **self._kwargs)


class _Backward(Job):
    def __init__(self, request: "Request", head: Head, session: Session, target: Target, *args: Any) -> None:
        super().__init__(request, head, session, target)
        self._number, *self._gradients = args
        if self._number not in session.graphs:
            raise Forgotten("the graph of a call from before that has gone")
        self._graph = session.graphs[self._number]
        self.training = self._graph.training  # checkpointed layers run again
        keeps = head.accumulates and target.optimizer is not None
        self._kept = session.gradients.setdefault(head.caller, {}) if keeps else None

    def runs_alone(self) -> bool:
        return any(moment.copies for moment in self._graph.moments)

    def set_up(self, stack: contextlib.ExitStack) -> None:
        super().set_up(stack)
        for moment in self._graph.moments:
            if moment.copies:
                stack.enter_context(moment.restored())
        if self._kept is not None:
            stack.enter_context(self._target.gradients_of(self._kept))

    def _compute(self) -> Any:
        gradients = self._graph.backward(self._gradients, self._head.accumulates, self._head.retains)
        if is_freed := self._graph.is_freed:
            self._session.graphs.pop(self._number, None)
        return messages.write_gradients(gradients, is_freed)


class _Step(Job):
    def __init__(self, request: "Request", head: Head, session: Session, target: Target, has_gradients: bool) -> None:
        super().__init__(request, head, session, target)
        if target.optimizer is None:
            raise ValueError("the service has no optimizer to step. Give one to tl.serve, as optimizer=")
        if has_gradients and head.caller not in session.gradients:
            raise Forgotten("the gradients that step() was to apply have gone")
        self._optimizer = target.optimizer
        self._kept = session.gradients.get(head.caller)

    def runs_alone(self) -> bool:
        return True

    def _compute(self) -> None:
        if self._kept:
            with self._target.gradients_of(self._kept):
                self._optimizer.step()
            self._kept.clear()


class _ZeroGrad(Job):
    def __init__(self, request: "Request", head: Head, session: Session, target: Target, set_to_none: bool) -> None:
        super().__init__(request, head, session, target)
        if target.optimizer is None and not target.roots:
            raise ValueError("the service has neither an optimizer nor a module whose gradients it could clear")
        self._set_to_none = set_to_none
        self._kept = session.gradients.get(head.caller, {})

    def runs_alone(self) -> bool:
        return True

    def _compute(self) -> None:
        self._kept.clear()
        if self._target.optimizer is None:
            for root in self._target.roots:
                root.zero_grad(self._set_to_none)


_JOBS: dict[str, Callable[..., Job]] = {BACKWARD: _Backward, STEP: _Step, ZERO_GRAD: _ZeroGrad}
