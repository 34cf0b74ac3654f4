"""Sending gradients back, and waiting for them."""

from collections.abc import Sequence
from time import monotonic

import torch

from .._base.errors import GradientError, MismatchError, warn
from .._base.keys import GRAD_SUFFIX
from .._protocol.departures import Loss
from .._protocol.gradients import Debt, Expected
from .._protocol.outboxes import Outgoing
from .._protocol.peer import FOR_HAND, Message
from .._runtime.node import Node
from .._runtime.waits import Blocked
from .._torch import span
from .._values.encode import flatten
from .._values.expect import gradients_in, mirror
from .snapshot import snapshot

Gradients = Sequence[torch.Tensor | None]


def answer_from_autograd(node: Node, debt: Debt, gradients: Gradients) -> None:
    """Never blocks, so it is safe on a device's engine thread."""
    with span("send", debt.key + GRAD_SUFFIX):
        answer = _homeward(debt, gradients)
        if answer is not None and debt.wants == FOR_HAND:
            answer = mirror(answer, debt.layout)
        if not _pay(node, debt, answer):
            raise GradientError(
                f"the message on {debt.key!r} from {debt.peer.info.name!r} has been answered already, by an "
                "earlier backward pass or by client.backward(). Add the losses up and run one backward pass"
            )
    if answer is not None and debt.peer.loss is not None:
        warn(f"the gradient of {debt.key!r} has nowhere to go: {debt.peer.loss}")


def answer_by_hand(node: Node, key: str, answer: object) -> None:
    while True:
        with node.loop:
            node.loop.check()
            debt = node.ledger.oldest_by_hand(key)
        if debt is None:
            raise GradientError(
                f"there is nothing to answer on {key + GRAD_SUFFIX!r}. Each such send answers one message that "
                f"was received with recv({key!r}, grad='manual') and that expects a gradient"
            )
        if _pay(node, debt, answer if debt.wants == FOR_HAND else _for_autograd(debt, answer)):
            break  # else another thread has answered that one meanwhile
    if debt.peer.loss is not None:
        raise debt.peer.loss.error(f"the gradient of {key!r} has nowhere to go")


def await_gradients(node: Node, expected: Expected, timeout: float) -> Message | None:
    """The answer for a token. None stands for "none"."""
    message = expected.message
    key = message.box.key
    began = monotonic()
    with span("recv", key + GRAD_SUFFIX), node.loop:
        if not expected.settled:
            node.waits.until(
                lambda: expected.settled or node.outboxes.orphaned_by(message, began),
                timeout,
                lambda: blocked_on_receiver("gradient", message),
            )
        answer = expected.answer if expected.settled else node.outboxes.orphaned_by(message, began)
        if isinstance(answer, Loss):
            if message.box.failure is not None and message.box.failure.loss is answer:
                message.box.failure = None  # this is the key's next call, so it has been told
            raise answer.error(f"no gradient will come for {key!r}")
        if expected.spent:
            raise GradientError(
                f"this is a second backward pass through the message on {key!r}, which has one gradient only. "
                "Run one pass over all the losses and tokens, or send the value again"
            )
        expected.spent, expected.answer = True, None
        if answer is not None:
            node.stats.count(key + GRAD_SUFFIX, answer.route, answer.layout.nbytes)
        return answer


def blocked_on_receiver(kind: str, message: Outgoing) -> Blocked:
    box = message.box
    receiver = box.receiver if message.peer is None else message.peer.info
    notes = []
    if receiver is None:
        notes.append("Nobody receives on that key.")
    if kind == "send":
        notes.append(f"{box.unread} messages of {box.unread_bytes:,} bytes are unread, above max_pending_bytes.")
    return Blocked(kind, box.key, [receiver] if receiver else [], notes)


def _for_autograd(debt: Debt, answer: object) -> Gradients | None:
    try:
        gradients = gradients_in(answer, debt.layout)
    except MismatchError as error:
        raise MismatchError(f"{debt.key + GRAD_SUFFIX!r} for {debt.peer.info.name!r}: {error}") from None
    return _homeward(debt, gradients)


def _homeward(debt: Debt, gradients: Gradients) -> list[torch.Tensor | None] | None:
    """None if all are None. The gradient of a CPU tensor returns as one, wherever the tensor was received."""
    if all(gradient is None for gradient in gradients):
        return None
    pairs = zip(gradients, debt.layout.trainable, strict=True)
    return [each.cpu() if each is not None and each.is_cuda and not spec.on_cuda else each for each, spec in pairs]


def _pay(node: Node, debt: Debt, answer: object) -> bool:
    """False if the debt had been paid before."""
    value = flatten(answer, cuda=node.cuda)
    with node.loop:
        node.loop.check()
        payload = snapshot(node, value, debt.peer.link, leaves_at_once=True)
        if not debt.is_open:
            return False
        if answer is None:
            node.ledger.decline(debt)
        else:
            node.ledger.pay(debt, value, payload)
        return True
