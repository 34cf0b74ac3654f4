"""The two autograd nodes, one for a whole message on each side, and the backward pass that ends a step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from .._base.errors import GradientError, describe_failure, warn
from .._base.keys import GRAD_SUFFIX
from .._protocol.core import Core
from .._protocol.gradients import Gradient, OwedGradient
from .._protocol.mailboxes import Message
from .._runtime.member import Member
from .._torch import in_backward_pass, outside_graphs, run_first, span
from .._values.decode import Decoder
from .answers import answer_from_autograd, await_answer
from .owners import current_owner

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
        _spare_tokens.extend(map(torch.Tensor.clone, [_ANCHOR] * _TOKEN_BATCH))
    return token


def attach_send(member: Member, gradient: Gradient, tensors: list[torch.Tensor], timeout: float) -> torch.Tensor:
    message = _SentMessage(member, gradient, tensors, timeout)
    token: torch.Tensor = _Send.apply(message, *tensors)  # type: ignore[no-untyped-call]
    return token


def attach_recv(
    member: Member, owed: OwedGradient, tensors: list[torch.Tensor], after: Sequence[torch.Tensor]
) -> Sequence[torch.Tensor]:
    # The tensors go in as a list, so that they come out as new results that accept in-place operations.
    message = _ReceivedMessage(member, owed)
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
    return any(not send.is_spent for send in sends)


def backward(member: Member, roots: Sequence[torch.Tensor]) -> None:
    for root in roots:
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"backward() takes losses and tokens, not a {type(root).__name__}; unpack a list with *")
        if root.numel() != 1:
            raise ValueError(f"backward() takes losses and tokens, not a tensor of shape {tuple(root.shape)}")
    roots = list({id(root): root for root in roots if root.requires_grad}.values())
    reached = {getattr(getattr(each, "message", None), "owed", None) for each in _graph(roots)}
    member.check()
    received = member.call(member.read, Core.owed_by, current_owner())
    was_multithreaded = torch.autograd.is_multithreading_enabled()
    try:
        # First, because the senders may need these answers before they can give the ones that we wait for.
        _decline(member, [owed for owed in received if owed not in reached])
        # On this thread, because a token that waited on a device's one engine thread would stall every pass.
        with torch.autograd.set_multithreading_enabled(False):
            if roots:
                torch.autograd.backward(roots)
        _decline(member, received)
    except BaseException as error:
        torch.autograd.set_multithreading_enabled(was_multithreaded)  # it may have struck as that was to be restored
        _decline(member, received, describe_failure(error))
        raise


def _decline(member: Member, gradients: list[OwedGradient], failure: str | None = None) -> None:
    def decline_all() -> None:
        for owed in gradients:
            if member.is_running:
                member.step(Core.decline, owed, failure)

    if any(owed.is_open for owed in gradients):
        member.call(decline_all)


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

    is_spent = True  # until it is complete

    def __init__(self, member: Member, gradient: Gradient, tensors: list[torch.Tensor], timeout: float) -> None:
        self.member = member
        self.gradient = gradient
        self.devices = [tensor.device for tensor in tensors]
        self.timeout = timeout
        self.is_spent = False  # a backward pass has taken the gradient

    def take_answer(self) -> Message | None:
        """None stands for no gradient. Needs the lock."""
        await_answer(self.member, self.gradient, self.timeout)
        if self.is_spent:
            raise GradientError(
                f"this is a second backward pass through the message on {self.gradient.send.box.key!r}, which has one "
                "gradient only. Run one pass over all the losses and tokens, or send the value again"
            )
        return self.gradient.answer

    def __del__(self) -> None:
        if not self.is_spent and not self.member.is_inherited:
            self.gradient.callbacks.append(_warn_if_wasted)
            _warn_if_wasted(self.gradient)


def _warn_if_wasted(gradient: Gradient) -> None:
    if (answer := gradient.answer) is not None:
        gradient.answer = None
        warn(
            f"a gradient for {gradient.send.box.key!r} came from {answer.peer.info.name!r}, but the "
            "token that send() returned was dropped without a backward pass. Call token.backward(), "
            "pass it as recv(after=token), or send with grad='off'"
        )


class _ReceivedMessage:
    """Lives as long as anything computed from the received value."""

    owed: OwedGradient | None = None

    def __init__(self, member: Member, owed: OwedGradient) -> None:
        self.member = member
        self.owed = owed

    def __del__(self) -> None:
        owed = self.owed
        if owed is not None and owed.is_open and self.member.is_running:
            self.member.decline_soon(owed)
            if owed.peer.departure is None:
                warn(
                    f"the value received on {owed.key!r} was dropped without a backward pass, so "
                    f"{owed.peer.info.name!r} gets no gradient. If that is meant, receive it under torch.no_grad() "
                    "or with grad='off', or keep it until client.backward(loss) has ended the step",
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
        key = message.gradient.send.box.key
        _refuse_create_graph(key)
        if scale is not None and scale.item() != 1:  # None comes by way of `after=`
            raise GradientError(
                f"a gradient of {scale.item():g} flowed into the token of {key!r}, which stands for the remote "
                "loss and takes only 1. Scale the loss where it is computed, and use each token once"
            )
        with span("recv", key + GRAD_SUFFIX):
            answer = message.member.call(message.take_answer)
        gradients: list[torch.Tensor | None] = [None] * len(message.devices)
        if answer is not None:
            decoder = Decoder(answer.payload, message.member.cuda)
            specs = answer.layout.skeleton
            places = zip(specs if len(message.devices) > 1 else [specs], message.devices, strict=True)
            gradients = [None if spec is None else decoder.tensor(spec, device) for spec, device in places]
        message.is_spent, message.gradient.answer = True, None  # last, so that an interrupted pass can be repeated
        return None, *gradients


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
        message = ctx.message
        _refuse_create_graph(message.owed.key)
        answer_from_autograd(message.member, message.owed, gradients)
        # The engine runs the tokens' nodes all the same, and a token may then also be a root.
        return (None,) * len(ctx.needs_input_grad)
