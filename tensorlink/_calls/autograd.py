"""The two autograd nodes, one for a whole message on each side, and the backward pass that ends a step."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from .._base.errors import GradientError, describe_failure
from .._base.finalizers import NOTHING, Finalizer
from .._base.keys import GRAD_SUFFIX
from .._channel import Message
from .._core.core import Core
from .._core.replies import Owed
from .._core.sends import Slot
from .._runtime.member import Member
from .._torch import applier, in_backward_pass, outside_graphs, run_first, span
from .._values.decode import CPU, Blank, Decoder, new_tensor
from .._values.plain import assemble
from .owners import current_owner
from .replies import await_reply, reply_from_autograd

if TYPE_CHECKING:
    from .receive import Receiving

_device_of = attrgetter("device")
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


def attach_send(member: Member, slot: Slot, tensors: list[torch.Tensor], timeout: float) -> torch.Tensor:
    token: torch.Tensor = applier(_SendNode)(_SentMessage(member, slot, tensors, timeout), *tensors)
    return token


def attach_recv(
    receiving: "Receiving", after: Sequence[torch.Tensor], tensors: list[torch.Tensor]
) -> Sequence[torch.Tensor]:
    receiving.kept = message = _ReceivedMessage(receiving.member, receiving.owed)
    # The tensors go in as a list, so that they come out as new results that accept in-place operations.
    attached: Sequence[Any] = applier(_RecvNode)(message, tensors, _ANCHOR, *after)
    # The engine runs the newest ready node first, but counts for each thread. A gradient must never queue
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
    member.check()
    owner = current_owner()
    received = [owed for owed in list(member.ledger.owed) if owed.owner is owner]
    reached = {getattr(getattr(each, "message", None), "owed", None) for each in _graph(roots)} if received else ()
    was_multithreaded = torch.autograd.is_multithreading_enabled()
    try:
        # First, because the senders may need these replies before they can give the ones that we wait for.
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


def _decline(member: Member, debts: list[Owed], failure: str | None = None) -> None:
    def decline_all() -> None:
        for owed in debts:
            member.step_if_running(Core.decline, owed, failure)

    if not member.ledger.owed.keys().isdisjoint(debts):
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


class _SentMessage(Finalizer):
    """Lives as long as the token's graph."""

    __slots__ = ("member", "hold", "slot", "devices", "timeout", "is_spent")

    def __init__(self, member: Member, slot: Slot, tensors: list[torch.Tensor], timeout: float) -> None:
        self.member = member
        self.hold = member.hold()
        self.slot = slot
        self.devices = [*map(_device_of, tensors)]
        self.timeout = timeout
        self.is_spent = False  # a backward pass has taken the gradient
        self.__del__ = member.finalizer(Core.on_token_dropped, slot)


class _ReceivedMessage(Finalizer):
    """Lives as long as anything computed from the received value."""

    __slots__ = ("member", "owed", "hold")

    def __init__(self, member: Member, owed: Owed) -> None:
        self.member = member
        self.owed = owed
        self.hold = member.hold()
        self.__del__ = member.finalizer(Core.on_value_dropped, owed)


def _gradients_in(
    member: Member, reply: Message, devices: list[torch.device], blanks: list[Blank] | None
) -> list[torch.Tensor | None]:
    if reply.layout.is_plain and reply.is_inline and devices.count(CPU) == len(devices):
        gradients = assemble(reply, blanks or [*map(new_tensor, reply.layout.dense)])
        return gradients if len(devices) > 1 else [gradients]
    decoder, specs = Decoder(reply.payload, member.cuda), reply.layout.skeleton
    places = zip(specs if len(devices) > 1 else [specs], devices, strict=True)
    return [None if spec is None else decoder.tensor(spec, device) for spec, device in places]


class _SendNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: _SentMessage, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.message = message
        return _ANCHOR.clone()

    @staticmethod
    @outside_graphs
    def backward(ctx: Any, scale: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        message: _SentMessage = ctx.message
        slot, devices = message.slot, message.devices
        key = slot.box.key
        _refuse_create_graph(key)
        if scale is not None and scale.item() != 1:  # None comes by way of `after=`
            raise GradientError(
                f"a gradient of {scale.item():g} flowed into the token of {key!r}, which stands for the remote "
                "loss and takes only 1. Scale the loss where it is computed, and use each token once"
            )
        guess = slot.box.hint  # as a receive does, it makes the tensors for a gradient like the last while it waits
        blanks = None if guess is None or slot.done else [*map(new_tensor, guess.dense)]
        with span("recv", key + GRAD_SUFFIX):
            await_reply(message.member, slot, message.timeout)
        if message.is_spent:
            raise GradientError(
                f"this is a second backward pass through the message on {key!r}, which has one gradient only. "
                "Run one pass over all the losses and tokens, or send the value again"
            )
        reply = slot.message
        gradients: list[torch.Tensor | None] = [None] * len(devices)
        if reply is not None and reply.layout is not None:
            slot.box.hint = reply.layout if reply.layout.is_plain and reply.is_inline else None
            gradients = _gradients_in(message.member, reply, devices, blanks if reply.layout is guess else None)
        # Last, so that an interrupted pass can be repeated.
        message.is_spent, message.__del__, slot.message, message.hold = True, NOTHING, None, None
        return None, *gradients


class _RecvNode(torch.autograd.Function):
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
        reply_from_autograd(message.member, message.owed, gradients)
        message.__del__, message.hold = NOTHING, None
        # The engine runs the tokens' nodes all the same, and a token may then also be a root.
        return (None,) * len(ctx.needs_input_grad)
