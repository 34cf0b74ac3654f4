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
from .messages import CALL, GRAD
from .releases import RemoteRef
from .requester import take_back
from .scaling import is_half

if TYPE_CHECKING:
    from .._calls.requests import Envelope, RequestHandle, Sender


class RemoteCall:
    """Its reference to the owner's graph passes to the result."""

    handle: "RequestHandle"  # once it has been sent

    def __init__(self, caller: Caller, stand_in: StandIn, method: str, training: bool | None) -> None:
        requester, pin, grad_mode = caller.requester, caller.pin, messages.current_grad_mode()
        self._caller = caller
        self._stand_in = stand_in if stand_in.requires_grad else None
        self._what = f"{method}()"
        self._inputs: list[torch.Tensor] = []  # the arguments' tensors that require grad
        self._ref = RemoteRef(requester.releases) if grad_mode == GRAD else None
        proxies, autocast = caller.proxies.for_call(method == "forward"), messages.current_autocast()
        self._head = requester.head(CALL, proxies, pin.number, tuple(pin.unsent), method, training, grad_mode, autocast)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        requester = self._caller.requester
        try:
            released = list(requester.releases.numbers)
            self._send(args, kwargs, released)
            reply = requester.wait(self.handle)
            if released:
                requester.releases.confirm(released)
            if requester.unclaimed.members:  # the failure of an earlier call may have come only now
                requester.unclaimed.raise_failure()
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
        return self._caller.requester.wait(self.handle, timeout)

    def finalizer(self) -> Task:
        """A built-in that has a later call raise this one's failure."""
        requester = self._caller.requester
        return self.handle.finalizer(requester.unclaimed, partial(_judge, requester.key, self._what))

    def result(self, reply: "Envelope") -> Any:
        caller, ref, inputs, head = self._caller, self._ref, self._inputs, self._head
        if head.new_pins:
            caller.pin.confirm(head.new_pins)
        if ref is None:
            return caller.requester.read(reply, self._what)
        graph = None

        def attach(outputs: list[torch.Tensor]) -> Any:
            nonlocal graph
            devices = [each.device for each in inputs]
            graph = _RemoteGraph(caller, self._what, reply.sender, ref, devices, self._stand_in, head)
            # The outputs go in as a list, so that they come out as new results that accept in-place operations.
            return _Remote.apply(graph, outputs, self._stand_in, *inputs)  # type: ignore[no-untyped-call]

        try:
            if torch.is_grad_enabled():
                result = caller.requester.read(reply, self._what, attach)
            else:
                with torch.inference_mode(False), torch.enable_grad():  # as it was when the call began
                    result = caller.requester.read(reply, self._what, attach)
        except BaseException:
            ref.release()
            raise
        ref.is_released = graph is None
        self._ref, self._inputs = None, []
        return result

    def _send(self, args: tuple[Any, ...], kwargs: dict[str, Any], released: list[int]) -> None:
        requester, ref = self._caller.requester, self._ref
        if requester.unclaimed.members:
            requester.unclaimed.raise_failure()
        request = messages.write_request(self._head, 0 if ref is None else ref.number, args, kwargs, released)
        self.handle = requester.send(request, None if ref is None else self._inputs.extend)

    def _abandon(self) -> None:
        if self._ref is not None:
            self._ref.release()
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
        ref: RemoteRef,
        devices: list[torch.device],
        stand_in: StandIn | None,
        head: messages.Head,
    ) -> None:
        self._caller = caller
        self._what = what
        self._owner = owner
        self._ref = ref
        self._devices = devices
        self._stand_in = stand_in
        self._head = head

    def backward(self, node: Any, gradients: Gradients) -> Gradients:
        """Those of the stand-in and of the inputs."""
        if all(gradient is None for gradient in gradients):
            return [None] * (1 + len(self._devices))
        caller, stand_in, ref = self._caller, self._stand_in, self._ref
        key = caller.requester.key
        if torch.is_grad_enabled():
            raise GradientError(
                f"create_graph=True cannot reach into the service {key!r}, because gradients travel as plain tensors. "
                "Have one of its methods take the first derivative, and return that"
            )
        self._owner.check(f"the graph of {self._what} has gone with the owner of the service {key!r}")
        if ref.is_released:
            raise GradientError(
                f"this is a second backward pass through {self._what} of the service {key!r}, which has freed that "
                "graph. Add the losses up and run one pass, or give the first one retain_graph=True"
            )
        trains = stand_in is not None and stand_in.requires_grad and will_run(node.next_functions[0][0])
        what, proxy = f"the backward pass of {self._what}", caller.proxies.for_backward() if trains else None
        try:
            results, ref.is_released = caller.proxies.backward(
                proxy, what, ref.number, gradients, self._owner, self._head.pin
            )
            if proxy is not None:
                caller.unscaler.after_backward(proxy, bool(self._head.autocast) and is_half(self._head.autocast))
        except BaseException:
            if not keeps_graph():  # the owner has used up some of the graph, or soon will
                ref.release()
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
