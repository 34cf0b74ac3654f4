"""One `send` or `isend`, from the snapshot to the token."""

import copy
import weakref

import torch

from .._base.errors import TensorlinkError
from .._base.keys import check_data_key, parse_key
from .._base.settings import check_grad_mode
from .._core.core import Core
from .._core.frames import FOR_AUTOGRAD, FOR_HAND, FOR_REQUEST, NO_REPLY
from .._core.operation import Operation
from .._core.sends import Outbox, Send, Slot
from .._runtime.lifetime import await_handover, dropped
from .._runtime.member import Member
from .._torch import backward_pass_id, outside_graphs
from .._values.capture import Flattened
from .._values.encode import flatten
from . import group
from .autograd import attach_send, plain_token, refuse_replay
from .handles import Handle
from .replies import reply_by_hand
from .snapshot import snapshot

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
        if send is not None:
            send.handle = weakref.ref(self)

    @outside_graphs
    def wait(self, timeout: float | None = None) -> torch.Tensor:
        """The token, once `send` would return it. `timeout` replaces the call's. A timeout leaves the send pending."""
        if not self._operation.done or self._operation.error is not None:
            self._member.call(self._await_credit, self._member.settings.limit(timeout, self._timeout))
        self._is_final, self._hold = True, None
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

    def _withdraw(self) -> bool:
        return self.cancel() or self._send is None or not self._send.admitted

    def _cancel(self, send: Send) -> bool:
        if self._member.is_running and not self._is_final:
            self._member.step(Core.cancel_send, send)
        return send.cancelled


def finish(member: Member, key: str, send: Send, token: torch.Tensor, timeout: float) -> torch.Tensor:
    """The end of a blocking send that has no credit yet."""
    handle = SendHandle(member, key, send, token, timeout)
    try:
        return handle.wait()
    except TensorlinkError:
        if handle._withdraw():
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
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
    box = member.outboxes.get(key) if type(key) is str else None
    if box is None:  # else the key has been checked
        key, is_gradient = parse_key(key)
        if is_gradient:
            reply_by_hand(member, key, value, compress)
            return None, plain_token()
        if dropped:
            await_handover(member, key)
    if key in member.served:
        box = None  # so that it goes by way of the core, which refuses it
    if backward_pass_id() >= 0:
        refuse_replay(key)
    differentiable = grad != "off" and torch.is_grad_enabled()
    by_hand = differentiable and grad == "manual"
    try:
        flat = flatten(
            value, differentiable, member.cuda, compress, False, by_hand, None if box is None else box.recent
        )
    except (TypeError, ValueError) as error:
        raise refusal(key, error) from error.__cause__
    if by_hand:  # the core keeps the order in which such gradients are handed out
        return member.call(submit, member, key, flat, FOR_HAND)[0], plain_token()
    if not flat.trainable:
        has_left = box is not None and box.try_send(flat, None)
        return None if has_left else member.call(submit, member, key, flat, NO_REPLY)[0], plain_token()
    send, slot = send_for_reply(member, key, box, flat, FOR_AUTOGRAD)
    return send, attach_send(member, slot, flat.trainable, timeout)


def send_for_reply(
    member: Member, key: str, box: Outbox | None, flat: Flattened, wants: int
) -> tuple[Send | None, Slot]:
    if box is not None and box.try_send(flat, slot := Slot(box, wants)):
        return None, slot
    return member.call(submit, member, key, flat, wants)  # type: ignore[return-value]


def refusal(key: str, error: Exception, verb: str = "send on") -> Exception:
    return type(error)(f"cannot {verb} {key!r}: {error}")


def discard(member: Member, key: str) -> int:
    member.check()
    return member.step(Core.discard, check_data_key(key, "discard()"))


def submit(member: Member, key: str, flat: Flattened, wants: int) -> tuple[Send | None, Slot | None]:
    """Needs the lock."""
    member.check()
    if key not in member.outboxes:
        member.poll()  # for an announcement, or the news that the key is published or served
    if key in member.served and wants != FOR_REQUEST:
        group.catch_up(member)  # its service may just have ended
        member.check()
    link, leaves_at_once = member.way_out(key)
    payload = snapshot(member, flat, link, leaves_at_once)
    send, slot = member.step(Core.send, key, wants, flat.layout, payload, flat.nbytes)
    if payload.is_borrowed:
        member.finish_sending(link)
    if send is not None and send.error is not None:
        raise copy.copy(member.step(Core.collect_error, send))
    return send, slot
