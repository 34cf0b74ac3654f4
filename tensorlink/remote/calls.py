"""The caller's side of a call: the request, the result, and the autograd node that stands for the owner's graph."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import GradientError
from .._base.finalizers import Task
from .._torch import keeps_graph, outside_graphs, will_run
from .._torch.stand_ins import StandIn
from . import messages
from .caller import Caller
from .gradient import RemoteGradient
from .graphs import Gradients, on_device
from .line import take_back
from .messages import CALL, GRAD
from .releases import Hold
from .scaling import is_half

if TYPE_CHECKING:
    from .._calls.requests import Envelope, RequestHandle, Sender


class Call:
    """Its hold on the owner's graph passes to the result."""

    handle: "RequestHandle"  # once it has been sent

    def __init__(self, caller: Caller, stand_in: StandIn, method: str, training: bool | None) -> None:
        line, pin, grad_mode = caller.line, caller.pin, messages.current_grad_mode()
        self._caller = caller
        self._stand_in = stand_in if stand_in.requires_grad else None
        self._what = f"{method}()"
        self._inputs: list[torch.Tensor] = []  # the arguments' tensors that require grad
        self._hold = Hold(line.releases) if grad_mode == GRAD else None
        tabs, autocast = caller.tabs.for_call(method == "forward"), messages.current_autocast()
        self._head = line.head(CALL, tabs, pin.number, tuple(pin.unsent), method, training, grad_mode, autocast)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        line = self._caller.line
        try:
            released = list(line.releases.numbers)
            self._send(args, kwargs, released)
            reply = line.wait(self.handle)
            if released:
                line.releases.confirm(released)
            if line.unclaimed.members:  # the failure of an earlier call may have come only now
                line.unclaimed.raise_failure()
            return self.result(reply)
        except BaseException:
            self._abandon()  # now, because the exception's traceback may keep this call alive for long
            raise

    def start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self._send(args, kwargs, [])
            # The result joins the graph later, and the program may change these in place meanwhile.
            self._inputs = [each.clone() for each in self._inputs]
        except BaseException:
            self._abandon()
            raise

    def wait(self, timeout: float | None) -> "Envelope":
        return self._caller.line.wait(self.handle, timeout)

    def finalizer(self) -> Task:
        """A built-in that has a later call raise this one's failure."""
        line = self._caller.line
        return self.handle.finalizer(line.unclaimed, partial(_judge, line.key, self._what))

    def result(self, reply: "Envelope") -> Any:
        caller, hold, inputs, head = self._caller, self._hold, self._inputs, self._head
        if head.new_pins:
            caller.pin.confirm(head.new_pins)
        if hold is None:
            return caller.line.read(reply, self._what)
        graph = None

        def attach(outputs: list[torch.Tensor]) -> Any:
            nonlocal graph
            devices = [each.device for each in inputs]
            graph = _RemoteGraph(caller, self._what, reply.sender, hold, devices, self._stand_in, head)
            # The outputs go in as a list, so that they come out as new results that accept in-place operations.
            return _Remote.apply(graph, outputs, self._stand_in, *inputs)  # type: ignore[no-untyped-call]

        try:
            if torch.is_grad_enabled():
                result = caller.line.read(reply, self._what, attach)
            else:
                with torch.inference_mode(False), torch.enable_grad():  # as it was when the call began
                    result = caller.line.read(reply, self._what, attach)
        except BaseException:
            hold.end()
            raise
        hold.is_over = graph is None
        self._hold, self._inputs = None, []
        return result

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any], released: list[int]) -> None:
        line, hold = self._caller.line, self._hold
        if line.unclaimed.members:
            line.unclaimed.raise_failure()
        request = messages.write_request(self._head, 0 if hold is None else hold.number, args, kwargs, released)
        self.handle = line.send(request, None if hold is None else self._inputs.extend)

    def _abandon(self) -> None:
        if self._hold is not None:
            self._hold.end()
        if hasattr(self, "handle"):
            take_back(self.handle)


def _judge(key: str, what: str, reply: Any, owner: str) -> None:
    messages.read_reply(reply, key, owner, what)


class _RemoteGraph:
    """Lives as long as anything computed from the result."""

    def __init__(
        self,
        caller: Caller,
        what: str,
        owner: "Sender",
        hold: Hold,
        devices: list[torch.device],
        stand_in: StandIn | None,
        head: messages.Head,
    ) -> None:
        self._caller = caller
        self._what = what
        self._owner = owner
        self._hold = hold
        self._devices = devices
        self._stand_in = stand_in
        self._head = head

    def backward(self, node: Any, gradients: Gradients) -> Gradients:
        """Those of the stand-in and of the inputs."""
        if all(gradient is None for gradient in gradients):
            return [None] * (1 + len(self._devices))
        caller, stand_in, hold = self._caller, self._stand_in, self._hold
        key = caller.line.key
        if torch.is_grad_enabled():
            raise GradientError(
                f"create_graph=True cannot reach into the service {key!r}, because gradients travel as plain tensors. "
                "Have one of its methods take the first derivative, and return that"
            )
        self._owner.check(f"the graph of {self._what} has gone with the owner of the service {key!r}")
        if hold.is_over:
            raise GradientError(
                f"this is a second backward pass through {self._what} of the service {key!r}, which has freed that "
                "graph. Add the losses up and run one pass, or give the first one retain_graph=True"
            )
        trains = stand_in is not None and stand_in.requires_grad and will_run(node.next_functions[0][0])
        what, tab = f"the backward pass of {self._what}", caller.tabs.for_backward() if trains else None
        try:
            results, hold.is_over = caller.tabs.backward(tab, what, hold.number, gradients, self._owner, self._head.pin)
            if tab is not None:
                caller.scaling.after_backward(tab, bool(self._head.autocast) and is_half(self._head.autocast))
        except BaseException:
            if not keeps_graph():  # the owner has used up some of the graph, or soon will
                hold.end()
            raise
        own = RemoteGradient.unknown(caller, stand_in) if trains is None and stand_in is not None else None
        return [own, *map(on_device, results, self._devices)]


class _Remote(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _RemoteGraph, outputs: list[torch.Tensor], *edges: torch.Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.graph = graph
        return tuple(outputs)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.graph.backward(ctx, gradients)
