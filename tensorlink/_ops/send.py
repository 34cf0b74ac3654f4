"""One `send` or `isend`, from the snapshot to the token."""

import copy
from functools import partial

import torch

from .._base.errors import TensorlinkError
from .._base.keys import check_data_key, parse_key
from .._base.settings import check_grad_mode
from .._protocol.core import Core
from .._protocol.frames import FOR_AUTOGRAD, FOR_HAND, NO_ANSWER
from .._protocol.gradients import Gradient
from .._protocol.operation import Operation
from .._protocol.sends import Send
from .._runtime.member import Member
from .._torch import backward_pass_id, outside_graphs
from .._values.capture import Flattened
from .._values.encode import flatten
from . import fast
from .answers import answer_by_hand
from .autograd import attach_send, plain_token, refuse_replay
from .handles import Handle
from .snapshot import lending, snapshot

_ALREADY_DONE = Operation()
_ALREADY_DONE.done = True


class SendHandle(Handle[torch.Tensor]):
    """A send that may still be waiting for credit. `GroupClient.isend` makes it."""

    __module__ = "tensorlink"

    def __init__(self, member: Member, key: str, send: Send | None, token: torch.Tensor, timeout: float) -> None:
        super().__init__(member, key, send or _ALREADY_DONE, timeout)
        self._send = send
        self._token = token
        self._is_final = False  # the caller has been told that it is sent

    @outside_graphs
    def wait(self, timeout: float | None = None) -> torch.Tensor:
        """The token, as soon as `send` would have returned it. After a timeout the send is still pending."""
        if not self._operation.done or self._operation.error is not None:
            self._member.call(self._await_credit, self._member.settings.limit(timeout, self._timeout))
        self._is_final = True
        return self._token

    @outside_graphs
    def cancel(self) -> bool:
        """Take the send back. True only if it has had no effect."""
        return self._send is not None and self._member.call(self._cancel, self._send)

    def _await_credit(self, timeout: float) -> None:
        self._sleep(timeout)
        if self._operation.error is not None:
            # A copy, because a traceback on the stored one would keep this handle alive.
            raise copy.copy(self._member.step(Core.collect_error, self._operation))

    def _cancel(self, send: Send) -> bool:
        if self._member.is_running and not self._is_final:
            self._member.step(Core.cancel_send, send)
        return send.cancelled


def send(member: Member, key: str, value: object, grad: str, timeout: float, compress: str | None) -> torch.Tensor:
    operation, token = start(member, key, value, grad, timeout, compress)
    if operation is None or operation.admitted:
        return token
    handle = SendHandle(member, key, operation, token, timeout)
    try:
        return handle.wait()
    except TensorlinkError:
        if handle.cancel() or not operation.admitted:
            raise
        return token  # the credit came just after the time limit, so the message has gone
    except BaseException:
        handle.cancel()
        raise


def start(
    member: Member, key: str, value: object, grad: str, timeout: float, compress: str | None
) -> tuple[Send | None, torch.Tensor]:
    """The operation, or None if there is nothing to wait for or to take back; and the token."""
    if grad != "auto":
        check_grad_mode(grad)
    key, is_gradient = parse_key(key)
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
    if is_gradient:
        answer_by_hand(member, key, value, compress)
        return None, plain_token()
    if backward_pass_id() >= 0:
        refuse_replay(key)
    differentiable = grad != "off" and torch.is_grad_enabled()
    flat = flatten_for(member, "send on", key, value, differentiable, compress)
    wants = FOR_HAND if differentiable and grad == "manual" else FOR_AUTOGRAD if flat.trainable else NO_ANSWER
    operation, gradient = member.call(submit, member, key, flat, wants)
    if gradient is not None and wants == FOR_AUTOGRAD:
        return operation, attach_send(member, gradient, flat.trainable, timeout)
    return operation, plain_token()


def flatten_for(
    member: Member, verb: str, key: str, value: object, differentiable: bool, compress: str | None
) -> Flattened:
    try:
        return flatten(value, differentiable, member.cuda, compress)
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot {verb} {key!r}: {error}") from error.__cause__


def discard(member: Member, key: str) -> int:
    member.check()
    return member.step(Core.discard, check_data_key(key, "discard()"))


def submit(member: Member, key: str, flat: Flattened, wants: int) -> tuple[Send | None, Gradient | None]:
    if not wants and fast.send(member, key, flat):
        return None, None
    member.check()
    link, leaves_at_once = member.way_out(key)
    if link is None and member.read(Core.is_new, key):
        member.poll()  # for an announcement, or the news that the key is a published one
    payload = snapshot(member, flat, link, leaves_at_once)
    step = partial(member.step, Core.send, key, wants, flat.layout, payload, flat.nbytes)
    operation, gradient = lending(member, link, step) if payload.is_borrowed else step()
    if operation.error is not None:
        raise copy.copy(member.step(Core.collect_error, operation))
    return operation, gradient
