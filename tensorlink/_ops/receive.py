"""One `recv` or `irecv`, from its place in line to the value."""

import copy
import time
import weakref
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch

from tensorlink_server.wire.protocol import SHARED

from .._base.errors import LinkTimeout, TensorlinkError
from .._base.keys import GRAD_SUFFIX, check_data_key, parse_key
from .._base.settings import check_grad_mode
from .._memory.payload import EMPTY, Payload
from .._protocol.core import Core
from .._protocol.frames import FOR_REPLY
from .._protocol.gradients import OwedGradient
from .._protocol.mailboxes import Message, Receive
from .._runtime.member import Member
from .._runtime.waits import MOMENT
from .._torch import backward_pass_id, outside_graphs, span
from .._values.decode import Decoder
from .._values.encode import flatten
from .._values.layout import Layout, parse_layout
from .._values.out import fill
from . import fast
from .autograd import attach_recv, refuse_replay
from .expectations import ANYTHING, Expectations, build_unlocked
from .handles import Handle
from .owners import current_owner, current_task

_FILLING_PAUSE = 0.001
_PUT_BACK_SECONDS = 0.2  # after `wait` has made a value, an interrupt may still put its message back
_NOTHING = parse_layout(flatten(None).layout)


class Receiving:
    """A receive, and the making of its value. Unless they say otherwise, its methods need the lock."""

    __slots__ = ("member", "operation", "poster", "has_raised", "_expected", "_grad", "_value")

    def __init__(self, member: Member, key: str, expected: Expectations, grad: str, shared: bool) -> None:
        key, is_gradient = parse_key(key)
        self.member = member
        self.operation = Receive(key + GRAD_SUFFIX if is_gradient else key)
        if shared:
            check_data_key(self.operation.key, "shared=True")
            self.operation.kind = SHARED
        self.poster: Any = None  # the task that made the handle, if there are both
        self.has_raised = False  # the operation's own error
        self._expected = expected
        self._grad = grad
        if grad != "auto":
            check_grad_mode(grad)
        if backward_pass_id() >= 0:
            refuse_replay(self.operation.key)
        if member.cuda is not None:
            member.cuda.refuse_capture(key)
            member.cuda.note_receive(expected.device, expected.out)

    @property
    def shares_payload(self) -> bool:
        """Whether the value lies in the message's memory, and so would keep it in any case."""
        return self._expected.out is None and self._expected.device is None

    def post(self) -> None:
        self.member.check()
        self.member.step(Core.receive, self.operation)

    def run(self, timeout: float) -> Any:
        """The blocking receive."""
        member, operation, began = self.member, self.operation, time.monotonic()
        try:
            if self._expected is ANYTHING:
                value = fast.receive(member, operation, began + (timeout if timeout < MOMENT else MOMENT), self._build)
                if value is not fast.DECLINED:
                    return value
            if operation.kind is SHARED:
                operation.worker = current_owner()
            self.post()
            while not operation.done:
                self._sleep(timeout, began)
            return self.finish()
        except BaseException:
            self.give_up()
            raise

    def finish(self) -> Any:
        """Take the message that the completed operation is entitled to, and make its value."""
        member, operation, grad = self.member, self.operation, self._grad
        message = operation.peek()
        if not isinstance(message, Message):
            error = member.step(Core.collect_error, operation)
            self.has_raised = True
            raise copy.copy(error)
        layout: Layout = message.layout or _NOTHING
        if message.wants == FOR_REPLY:  # a call is refused, or its caller would take a gradient for the result
            grad = "off"
        attached = bool(message.wants and grad == "auto" and layout.trainable and torch.is_grad_enabled())
        if self._expected is not ANYTHING or layout.records:
            self._expected.check(layout, attached, operation.key, message.peer.info.name)
        if operation.kind is SHARED:
            operation.worker = current_owner(self.poster)
        owed = member.step(Core.take, operation, self._owner() if message.wants else None)
        needs_tensors = attached or (grad == "manual" and layout.has_repeats)
        # Kept, or an interrupt would drop it, and decline its gradient, before the message has been put back.
        value = self._value = self._build(layout, message.payload or EMPTY, owed if needs_tensors else None)
        if owed is not None and not attached and grad != "manual":
            member.step(Core.decline, owed)
        return value

    def put_back(self) -> None:
        if self.member.is_running:
            self.member.step(Core.put_back, self.operation)

    def put_back_error(self) -> None:
        if self.member.is_running:
            self.member.step(Core.put_back_error, self.operation)

    def give_up(self) -> None:
        """Leave the line, having consumed nothing. It may be called at any point, and again."""
        if self.member.is_running:
            self.member.step(Core.abandon, self.operation)

    def abandon(self) -> None:
        """`give_up`, without the lock. It takes effect before any later call, even if no more code runs here."""
        if self.operation.in_line or self.operation.taken is not None:
            self.member.step_soon(lambda core: core.abandon(self.operation))

    def _sleep(self, timeout: float, began: float) -> None:
        self.member.wait((self.operation,), timeout, began)

    def _owner(self) -> Hashable:
        return self.operation.key if self._grad == "manual" else current_owner(self.poster)

    def _build(self, layout: Layout, payload: Payload, owed: OwedGradient | None) -> Any:
        member, expected = self.member, self._expected
        device, plain = expected.device, expected.plain
        if expected.out is not None:
            decoder = Decoder(payload, member.cuda, plain=plain)
            return build_unlocked(member, self.operation, fill, layout.skeleton, expected.out, decoder)
        if device is not None:
            decoder = Decoder(payload, member.cuda, device, device, plain)
        elif layout.has_cuda:
            target = member.cuda.default_target() if member.cuda else member.settings.device
            decoder = Decoder(payload, member.cuda, None, target, plain)
        elif layout.takes_work:
            decoder = Decoder(payload, plain=plain)
        else:
            return self._decode(Decoder(payload), layout, owed)
        return build_unlocked(member, self.operation, self._decode, decoder, layout, owed)

    def _decode(self, decoder: Decoder, layout: Layout, owed: OwedGradient | None) -> Any:
        if owed is None:
            return decoder.value(layout)
        leaves = [decoder.leaf(spec) for spec in layout.trainable]
        if self._grad == "manual":
            owed.received = dict(zip(layout.trainable, leaves, strict=True))
            return decoder.value(layout, owed.received)
        tensors = attach_recv(self.member, owed, leaves, self._expected.after)
        return decoder.value(layout, dict(zip(layout.trainable, tensors, strict=True)))


class RecvHandle(Handle[Any]):
    """A receive that holds its place in line until `wait` completes it, it is cancelled, or it is dropped.

    `GroupClient.irecv` and `GroupClient.ilatest` make it.
    """

    __module__ = "tensorlink"

    def __init__(self, receiving: Receiving, timeout: float) -> None:
        self._operation: Receive
        super().__init__(receiving.member, receiving.operation.key, receiving.operation, timeout)
        self._receiving = receiving
        self._result: tuple[Any, str] | None = None  # the value and its sender
        self._failure: TensorlinkError | None = None
        self._is_cancelled = False
        self._taker: object = None  # the one call of `wait` that has seen the value, until another does
        receiving.poster = current_task()

    @property
    def sender(self) -> str | None:
        """The name of the client that sent the value, once `wait()` has returned it."""
        return None if self._result is None else self._result[1]

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Any:
        """The value, which joins the graph now. After a timeout the receive is still pending."""
        attempt = object()
        try:
            with span("recv", self._key):
                return self._member.call(self._wait, self._member.settings.limit(timeout, self._timeout), attempt)
        except BaseException:
            if self._taker is attempt:
                self._member.call(self._put_back, attempt)
            raise

    @outside_graphs
    def cancel(self) -> bool:
        """Give up the place in line. True only if no message has been taken."""
        return self._member.call(self._cancel)

    def __del__(self) -> None:
        receiving = getattr(self, "_receiving", None)
        if receiving is not None and receiving.operation.in_line and receiving.member.is_running:
            receiving.abandon()

    def _wait(self, timeout: float, attempt: object) -> Any:
        while self._result is None and self._failure is None:
            refuse_replay(self._key)
            if self._member.cuda is not None:
                self._member.cuda.refuse_capture(self._key)
            self._member.check()
            self._sleep(timeout)
            if self._operation.taken is not None:
                self._member.unlocked(time.sleep, _FILLING_PAUSE)  # another thread is making the value
            elif self._failure is None:
                return self._finish(attempt)
        if self._result is None:
            raise copy.copy(self._failure)  # type: ignore[misc]  # a traceback on it would keep `out` alive
        self._taker = None
        return self._result[0]

    def _finish(self, attempt: object) -> Any:
        self._taker = attempt
        try:
            value = self._receiving.finish()
        except Exception as error:
            self._receiving.give_up()
            is_ours = isinstance(error, TensorlinkError)
            self._failure = copy.copy(error) if is_ours else TensorlinkError(f"the receive on {self._key!r} has failed")  # type: ignore[assignment]
            raise
        assert self._operation.taken is not None
        self._result = value, self._operation.taken.peer.info.name
        if not self._receiving.shares_payload:
            self._member.call_later(_PUT_BACK_SECONDS, partial(_release_payload, weakref.ref(self)))
        return value

    def _put_back(self, attempt: object) -> None:
        """An exception has kept the value from the program, so the receive is pending again."""
        if self._taker is attempt and (self._result is None or self._operation.taken is not None):
            self._receiving.put_back()
            self._result = None

    def _cancel(self) -> bool:
        if self._operation.taken is None and self._result is None and self._failure is None:
            self._receiving.give_up()
            self._is_cancelled = True
            self._failure = TensorlinkError(f"the receive on {self._key!r} was cancelled")
        return self._is_cancelled

    def _still_pending(self, error: LinkTimeout) -> LinkTimeout:
        return LinkTimeout(f"{error} The handle keeps its place: wait() again, or cancel().")


def _release_payload(reference: weakref.ref[RecvHandle]) -> None:
    """A handle that is kept must not keep a message that has been copied out."""
    if (handle := reference()) is not None and handle._result is not None:
        handle._operation.taken = None
