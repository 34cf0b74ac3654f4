"""One `recv` or `irecv`, from the checks to the value."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.errors import GradientError, LinkTimeout, MismatchError, TensorlinkError
from .._base.keys import GRAD_SUFFIX, parse_key
from .._base.settings import check_device, check_grad_mode
from .._protocol.gradients import Debt
from .._protocol.mailboxes import Waiter
from .._protocol.peer import NO_ANSWER, Message
from .._runtime.node import Node
from .._runtime.waits import Blocked
from .._torch import outside_graphs, span
from .._values.decode import Decoder, host_tensor
from .._values.expect import check_tensor
from .._values.layout import DenseSpec
from .._values.out import check_out, fill
from .answers import blocked_on_receiver
from .autograd import attach_recv, is_owed, refuse_replay

Tokens = torch.Tensor | Sequence[torch.Tensor] | None
Device = torch.device | str | int | None


class Receive:
    __slots__ = ("node", "key", "waiter", "_shape", "_dtype", "_device", "_out", "_after", "_grad", "taken")

    waiter: Waiter

    def __init__(
        self,
        node: Node,
        key: str,
        shape: Sequence[int] | None,
        dtype: Any,
        device: Device,
        out: Any,
        after: Tokens,
        grad: str,
    ) -> None:
        if type(key) is not str or key not in node.mailboxes.boxes:
            base, is_gradient = parse_key(key)
            key = base + GRAD_SUFFIX * is_gradient
        check_grad_mode(grad)
        refuse_replay(key)
        if node.cuda is not None:
            node.cuda.note_caller()
        self.node = node
        self.key = key
        self._shape = None if shape is None else check_shape(shape)
        self._dtype = None if dtype is None else check_dtype(dtype)
        self._device = None if device is None else check_device(device)
        self._out = out
        self._after = () if after is None else _check_tokens(after)
        self._grad = grad
        self.taken: tuple[Message, Debt | None] | None = None

    def run(self, timeout: float) -> Any:
        """The blocking receive."""
        node = self.node
        try:
            with node.loop:
                self.post()
                try:
                    is_ready = functools.partial(node.mailboxes.is_ready, self.waiter)
                    if not is_ready():
                        node.waits.until(is_ready, timeout, self.describe, self.is_matching)
                    return self.complete()
                finally:
                    if self.waiter.in_line:
                        self.withdraw()
        except BaseException:
            if self.taken is not None:  # a Ctrl-C that was held back while the message was being taken
                with node.loop:
                    self._put_back(*self.taken)
            raise

    def post(self) -> None:
        self.node.loop.check()
        self.waiter = self.node.mailboxes.post(self.key)

    def withdraw(self) -> None:
        self.node.mailboxes.withdraw(self.waiter)
        self.node.loop.changed()

    def is_ready(self) -> bool:
        return self.node.mailboxes.is_ready(self.waiter)

    def is_matching(self) -> bool:
        return self.node.mailboxes.is_matching(self.waiter)

    def describe(self) -> Blocked:
        box = self.waiter.box
        if box.is_gradient:
            key = self.key.removesuffix(GRAD_SUFFIX)
            if message := self.node.ledger.next_by_hand(key):
                return blocked_on_receiver("gradient", message)
            return Blocked("recv", self.key, notes=[f"No send on {key!r} with grad='manual' awaits an answer."])
        notes = [] if box.senders else ["Nobody sends on that key."]
        if self.waiter.in_line and (ahead := box.waiters.index(self.waiter)):
            notes.append(f"{ahead} earlier receives are ahead in line; wait() for their handles, or cancel() them.")
        return Blocked("recv", self.key, list(box.senders.values()), notes)

    def complete(self) -> Any:
        """Take the message that `is_ready` has found, or raise and leave it queued."""
        node = self.node
        message = node.mailboxes.peek(self.waiter)
        layout, peer = message.layout, message.peer
        attached = bool(message.wants and self._grad == "auto" and layout.trainable and torch.is_grad_enabled())
        if self._after or self._out is not None or self._shape is not None or self._dtype is not None:
            self._check(message, attached)
        node.mailboxes.take(self.waiter)
        debt = None
        try:
            if message.wants:
                debt = node.ledger.owe(self.key, message, by_hand=self._grad == "manual")
            if self._out is not None or self._device is not None or layout.has_cuda:
                with node.loop.unlocked():
                    value = self._build(self._decoder(message), message, debt if attached else None)
            elif type(layout.skeleton) is DenseSpec and not attached:
                value = host_tensor(layout.skeleton, message.payload)
            else:
                value = self._build(Decoder(message.payload), message, debt if attached else None)
        except BaseException:
            self._put_back(message, debt)
            raise
        self.taken = message, debt
        if message.receipt_due:
            message.receipt_due = False
            peer.acknowledge(message)
        if peer.info.id != node.connector.info.id:  # else it was counted as it was sent
            node.stats.count(self.key, message.route, layout.nbytes)
        if debt is not None and not attached and self._grad != "manual":
            node.ledger.decline(debt)
        return value

    def _check(self, message: Message, attached: bool) -> None:
        context = f"the message on {self.key!r} from {message.peer.info.name!r}"
        try:
            if self._shape is not None or self._dtype is not None:
                check_tensor(message.layout.skeleton, self._shape, self._dtype)
            if self._out is not None:
                check_out(message.layout.skeleton, self._out)
        except MismatchError as error:
            raise MismatchError(f"{context} is still queued: {error}") from None
        if attached and self._out is not None:
            raise GradientError(
                f"{context} expects a gradient, which out= cannot carry, so it is still queued. Receive it "
                "without out=, or under torch.no_grad(), or with grad='off' or grad='manual'"
            )
        if not attached and is_owed(self._after):
            raise GradientError(
                f"after= holds a token that is owed a gradient, but nothing in {context} will require grad, so "
                "no backward pass could reach the token. The message is still queued. Receive it without "
                "after=, and call client.backward(loss, token)"
            )

    def _decoder(self, message: Message) -> Decoder:
        cuda = self.node.cuda
        if self._out is not None:
            return Decoder(message.payload, cuda, None, None)
        if self._device is not None:
            return Decoder(message.payload, cuda, self._device, self._device)
        return Decoder(message.payload, cuda, None, cuda.default_target() if cuda else self.node.settings.device)

    def _build(self, decoder: Decoder, message: Message, debt: Debt | None) -> Any:
        layout = message.layout
        if self._out is not None:
            return fill(layout.skeleton, self._out, decoder)
        if debt is None:
            return decoder.value(layout)
        tensors = attach_recv(self.node, debt, [decoder.leaf(spec) for spec in layout.trainable], self._after)
        return decoder.value(layout, dict(zip(layout.trainable, tensors, strict=True)))

    def _put_back(self, message: Message, debt: Debt | None) -> None:
        if debt is not None and debt.is_open:
            self.node.ledger.cancel(debt)
        elif debt is not None:
            message.wants = NO_ANSWER
        self.node.mailboxes.put_back(self.key, message)
        self.node.loop.changed()


class RecvHandle:
    """A receive that holds its place in line until `wait` completes it, it is cancelled, or it is dropped."""

    def __init__(self, receive: Receive, timeout: float) -> None:
        self._outcome: tuple[Any, BaseException | None] | None = None
        self.sender: str | None = None
        self._cancelled = False
        self._timeout = timeout
        with receive.node.loop:
            receive.post()
            self._receive = receive

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Any:
        """The value, which joins the graph now. After a timeout the receive is still pending."""
        receive = self._receive
        node = receive.node
        timeout = node.settings.limit(timeout, self._timeout)
        with span("recv", receive.key), node.loop:
            if self._outcome is None:
                refuse_replay(receive.key)
                try:
                    node.waits.until(self._is_over, timeout, receive.describe, receive.is_matching)
                except LinkTimeout as error:
                    raise LinkTimeout(f"{error} The handle keeps its place: wait() again, or cancel().") from None
            if self._outcome is None:
                self._complete()
        assert self._outcome is not None
        value, failure = self._outcome
        if failure is not None:
            raise copy.copy(failure)  # a traceback on the stored one would keep this handle and its `out` alive
        return value

    @outside_graphs
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        loop = self._receive.node.loop
        with loop:
            if loop.halted is None and not self._is_over():
                loop.poll()
            return loop.halted is not None or self._is_over()

    @outside_graphs
    def cancel(self) -> bool:
        """Give up the place in line. True only if no message has been taken."""
        receive = self._receive
        with receive.node.loop:
            if receive.waiter.in_line:
                receive.withdraw()
                self._cancelled = True
                self._outcome = None, TensorlinkError(f"the receive on {receive.key!r} was cancelled")
            return self._cancelled

    def __del__(self) -> None:
        receive = getattr(self, "_receive", None)
        if receive is not None and receive.waiter.in_line:
            receive.node.mailboxes.abandoned.append(receive.waiter)
            receive.node.loop.post(receive.node.mailboxes.withdraw_abandoned)

    def _is_over(self) -> bool:
        return self._outcome is not None or (self._receive.waiter.in_line and self._receive.is_ready())

    def _complete(self) -> None:
        receive = self._receive
        try:
            self._outcome = receive.complete(), None
            assert receive.taken is not None
            self.sender = receive.taken[0].peer.info.name
        except BaseException as error:
            self._outcome = None, TensorlinkError(f"the receive on {receive.key!r} has failed")
            if isinstance(error, TensorlinkError):
                self._outcome = None, copy.copy(error)
            raise
        finally:
            receive.taken = None
            receive.withdraw()


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of ints, such as (2, 3), not {shape!r}") from None


def check_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype | np.dtype):
        return dtype
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return np.dtype(dtype)
    raise TypeError(f"dtype must be a torch or numpy dtype, such as torch.float32, not {dtype!r}")


def _check_tokens(after: Tokens) -> Sequence[torch.Tensor]:
    tokens: Any = after if isinstance(after, list | tuple) else [after]
    if not all(isinstance(token, torch.Tensor) for token in tokens):
        raise TypeError("after= takes a token from send(), or a list of them; for an isend(), use handle.wait()")
    if any(token.ndim for token in tokens):
        raise ValueError("after= takes the tokens that send() returns, not the values that were sent")
    return [token for token in tokens if token.requires_grad]
