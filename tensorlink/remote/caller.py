"""The caller's side of a call: the request, the result, and the autograd node that stands for the owner's graph."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.graph import get_gradient_edge

from .._base.errors import GradientError, MismatchError, PeerLost, TensorlinkError
from .._client import GroupClient
from .._torch import keeps_graph, outside_graphs, will_run
from . import messages
from .graphs import Gradients, on_device
from .messages import BACKWARD, CALL, GRAD, STEP, ZERO_GRAD, Head
from .releases import Hold, Releases
from .turns import current_turn

if TYPE_CHECKING:
    from .._calls.requests import Envelope, RequestHandle, Sender, Track
    from .._values.plain import Attach

# Stands for the owner's parameters. It makes a result require grad, and only a pass that adds to `.grad` reaches it.
with torch.inference_mode(False):
    _PARAMETERS = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    _ACCUMULATOR = get_gradient_edge(_PARAMETERS).node

_numbers = itertools.count(-1, -1)  # apart from those of requests, since one list releases both


class Caller:
    """What a service tells apart: one `RemoteModule`, with its own gradients."""

    def __init__(self, key: str, client: GroupClient, timeout: float | None, compress: str | None) -> None:
        self.key = key
        self.releases = Releases(key, client)
        self.trains = True  # whether its calls give the owner's parameters gradients
        self._client = client
        self._timeout = timeout
        self._compress = compress
        self._number = next(_numbers)
        self._hold = Hold(self.releases, self._number, is_over=True)  # on the gradients that the service keeps for us
        self._has_gradients = False

    def __deepcopy__(self, memo: object) -> "Caller":
        twin = Caller(self.key, self._client, self._timeout, self._compress)
        twin.trains = self.trains
        return twin

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None) -> Any:
        released, call = self.releases.take(), None
        try:
            call = self._start(method, args, kwargs, training, released)
            return call.result(wait_for(call.handle))
        except BaseException:
            self.releases.add(*released)
            if call is not None:
                call.abandon()
            raise

    def start(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None) -> "Call":
        call = self._start(method, args, kwargs, training, [])
        # The result joins the graph later, and the program may change these in place meanwhile.
        call.inputs = [each.clone() for each in call.inputs]
        return call

    def backward(self, what: str, number: int, gradients: Gradients, accumulates: bool) -> tuple[Gradients, bool]:
        """The gradients of the call's inputs, and whether the owner has freed its graph."""
        self._hold.is_over &= not accumulates  # even a pass that fails may leave some
        head = self._head(BACKWARD, accumulates=accumulates, retains=keeps_graph())
        result = self._ask(head, what, number, *gradients)
        self._has_gradients |= accumulates
        return messages.read_gradients(result)

    def step(self) -> None:
        self._ask(self._head(STEP), "step()", self._has_gradients)
        self._has_gradients = False

    def zero_grad(self, set_to_none: bool) -> None:
        self._ask(self._head(ZERO_GRAD), "zero_grad()", bool(set_to_none))
        self._has_gradients = False

    def read(self, reply: "Envelope", what: str, attach: "Attach | None" = None) -> Any:
        try:
            value = reply.open(attach)
        except MismatchError as error:
            raise MismatchError(f"cannot take the result of {what} from the service {self.key!r}: {error}") from error
        return messages.read_reply(value, self.key, reply.sender.name, what)

    def _start(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool | None, released: list[int]
    ) -> "Call":
        grad_mode = messages.current_grad_mode()
        head = self._head(CALL, method, training, grad_mode, messages.current_autocast())
        request = messages.write_request(head, args, kwargs, released)
        if grad_mode != GRAD:
            return Call(self, method, self._request(request), None)
        inputs: list[torch.Tensor] = []
        return Call(self, method, self._request(request, inputs.extend), inputs)

    def _ask(self, head: Head, what: str, *args: Any) -> Any:
        released, handle = self.releases.take(), None
        try:
            handle = self._request(messages.write_request(head, args, {}, released))
            return self.read(wait_for(handle), what)
        except BaseException as error:
            self.releases.add(*released)
            if isinstance(error, PeerLost):
                self._has_gradients = False  # the program has now been told of their loss
            if handle is not None:
                _take_back(handle)
            raise

    def _head(self, action: str, *details: Any, **flags: Any) -> Head:
        return Head(action, self._number, self._compress, current_turn() is not None, *details, **flags)

    def _request(self, request: object, track: "Track | None" = None) -> "RequestHandle":
        return self._client.request(self.key, request, compress=self._compress, track=track, timeout=self._timeout)


class Call:
    """A request that has been sent. Its hold on the owner's graph passes to the result."""

    def __init__(self, caller: Caller, method: str, handle: "RequestHandle", inputs: list[torch.Tensor] | None) -> None:
        self.handle = handle
        self.inputs = inputs or []  # the arguments' tensors that require grad
        self._caller = caller
        self._what = f"{method}()"
        self._trains = caller.trains
        self._hold = None if inputs is None else Hold(caller.releases, handle.number)

    def result(self, reply: "Envelope") -> Any:
        hold, inputs = self._hold, self.inputs
        self._hold, self.inputs = None, []
        if hold is None:
            return self._caller.read(reply, self._what)
        graph = None

        def attach(outputs: list[torch.Tensor]) -> Any:
            nonlocal graph
            devices = [each.device for each in inputs]
            graph = _RemoteGraph(self._caller, self._what, reply.sender, hold, devices, self._trains)
            # The outputs go in as a list, so that they come out as new results that accept in-place operations.
            return _Remote.apply(graph, outputs, _PARAMETERS if self._trains else None, *inputs)  # type: ignore[no-untyped-call]

        try:
            if torch.is_grad_enabled():
                result = self._caller.read(reply, self._what, attach)
            else:
                with torch.inference_mode(False), torch.enable_grad():  # as it was when the call began
                    result = self._caller.read(reply, self._what, attach)
        except BaseException:
            hold.end()
            raise
        hold.is_over = graph is None
        return result

    def abandon(self) -> None:
        """Now, because the exception's traceback may keep this call alive for long."""
        _take_back(self.handle)
        if self._hold is not None:
            self._hold.end()


def wait_for(handle: "RequestHandle", timeout: float | None = None) -> "Envelope":
    turn = current_turn()
    if turn is None:
        return handle.wait(timeout)
    with turn.giving_way():  # the reply may depend on a call back to this thread's own service
        return handle.wait(timeout)


def _take_back(handle: "RequestHandle") -> None:
    """A request that has found no owner must not run later, when nobody is waiting for it."""
    with contextlib.suppress(TensorlinkError):
        handle.cancel()


class _RemoteGraph:
    """Lives as long as anything computed from the result."""

    def __init__(
        self, caller: Caller, what: str, owner: "Sender", hold: Hold, devices: list[torch.device], trains: bool
    ) -> None:
        self._caller = caller
        self._what = what
        self._owner = owner
        self._hold = hold
        self._devices = devices
        self._trains = trains

    def backward(self, gradients: Gradients) -> Gradients:
        if all(gradient is None for gradient in gradients):
            return [None] * len(self._devices)
        key = self._caller.key
        if torch.is_grad_enabled():
            raise GradientError(
                f"create_graph=True cannot reach into the service {key!r}, because gradients travel as plain tensors. "
                "Have one of its methods take the first derivative, and return that"
            )
        self._owner.check(f"the graph of {self._what} has gone with the owner of the service {key!r}")
        if self._hold.is_over:
            raise GradientError(
                f"this is a second backward pass through {self._what} of the service {key!r}, which has freed that "
                "graph. Add the losses up and run one pass, or give the first one retain_graph=True"
            )
        what, accumulates = f"the backward pass of {self._what}", self._trains and will_run(_ACCUMULATOR)
        try:
            results, self._hold.is_over = self._caller.backward(what, self._hold.number, gradients, accumulates)
        except BaseException:
            if not keeps_graph():  # the owner has used up some of the graph, or soon will
                self._hold.end()
            raise
        return list(map(on_device, results, self._devices))


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _RemoteGraph, outputs: list[torch.Tensor], *edges: torch.Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.graph = graph
        return tuple(outputs)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *ctx.graph.backward(gradients)
