"""One `recv` or `irecv`: finding its message, checking that, taking it, and making the value.

The channel does what it can without the lock. Where it declines, the same is done under the lock, by way of the core.
"""

import copy
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tensorlink_server.wire.protocol import PUBLISHED, SHARED, SOLE

from .._base.errors import LinkTimeout, MismatchError, TensorlinkError
from .._base.finalizers import NOTHING, Finalizer
from .._base.keys import check_data_key, parse_key
from .._base.settings import check_grad_mode
from .._channel import Message
from .._core.core import Core
from .._core.frames import FOR_REQUEST
from .._core.mailboxes import Mailbox, Receive
from .._core.replies import Owed
from .._runtime.lifetime import await_handover, dropped
from .._runtime.member import Member
from .._torch import backward_pass_id, increment_versions, outside_graphs, span
from .._values.decode import Blank, new_tensor
from .._values.encode import flatten
from .._values.layout import Layout, parse_layout
from .._values.plain import assemble
from .autograd import attach_recv, refuse_replay
from .building import build
from .expectations import ANYTHING, Expectations, still_queued
from .handles import Handle
from .owners import current_owner, current_task
from .replies import note_manual, send_reply

_CLAIM_PAUSE = 0.001
_NONE = parse_layout(flatten(None).layout)  # stands for a reply that holds no gradient


class Receiving(Receive):
    """A receive with its arguments. No method needs the lock."""

    poster: Any = None  # the task that made the handle, if there are both
    kept: object = None  # its value's autograd node, which must not report a drop before the message is put back
    waits_for_ranks = False  # so the other ranks must hear of it, if no message comes
    _is_attached = False  # the value joins the autograd graph
    _address = 0  # in `out`, if the payload can go there as it is
    guess: Layout | None = None  # what its message is expected to be like
    _blanks: list[Blank] | None = None  # for a message with that layout

    def __init__(
        self, member: Member, key: str, expected: Expectations, grad: str, kind: str, ack: bool = False
    ) -> None:
        if ack:
            if kind is not SHARED:
                raise ValueError("ack=True needs shared=True, since only a shared key's job can go to another worker")
            self.will_ack = True
        if type(key) is not str or kind is not SOLE or key not in member.mailboxes:
            key = _checked(key, kind)
            self.kind = kind
            if dropped:
                await_handover(member, key)
        self.callbacks = []
        self.key = key
        self.member = member
        self._expected = expected
        self._grad = grad
        if grad != "auto":
            check_grad_mode(grad)
        if member.cuda is not None:
            member.cuda.note_receive(expected.device, expected.out)

    def post(self) -> None:
        self.refuse_replays()
        box = self.member.mailboxes.get(self.key)
        if box is None or self.kind is not SOLE or not box.try_post(self):
            self.member.call(self._post)

    def look(self, box: Mailbox, timeout: float) -> Message | None:
        """Its message, if that comes at once. Meanwhile it makes the tensors for a message like the last."""
        if self.guess is None and (guess := box.hint) is not None:
            expected = self._expected
            blanks = [*map(new_tensor, guess.dense)] if expected is ANYTHING else expected.blanks_for(guess)
            if blanks is not None:
                self.guess, self._blanks = guess, blanks
        return box.peek(self, timeout)

    def run(self, timeout: float) -> Any:
        """The value. Whoever calls this must have the message put back if it raises."""
        member = self.member
        if member.cuda is not None or backward_pass_id() >= 0:
            self.refuse_replays()
        box = member.mailboxes.get(self.key)
        message = self.look(box, timeout) if box is not None and self.kind is SOLE else None
        guess, blanks, self.guess, self._blanks = self.guess, self._blanks, None, None
        if message is not None:
            is_as_guessed = (
                message.layout is guess is not None
                and not message.wants
                and message.is_inline
                and self._grad != "manual"
            )
            if not box.try_take(self, message, None if is_as_guessed else self._check(box, message)):  # type: ignore[union-attr, arg-type]
                message = None
            elif is_as_guessed:
                if self._expected.out is not None:
                    increment_versions((self._expected.out,))
                return assemble(message, blanks)  # type: ignore[arg-type]
        if message is None:
            message, box = member.call(self._take, timeout), self.box
        layout, owed = message.layout, self.owed
        box.hint = layout if layout is not None and layout.is_plain and message.is_inline else None  # type: ignore[union-attr]
        value = self._build(message, blanks if layout is guess else None)
        if owed is not None and not self._is_attached and (self._grad != "manual" or owed.wants == FOR_REQUEST):
            send_reply(member, owed, None)  # a request too, or its sender would take a gradient for the result
        elif self._grad == "manual":
            note_manual(box, owed, value if self._expected.out is None else None)  # type: ignore[arg-type]
        return value

    def abandon(self) -> None:
        self.member.step_if_running(Core.abandon, self)

    def put_back(self) -> None:
        self.member.step_if_running(Core.put_back, self)

    def put_back_error(self) -> None:
        self.member.step_if_running(Core.put_back_error, self)

    def refuse_replays(self) -> None:
        refuse_replay(self.key)
        if self.member.cuda is not None:
            self.member.cuda.refuse_capture(self.key)

    def _post(self) -> None:
        self.member.check()
        self.member.step(Core.receive, self)

    def _take(self, timeout: float) -> Message:
        began = time.monotonic()
        self._line_up()
        message = self._await_message(timeout, began)
        if self.will_ack:
            self.owner = current_owner(self.poster)
        self.member.step(Core.take, self, message, self._check(self.box, message))
        return message

    def _line_up(self) -> None:
        if self.in_line or self.done:
            self.member.check()
        else:
            self._post()

    def _await_message(self, timeout: float, began: float) -> Message:
        member = self.member
        while not self.done:
            try:
                member.wait((self,), timeout, began)
            except LinkTimeout:
                if self.kind is PUBLISHED:
                    member.step(Core.settle, self)
                if not self.done:
                    raise
        message = self.peek()
        if not isinstance(message, Message):
            error = member.step(Core.collect_error, self)
            self.has_raised = True
            raise copy.copy(error)
        return message

    def _check(self, box: Mailbox, message: Message) -> Owed | None:
        """Raise if the message is not what the call expects. Returns the record of the reply that it wants."""
        layout, wants, grad = message.layout or _NONE, message.wants, self._grad
        if wants or self._is_attached:
            is_differentiable = wants and wants != FOR_REQUEST and grad == "auto"
            self._is_attached = bool(is_differentiable and layout.trainable and torch.is_grad_enabled())
        if self._expected is not ANYTHING or layout.records:
            self._address = self._expected.check(layout, self._is_attached, self.key, message.peer.info.name)
        return Owed(box, message, self.key if grad == "manual" else current_owner(self.poster)) if wants else None

    def _build(self, message: Message, blanks: list[Blank] | None) -> Any:
        expected, owed, attach = self._expected, self.owed, None
        if self._address and message.copy_to(self._address, 0, message.layout.size):
            increment_versions((expected.out,))
            return expected.out
        if self._is_attached:
            attach = partial(attach_recv, self, expected.after)
        elif owed is not None and self._grad == "manual" and owed.layout.has_repeats:
            attach = partial(_note_received, owed)
        is_shared = self.will_ack  # its sender may give that very memory to another
        try:
            return None if message.layout is None else build(self.member, message, expected, attach, blanks, is_shared)
        except MismatchError as error:
            raise still_queued(self.key, message.peer.info.name, error) from error.__cause__


def acknowledge(member: Member, key: str) -> int:
    member.check()
    return member.step(Core.ack, current_owner(), check_data_key(key, "ack()"))


def _checked(key: str, kind: str) -> str:
    if kind is SOLE:
        parse_key(key)
        return str.__str__(key)
    return check_data_key(key, "shared=True" if kind is SHARED else "latest()")


def _note_received(owed: Owed, tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    owed.received = dict(zip(owed.layout.trainable, tensors, strict=True))
    return tensors


class RecvHandle(Finalizer, Handle[Any]):
    """A receive that holds its place in line until `wait` completes it, it is cancelled, or it is dropped.

    `GroupClient.irecv` and `GroupClient.ilatest` make it.
    """

    __module__ = "tensorlink"
    _operation: Receiving
    _result: tuple[Any, str] | None = None  # the value and its sender
    _failure: TensorlinkError | None = None
    _is_cancelled = False

    def __init__(self, receiving: Receiving, timeout: float) -> None:
        super().__init__(receiving.member, receiving.key, receiving, timeout)
        self._claim: dict[None, object] = {}  # holds a token of the one call of `wait` that is making the value
        self.__del__ = receiving.member.finalizer(Core.abandon, receiving)
        receiving.poster = current_task()
        try:
            receiving.post()
        except BaseException:
            self.__del__()  # now, since the traceback may keep this handle for long
            raise

    @property
    def sender(self) -> str | None:
        """The name of the client that sent the value, once `wait()` has returned it."""
        return None if self._result is None else self._result[1]

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Any:
        """The value, which joins the graph now. `timeout` replaces the call's. A timeout leaves the receive pending."""
        member, receiving, attempt = self._member, self._operation, object()
        limit = self._timeout if timeout is None else member.settings.limit(timeout)
        try:
            with span("recv", self._key):
                if not self._await_claim(limit, attempt):
                    if self._result is None:
                        raise copy.copy(self._failure)  # type: ignore[misc]  # a traceback would keep `out` alive
                    return self._result[0]
                value = receiving.run(limit)
        except BaseException as error:
            # A second signal could strike after any call, so the first is the built-in that notes the task.
            if None in self._claim and self._claim[None] is attempt:
                try:
                    member.before_next_call(receiving.put_back)
                    if isinstance(error, TensorlinkError) and not isinstance(error, LinkTimeout):
                        member.before_next_call(receiving.abandon)
                        self._failure = copy.copy(error)
                finally:
                    self._claim.clear()
                member.run_urgent_soon()
            raise
        # No call follows, so no signal can come between the message and the program.
        self._result = value, receiving.taken.peer.info.name  # type: ignore[union-attr]
        self.__del__, receiving.taken, receiving.kept, self._hold = NOTHING, None, None, None
        return value

    @outside_graphs
    def cancel(self) -> bool:
        """Give up the place in line. True only if no message has been taken."""
        return self._member.call(self._cancel)

    def _await_claim(self, timeout: float, attempt: object) -> bool:
        """Wait for the message. False if there is an outcome already, perhaps from another thread."""
        receiving = self._operation
        while self._result is None and self._failure is None:
            if self._member.cuda is not None or backward_pass_id() >= 0:
                receiving.refuse_replays()  # before the claim, so that the receive stays pending
            receiving.guess = None  # `out` may have changed since that was made
            if not receiving.done and receiving.in_line and receiving.kind is SOLE:
                receiving.look(receiving.box, timeout)
            if not receiving.done and not receiving.waits_for_ranks:
                self._member.call(self._sleep, timeout)
            elif self._claim.setdefault(None, attempt) is attempt:
                return True
            else:
                time.sleep(_CLAIM_PAUSE)
        return False

    def _cancel(self) -> bool:
        if self._operation.taken is None and self._result is None and self._failure is None:
            self._member.step_if_running(Core.abandon, self._operation)
            self._is_cancelled, self.__del__, self._hold = True, NOTHING, None
            self._failure = TensorlinkError(f"the receive on {self._key!r} was cancelled")
        return self._is_cancelled

    def _still_pending(self, error: LinkTimeout) -> LinkTimeout:
        return LinkTimeout(f"{error} The handle keeps its place: wait() again, or cancel().")
