"""Sending gradients back, and waiting for them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from .._base.errors import GradientError, MismatchError, warn
from .._base.keys import GRAD_SUFFIX
from .._memory.payload import EMPTY
from .._protocol.core import Core
from .._protocol.frames import FOR_HAND
from .._protocol.gradients import Gradient, OwedGradient
from .._runtime.member import Member
from .._torch import span
from .._values.capture import Flattened
from .._values.compression import check_compress
from .._values.encode import flatten
from .._values.expect import counts_twice, gradients_in, mirror
from .._values.skeleton import TensorSpec
from .snapshot import lending, snapshot

Gradients = Sequence[torch.Tensor | None]


def answer_from_autograd(member: Member, owed: OwedGradient, gradients: Gradients) -> None:
    """Never waits for a peer, so it is safe on a device's engine thread."""
    with span("send", owed.key + GRAD_SUFFIX):
        answer = _homeward(owed, gradients)
        shaped = mirror(answer, owed.layout) if answer and owed.wants == FOR_HAND else _compact(answer)
        if not _answer(member, owed, shaped, None):
            raise GradientError(
                f"the message on {owed.key!r} from {owed.peer.info.name!r} has been answered already, by an "
                "earlier backward pass or by client.backward(). Add the losses up and run one backward pass"
            )
    if answer is not None and owed.peer.departure is not None:
        warn(f"the gradient of {owed.key!r} has nowhere to go: {owed.peer.departure}")


def answer_by_hand(member: Member, key: str, answer: object, compress: str | None) -> None:
    check_compress(compress)
    while True:
        member.check()
        owed = member.call(member.read, Core.oldest_owed_by, key)
        if owed is None:
            raise GradientError(
                f"there is nothing to answer on {key + GRAD_SUFFIX!r}. Each such send answers one message that "
                f"was received with recv({key!r}, grad='manual') and that expects a gradient"
            )
        shaped = _for_hand(owed, answer) if owed.wants == FOR_HAND else _compact(_for_autograd(owed, answer))
        if _answer(member, owed, shaped, compress):
            break  # else another thread has answered that one meanwhile
    if (departure := owed.peer.departure) is not None:
        member.call(member.step, Core.mark_reported, departure)
        raise departure.error(f"the gradient of {key!r} has nowhere to go")


def await_answer(member: Member, gradient: Gradient, timeout: float) -> None:
    """Needs the lock."""
    while not gradient.done:
        member.wait((gradient,), timeout)
    if gradient.error is not None:
        raise copy.copy(member.step(Core.collect_error, gradient))


def _for_hand(owed: OwedGradient, answer: object) -> object:
    if owed.received and counts_twice(answer, owed.layout, owed.received):
        return mirror(gradients_in(answer, owed.layout, owed.received), owed.layout)
    return answer


def _for_autograd(owed: OwedGradient, answer: object) -> Gradients | None:
    try:
        gradients = gradients_in(answer, owed.layout, owed.received)
    except MismatchError as error:
        raise MismatchError(f"{owed.key + GRAD_SUFFIX!r} for {owed.peer.info.name!r}: {error}") from None
    return _homeward(owed, gradients)


def _homeward(owed: OwedGradient, gradients: Gradients) -> list[torch.Tensor | None] | None:
    """None if all are None."""
    if all(gradient is None for gradient in gradients):
        return None
    return [_sendable(gradient, spec) for gradient, spec in zip(gradients, owed.layout.trainable, strict=True)]


def _compact(gradients: Gradients | None) -> object:
    """A lone gradient travels without a list around it, which is quicker."""
    return gradients[0] if gradients is not None and len(gradients) == 1 else gradients


def _sendable(gradient: torch.Tensor | None, spec: TensorSpec) -> torch.Tensor | None:
    """A gradient travels as a CPU tensor, unless both it and the tensor that was sent are on CUDA devices."""
    if gradient is None or gradient.is_cpu or (gradient.is_cuda and spec.on_cuda):
        return gradient
    return gradient.cpu()


def _answer(member: Member, owed: OwedGradient, answer: object, compress: str | None) -> bool:
    """False if there had been an answer before. By default it is compressed as its message was."""
    compress = compress or owed.layout.compress
    # Apart, because autograd gives both terms of a sum one gradient, and each may become a `.grad` at the sender.
    flat = None if answer is None else flatten(answer, False, member.cuda, compress, apart=True)
    return member.call(send_answer, member, owed, flat)


def send_answer(member: Member, owed: OwedGradient, answer: Flattened | None) -> bool:
    member.check()
    link: Any = owed.peer.link
    payload = EMPTY if answer is None else snapshot(member, answer, link, leaves_at_once=True)
    if not owed.is_open:
        return False
    if answer is None:
        member.step(Core.decline, owed)
    else:
        lending(member, link, lambda: member.step(Core.answer, owed, answer.layout, payload, answer.nbytes))
    return True
