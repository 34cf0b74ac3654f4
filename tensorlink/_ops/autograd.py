"""The two autograd nodes, one for a whole message on each side, and the backward pass that ends a step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._base.errors import GradientError, describe_failure, warn
from .._protocol.gradients import Debt, Expected
from .._runtime.node import Node
from .._torch import in_backward_pass, outside_graphs, run_first
from .._values.decode import Decoder
from .answers import answer_from_autograd, await_gradients

# An exception drops values as it unwinds. This pause lets its text reach the sender first, not "none".
_DROP_DELAY = 0.02
_TOKEN_BATCH = 32

with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)

_spare_tokens: list[torch.Tensor] = []  # made by the batch, since a lone clone costs a quarter of a small send


def plain_token() -> torch.Tensor:
    """A token that is owed nothing. It is no leaf, so it behaves as any other under in-place operations."""
    if not torch.is_grad_enabled():
        return _ANCHOR.clone()
    try:
        return _spare_tokens.pop()
    except IndexError:
        token = _ANCHOR.clone()
    if token.requires_grad and type(token) is torch.Tensor:  # else a mode or transform is on, which would mark them
        _spare_tokens.extend([_ANCHOR.clone() for _ in range(_TOKEN_BATCH)])
    return token


def attach_send(node: Node, expected: Expected, tensors: list[torch.Tensor], timeout: float) -> torch.Tensor:
    message = _SentMessage(node, expected, tensors, timeout)
    token: torch.Tensor = _Send.apply(message, *tensors)  # type: ignore[no-untyped-call]
    return token


def attach_recv(
    node: Node, debt: Debt, tensors: list[torch.Tensor], after: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    # The tensors go in as a list, so that they come out as new results that accept in-place operations.
    message = _ReceivedMessage(node, debt)
    attached: Sequence[Any] = _Recv.apply(message, tensors, _ANCHOR, *after)  # type: ignore[no-untyped-call]
    # The engine runs the newest ready node first, but counts for each thread. An answer must never queue
    # behind a token's wait, whichever thread received the value.
    run_first(attached[0].grad_fn)
    return attached


def refuse_replay(key: str) -> None:
    if in_backward_pass() and torch.is_grad_enabled():
        raise GradientError(
            f"the call on {key!r} is being replayed inside a backward pass, as activation checkpointing does, "
            "and would move the message twice. Checkpoint the modules on either side of it instead"
        )


def is_owed(tokens: Iterable[torch.Tensor]) -> bool:
    sends = (each.message for each in _graph(tokens) if isinstance(getattr(each, "message", None), _SentMessage))
    return any(not send.expected.spent for send in sends)


def backward(node: Node, roots: Sequence[torch.Tensor]) -> None:
    for root in roots:
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"backward() takes losses and tokens, not a {type(root).__name__}; unpack a list with *")
        if root.numel() != 1:
            raise ValueError(f"backward() takes losses and tokens, not a tensor of shape {tuple(root.shape)}")
    roots = list({id(root): root for root in roots if root.requires_grad}.values())
    ledger = node.ledger
    reached = {getattr(getattr(each, "message", None), "debt", None) for each in _graph(roots)}
    with node.loop:
        node.loop.check()
        debts = ledger.of_this_thread()
        # First, because the senders may need these answers before they can give the ones that we wait for.
        for debt in debts:
            if debt not in reached:
                ledger.decline(debt)
    failure = None
    try:
        # On this thread, because a token that waited on a device's one engine thread would stall every pass.
        with torch.autograd.set_multithreading_enabled(False):
            if roots:
                torch.autograd.backward(roots)
    except BaseException as error:
        failure = describe_failure(error)
        raise
    finally:
        with node.loop:
            if node.loop.halted is None:
                for debt in debts:
                    ledger.decline(debt, failure)


def _graph(roots: Iterable[torch.Tensor]) -> Iterator[Any]:
    unvisited = [root.grad_fn for root in roots]
    seen: set[Any] = {None}
    while unvisited:
        function = unvisited.pop()
        if function is not None and function not in seen:
            seen.add(function)
            yield function
            unvisited += [following for following, _ in function.next_functions]


def _refuse_create_graph(key: str) -> None:
    if torch.is_grad_enabled():
        raise GradientError(
            f"create_graph=True cannot reach across {key!r}, because gradients travel as plain tensors. "
            "Take higher derivatives on one side, with torch.autograd.grad(..., inputs=<local tensors>)"
        )


class _SentMessage:
    """Lives as long as the token's graph. Finalizers may run inside any lock, so this one takes none."""

    def __init__(self, node: Node, expected: Expected, tensors: list[torch.Tensor], timeout: float) -> None:
        self.node = node
        self.expected = expected
        self.devices = [tensor.device for tensor in tensors]
        self.timeout = timeout

    def __del__(self) -> None:
        if not self.expected.spent and not self.node.loop.forked:
            self.node.ledger.on_token_dropped(self.expected)


class _ReceivedMessage:
    """Lives as long as anything computed from the received value."""

    def __init__(self, node: Node, debt: Debt) -> None:
        self.node = node
        self.debt = debt

    def __del__(self) -> None:
        debt, loop, ledger = self.debt, self.node.loop, self.node.ledger
        if debt.is_open and debt.peer.loss is None and loop.halted is None and not loop.forked:
            ledger.dropped.append(debt)
            loop.post(lambda: loop.call_later(_DROP_DELAY, ledger.decline_dropped))
            warn(
                f"the value received on {debt.key!r} was dropped without a backward pass, so "
                f"{debt.peer.info.name!r} gets no gradient. If that is meant, receive it under torch.no_grad() "
                "or with grad='off', or end the step with client.backward(loss)",
                stacklevel=2,
            )


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: _SentMessage, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.message = message
        return _ANCHOR.clone()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, scale: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        message: _SentMessage = ctx.message
        key = message.expected.message.box.key
        _refuse_create_graph(key)
        if scale is not None and scale.item() != 1:  # None comes by way of `after=`
            raise GradientError(
                f"a gradient of {scale.item():g} flowed into the token of {key!r}, which stands for the remote "
                "loss and takes only 1. Scale the loss where it is computed, and use each token once"
            )
        answer = await_gradients(message.node, message.expected, message.timeout)
        if answer is None:
            return (None,) * (1 + len(message.devices))
        decoder = Decoder(answer.payload, message.node.cuda)
        places = zip(answer.layout.skeleton, message.devices, strict=True)
        return None, *(None if spec is None else decoder.tensor(spec, device) for spec, device in places)


class _Recv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, message: _ReceivedMessage, tensors: list[torch.Tensor], *edges: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.message = message
        return tuple(tensors)

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        message: _ReceivedMessage = ctx.message
        _refuse_create_graph(message.debt.key)
        answer_from_autograd(message.node, message.debt, gradients)
        # The engine runs the tokens' nodes all the same, and a token may then also be a root.
        return (None,) * len(ctx.needs_input_grad)
