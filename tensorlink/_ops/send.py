"""One `send` or `isend`, from the snapshot to the token."""

from time import monotonic

import torch

from .._base.errors import TensorlinkError
from .._base.keys import parse_key
from .._base.settings import check_grad_mode
from .._protocol.outboxes import Outgoing
from .._protocol.peer import FOR_AUTOGRAD, FOR_HAND, NO_ANSWER
from .._runtime.node import Node
from .._torch import outside_graphs
from .._values.capture import INLINE_BYTES
from .._values.encode import flatten
from .answers import answer_by_hand, blocked_on_receiver
from .autograd import attach_send, plain_token, refuse_replay
from .snapshot import snapshot


def send(node: Node, key: str, value: object, grad: str, timeout: float) -> torch.Tensor:
    message, token = start(node, key, value, grad, timeout)
    if message is None or message.admitted:
        return token
    handle = SendHandle(node, message, token, timeout)
    try:
        return handle.wait()
    except TensorlinkError:
        if handle.cancel() or not message.admitted:
            raise
        return token  # the credit came just after the time limit, so the message has gone
    except BaseException:
        handle.cancel()
        raise


def start(node: Node, key: str, value: object, grad: str, timeout: float) -> tuple[Outgoing | None, torch.Tensor]:
    """The submitted message, or None for a gradient, which never waits; and the token."""
    outboxes, loop = node.outboxes, node.loop
    if grad != "auto":
        check_grad_mode(grad)
    if type(key) is not str or key not in outboxes.boxes:
        key, is_gradient = parse_key(key)
        if is_gradient:
            answer_by_hand(node, key, value)
            return None, plain_token()
        if outboxes.lookups.expects_announcement:
            with loop:
                loop.poll()
    refuse_replay(key)
    differentiable = grad != "off" and torch.is_grad_enabled()
    try:
        flat = flatten(value, differentiable, node.cuda)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot send on {key!r}: {error}") from None
    wants = FOR_HAND if differentiable and grad == "manual" else FOR_AUTOGRAD if flat.trainable else NO_ANSWER
    with loop:
        loop.check()
        if flat.host_size <= INLINE_BYTES and flat.device is None:  # the same bytes on any route
            payload = flat.capture(node.connector.default_pool)
        else:
            payload = snapshot(node, flat, *outboxes.way_out(key))
        message = outboxes.submit(key, flat, payload, wants)
        expected = node.ledger.expect(message) if wants else None
    if expected is not None and wants == FOR_AUTOGRAD:
        return message, attach_send(node, expected, flat.trainable, timeout)
    return message, plain_token()


class SendHandle:
    """A send that may still be waiting for credit."""

    __slots__ = ("_node", "_message", "_token", "_timeout", "_final", "_cancelled")

    def __init__(self, node: Node, message: Outgoing | None, token: torch.Tensor, timeout: float) -> None:
        self._node = node
        self._message = message
        self._token = token
        self._timeout = timeout
        self._final = False  # the caller has been told that it is sent
        self._cancelled = False

    @outside_graphs
    def wait(self, timeout: float | None = None) -> torch.Tensor:
        """The token, as soon as `send` would have returned it. After a timeout the send is still pending."""
        message = self._message
        if message is not None and not message.admitted:
            with self._node.loop:
                self._await_credit(message, self._node.settings.limit(timeout, self._timeout))
        if message is not None and self._cancelled:
            raise TensorlinkError(f"the send on {message.box.key!r} was cancelled")
        self._final = True
        return self._token

    @outside_graphs
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        loop = self._node.loop
        with loop:
            if not self._is_over() and loop.halted is None:
                loop.poll()
            return self._is_over() or loop.halted is not None

    @outside_graphs
    def cancel(self) -> bool:
        """Take the send back. True only if it has had no effect."""
        node, message = self._node, self._message
        with node.loop:
            may_withdraw = message is not None and not (self._final or self._cancelled or node.loop.halted)
            if message is not None and may_withdraw and node.outboxes.withdraw(message):
                node.ledger.stop_expecting(message)
                self._cancelled = True
                node.loop.changed()
            return self._cancelled

    def _is_over(self) -> bool:
        message = self._message
        return message is None or message.admitted or message.failure is not None or self._cancelled

    def _await_credit(self, message: Outgoing, timeout: float) -> None:
        node, began = self._node, monotonic()
        node.waits.until(
            lambda: self._is_over() or node.outboxes.orphaned_by(message, began),
            timeout,
            lambda: blocked_on_receiver("send", message),
        )
        if message.admitted or self._cancelled:
            return
        if message.failure is not None:
            raise node.outboxes.report(message.box, message.failure)
        loss = node.outboxes.orphaned_by(message, began)
        assert loss is not None
        raise loss.error(f"nobody receives on {message.box.key!r}, and a member of the group has gone")
