"""Requests: messages whose one answer is a reply from the program, and not a gradient.

An answer needs no key, no credit and no order, and its sender hears if it will never come.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._base.errors import PeerLost, TensorlinkError
from .._base.keys import check_data_key
from .._protocol.core import Core
from .._protocol.frames import FOR_REPLY
from .._protocol.gradients import Gradient, OwedGradient
from .._protocol.mailboxes import Message
from .._protocol.peer import Peer
from .._runtime.member import Member
from .._torch import backward_pass_id, outside_graphs, span
from .._values.capture import Flattened
from .._values.decode import Decoder
from .answers import await_answer, send_answer
from .autograd import refuse_replay
from .handles import Handle
from .send import flatten_for, submit

Attach = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
Track = Callable[[list[torch.Tensor]], object]


class Sender:
    """The client at the other end, for as long as one link to it lasts."""

    __slots__ = ("_peer",)

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    @property
    def name(self) -> str:
        return self._peer.info.name

    @property
    def has_gone(self) -> bool:
        return self._peer.departure is not None

    def check(self, context: str) -> None:
        """Raises `PeerLost` if it has gone."""
        if self._peer.departure is not None:
            raise self._peer.departure.error(context)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sender) and other._peer is self._peer

    def __hash__(self) -> int:
        return id(self._peer)


class Parcel:
    """A request or a reply that has arrived. Its value is made only by `open`, so a failure there blocks nothing."""

    def __init__(self, member: Member, message: Message) -> None:
        self.sender = Sender(message.peer)
        self._member = member
        self._layout = message.layout
        self._payload = message.payload

    def open(self, attach: Attach | None = None) -> Any:
        """The value, once. `attach` gets the copies of what its sender's `track` got, and returns their stand-ins."""
        member, layout, target = self._member, self._layout, None
        if layout.has_cuda:
            target = member.cuda.default_target() if member.cuda else member.settings.device
        decoder, made = Decoder(self._payload, member.cuda, None, target), None
        if attach is not None and layout.trainable:
            attached = attach([decoder.leaf(spec) for spec in layout.trainable])
            made = dict(zip(layout.trainable, attached, strict=True))
        value = decoder.value(layout, made)
        self._payload = None
        return value


class Request(Parcel):
    """`Listener.next` makes it. One that is dropped is refused."""

    def __init__(self, member: Member, message: Message, owed: OwedGradient) -> None:
        super().__init__(member, message)
        self.number = message.id  # that of its handle
        self._owed = owed

    def reply(self, value: object, *, compress: str | None = None, track: Track | None = None) -> None:
        """Never waits, and does nothing if the sender has gone. The keywords are those of `GroupClient.request`."""
        member, owed = self._member, self._owed
        member.call(send_answer, member, owed, _flatten(member, owed.key, value, compress, track))

    def refuse(self) -> None:
        """The sender gets `PeerLost`, as it would after the listener had closed."""
        if self._owed.is_open and self._member.is_running:
            self._member.step_soon(Core.decline, self._owed)

    __del__ = refuse


class RequestHandle(Handle[Parcel]):
    """A request whose reply may still be awaited. If the handle is dropped, so is the reply."""

    def __init__(self, member: Member, key: str, answer: Gradient, timeout: float) -> None:
        super().__init__(member, key, answer, timeout)
        self.number = answer.number  # no other request of this client has it
        self._answer = answer
        self._outcome: Parcel | TensorlinkError | None = None

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Parcel:
        """The reply. After a timeout the request is still pending."""
        if self._outcome is None:
            with span("call", self._key):
                self._member.call(self._await_outcome, self._member.settings.limit(timeout, self._timeout))
        if isinstance(self._outcome, Parcel):
            return self._outcome
        raise copy.copy(self._outcome)  # type: ignore[misc]  # a traceback on it would keep this handle alive

    @outside_graphs
    def cancel(self) -> bool:
        """Take the request back. True only if it had not left."""
        return self._member.call(self._cancel)

    def _await_outcome(self, timeout: float) -> None:
        answer = self._answer
        try:
            await_answer(self._member, answer, timeout)
        except PeerLost as lost:
            self._cancel()  # or it would run at the key's next listener
            self._outcome = self._outcome or copy.copy(lost)
            return
        if self._outcome is None and answer.answer is not None:
            self._outcome = Parcel(self._member, answer.answer)
            answer.answer = None
        elif self._outcome is None:
            assert answer.send.peer is not None
            name = answer.send.peer.info.name
            self._outcome = PeerLost(f"{name!r} receives on {self._key!r}, but is not serving it now", name, clean=True)

    def _cancel(self) -> bool:
        if self._member.is_running:
            self._member.step(Core.cancel_send, self._answer.send)
        return self._answer.send.cancelled


def request(
    member: Member, key: str, value: object, compress: str | None, track: Track | None, timeout: float
) -> RequestHandle:
    key = check_data_key(key, "request()")
    if backward_pass_id() >= 0:
        refuse_replay(key)
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
        member.cuda.note_receive()
    _, answer = member.call(submit, member, key, _flatten(member, key, value, compress, track), FOR_REPLY)
    assert answer is not None
    return RequestHandle(member, key, answer, timeout)


def _flatten(member: Member, key: str, value: object, compress: str | None, track: Track | None) -> Flattened:
    flat = flatten_for(member, "send on", key, value, track is not None, compress)
    if track is not None:
        track(flat.trainable)
    return flat
