"""Giving the reply that a message wants, and waiting for one. A gradient is a reply."""

import copy
import weakref
from collections.abc import Sequence

import torch

from .._base.errors import GradientError, MismatchError, warn
from .._base.keys import GRAD_SUFFIX
from .._base.limits import MAX_RING_BYTES
from .._core.core import Core
from .._core.frames import FOR_HAND
from .._core.mailboxes import Mailbox
from .._core.replies import Owed
from .._core.sends import Slot
from .._runtime.member import Member
from .._torch import span
from .._values.capture import Flattened
from .._values.compression import check_compress
from .._values.encode import flatten
from .._values.gradients import counts_twice, gradients_in, mirror
from .._values.parts.paths import tensors_by_path
from .snapshot import snapshot

Gradients = Sequence[torch.Tensor | None]

_PASSED_OVER_KEPT = 256  # tensors


def reply_from_autograd(member: Member, owed: Owed, gradients: Gradients) -> None:
    """Never waits for a peer, so it is safe on a device's engine thread."""
    with span("send", owed.key + GRAD_SUFFIX):
        given = _homeward(owed, gradients)
        shaped = mirror(given, owed.layout) if given and owed.wants == FOR_HAND else _compact(given)
        if not _give(member, owed, shaped, None):
            raise GradientError(
                f"the message on {owed.key!r} from {owed.peer.info.name!r} has been answered already, by an "
                "earlier backward pass or by client.backward(). Add the losses up and run one backward pass"
            )
    if given is not None and owed.peer.departure is not None:
        warn(f"the gradient of {owed.key!r} has nowhere to go: {owed.peer.departure}")


def note_manual(box: Mailbox, owed: Owed | None, value: object) -> None:
    """A manual reply skips the messages that expect none. If it was meant for one of them, it would go astray."""
    if owed is None:
        box.passed_over = (*box.passed_over, *map(weakref.ref, tensors_by_path(value).values()))[-_PASSED_OVER_KEPT:]
    else:
        owed.passed_over, box.passed_over = box.passed_over, ()


def reply_by_hand(member: Member, key: str, gradient: object, compress: str | None) -> None:
    check_compress(compress)
    while True:
        member.check()
        owed = member.call(member.read, Core.oldest_owed_by, key)
        if owed is None:
            raise GradientError(
                f"there is nothing to answer on {key + GRAD_SUFFIX!r}. Each such send answers one message that "
                f"was received with recv({key!r}, grad='manual') and that expects a gradient"
            )
        if owed.passed_over:
            _refuse_stray(owed, gradient)
        shaped = _for_hand(owed, gradient) if owed.wants == FOR_HAND else _compact(_for_autograd(owed, gradient))
        if _give(member, owed, shaped, compress):
            break  # else another thread has answered that one meanwhile
    if (departure := owed.peer.departure) is not None:
        member.call(member.step, Core.mark_reported, departure)
        raise departure.error(f"the gradient of {key!r} has nowhere to go")


def await_reply(member: Member, slot: Slot, timeout: float) -> None:
    if not slot.done and (peer := slot.peer) is not None:
        peer.wait(slot, timeout)
    if not slot.done or slot.error is not None:
        member.call(_sleep_for_reply, member, slot, timeout)


def send_reply(member: Member, owed: Owed, value: Flattened | None) -> bool:
    """False if there had been a reply before. None says that there is nothing to give."""
    return owed.peer.try_reply(owed, value) or member.call(_submit_reply, member, owed, value)


def _sleep_for_reply(member: Member, slot: Slot, timeout: float) -> None:
    while not slot.done:
        member.wait((slot,), timeout)
    if slot.error is not None:
        raise copy.copy(member.step(Core.collect_error, slot))


def _submit_reply(member: Member, owed: Owed, value: Flattened | None) -> bool:
    member.check()
    if value is None:
        return member.step(Core.reply, owed, None, None, 0)
    link = owed.peer.link
    payload = snapshot(member, value, link, leaves_at_once=True)
    is_first = member.step(Core.reply, owed, value.layout, payload, value.nbytes)
    if payload.is_borrowed:
        member.finish_sending(link)
    return is_first


def _refuse_stray(owed: Owed, gradient: object) -> None:
    tensors = (reference() for reference in owed.passed_over)
    strays = [each.grad for each in tensors if each is not None and each.is_leaf and each.grad is not None]
    if strays and any(given is stray for given in tensors_by_path(gradient).values() for stray in strays):
        raise GradientError(
            f"this is the gradient of a message on {owed.key!r} that expects none, such as one from an evaluation pass "
            f"or a frozen stage, and it would answer a later one from {owed.peer.info.name!r}. Do not answer such "
            "messages, or receive with grad='auto'"
        )


def _for_hand(owed: Owed, gradient: object) -> object:
    if owed.received and counts_twice(gradient, owed.layout, owed.received):
        return mirror(gradients_in(gradient, owed.layout, owed.received), owed.layout)
    return gradient


def _for_autograd(owed: Owed, gradient: object) -> Gradients | None:
    try:
        gradients = gradients_in(gradient, owed.layout, owed.received or {})
    except MismatchError as error:
        raise MismatchError(f"{owed.key + GRAD_SUFFIX!r} for {owed.peer.info.name!r}: {error}") from None
    return _homeward(owed, gradients)


def _homeward(owed: Owed, gradients: Gradients) -> list[torch.Tensor | None] | None:
    """None if all are None. One travels on the CPU, unless both it and the tensor that was sent are on CUDA devices."""
    sendable, has_any = [], False
    for gradient, spec in zip(gradients, owed.layout.trainable, strict=True):
        if gradient is not None:
            has_any = True
            if not gradient.is_cpu and not (gradient.is_cuda and spec.on_cuda):
                gradient = gradient.cpu()
            elif gradient.layout is torch.strided and 0 in gradient.stride() and gradient.nbytes <= MAX_RING_BYTES:
                gradient = gradient.contiguous()  # a sum's is expanded, and a wire takes only bytes in order
        sendable.append(gradient)
    return sendable if has_any else None


def _compact(gradients: Gradients | None) -> object:
    """A lone gradient travels without a list around it, which is quicker."""
    return gradients[0] if gradients is not None and len(gradients) == 1 else gradients


def _give(member: Member, owed: Owed, gradient: object, compress: str | None) -> bool:
    """False if there had been a reply before. By default it is compressed as its message was."""
    compress = compress or owed.layout.compress
    # Apart, because autograd gives both terms of a sum one gradient, and each may become a `.grad` at the sender.
    flat = None if gradient is None else flatten(gradient, False, member.cuda, compress, True, False, owed.recent)
    return send_reply(member, owed, flat)
