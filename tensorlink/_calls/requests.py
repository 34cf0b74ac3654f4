"""Requests: messages whose one reply comes from the program, and is no gradient.

A reply needs no key, no credit and no order, and whoever awaits it hears if it will never come.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch

from .._base.errors import PeerLost, TensorlinkError
from .._base.finalizers import NOTHING, Finalizer, Task
from .._base.keys import check_data_key
from .._channel import Message
from .._core.core import Core
from .._core.frames import FOR_REQUEST
from .._core.peer import Peer
from .._core.replies import Owed
from .._core.sends import Slot
from .._runtime.lifetime import await_handover, dropped
from .._runtime.member import Member
from .._torch import backward_pass_id, outside_graphs, span
from .._values.capture import Flattened
from .._values.encode import flatten
from .._values.plain import Attach, Recent
from .autograd import refuse_replay
from .building import build
from .expectations import ANYTHING
from .handles import Handle
from .replies import await_reply, send_reply
from .send import refusal, send_for_reply
from .unclaimed import Judge, Unclaimed, not_serving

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

    @property
    def has_failed(self) -> bool:
        """Whether it has gone without closing its client in good order."""
        return self._peer.departure is not None and not self._peer.departure.clean

    def check(self, context: str) -> None:
        """Raises `PeerLost` if it has gone."""
        if self._peer.departure is not None:
            raise self._peer.departure.error(context)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sender) and other._peer is self._peer

    def __hash__(self) -> int:
        return id(self._peer)


class Envelope:
    """A request or a reply that has arrived. Its value is made only by `open`, so a failure there blocks nothing."""

    def __init__(self, member: Member, message: Message) -> None:
        self.sender = Sender(message.peer)
        self._member = member
        self._hold = member.hold()
        self._message: Any = message

    def open(self, attach: Attach | None = None) -> Any:
        """The value, once. `attach` gets the copies of what its sender's `track` got, and returns their stand-ins."""
        if self._message is None:
            raise TensorlinkError(f"this message from {self.sender.name!r} has been opened already")
        value = build(self._member, self._message, ANYTHING, attach)
        self._message = None
        return value


class Request(Finalizer, Envelope):
    """`Listener.next` makes it. One that is dropped is refused."""

    def __init__(self, member: Member, message: Message, owed: Owed) -> None:
        super().__init__(member, message)
        self.number = message.id  # that of its handle
        self._owed = owed
        self.__del__ = member.finalizer(Core.decline, owed)

    def reply(self, value: object, *, compress: str | None = None, track: Track | None = None) -> None:
        """Never waits, and does nothing if the sender has gone. The keywords are those of `GroupClient.request`."""
        member, owed = self._member, self._owed
        send_reply(member, owed, _flatten(member, owed.key, value, compress, track, owed.recent))
        self.__del__ = NOTHING

    def refuse(self) -> None:
        """The sender gets `PeerLost`, as it would after the listener had closed."""
        self.__del__()


class RequestHandle(Handle[Envelope]):
    """A request whose reply may still be awaited. If the handle is dropped, so is the reply."""

    def __init__(self, member: Member, key: str, slot: Slot, timeout: float) -> None:
        super().__init__(member, key, slot, timeout)
        self.number = slot.number  # no other request of this client has it
        self._slot = slot
        self._outcome: Envelope | TensorlinkError | None = None

    @outside_graphs
    def wait(self, timeout: float | None = None) -> Envelope:
        """The reply. After a timeout the request is still pending."""
        if self._outcome is None:
            with span("call", self._key):
                self._await_outcome(self._member.settings.limit(timeout, self._timeout))
        if isinstance(self._outcome, Envelope):
            return self._outcome
        raise copy.copy(self._outcome)  # type: ignore[misc]  # a traceback on it would keep this handle alive

    @outside_graphs
    def cancel(self) -> bool:
        """Take the request back. True only if it had not left."""
        return self._member.call(self._cancel)

    def finalizer(self, unclaimed: Unclaimed, judge: Judge) -> Task:
        """A built-in that leaves the reply to `unclaimed`."""
        return unclaimed.finalizer(self._member, self._slot, judge)

    def _await_outcome(self, timeout: float) -> None:
        slot = self._slot
        outcome: Envelope | TensorlinkError
        try:
            await_reply(self._member, slot, timeout)
        except PeerLost as lost:
            self.cancel()  # or it would run at the key's next listener
            outcome = copy.copy(lost)
        else:
            if (reply := slot.message) is None:  # another thread has been here
                return
            if reply.layout is None:
                outcome = not_serving(reply.peer.info.name, self._key)
            else:
                outcome = Envelope(self._member, reply)
        self._outcome, slot.message = self._outcome or outcome, None

    def _cancel(self) -> bool:
        if (send := self._slot.send) is not None:
            self._member.step_if_running(Core.cancel_send, send)
        return send is not None and send.cancelled


def request(
    member: Member, key: str, value: object, compress: str | None, track: Track | None, timeout: float
) -> RequestHandle:
    key = check_data_key(key, "request()")
    if backward_pass_id() >= 0:
        refuse_replay(key)
    if member.cuda is not None:
        member.cuda.refuse_capture(key)
        member.cuda.note_receive()
    box = member.outboxes.get(key)
    if box is None and dropped:
        await_handover(member, key)
    flat = _flatten(member, key, value, compress, track, None if box is None else box.recent)
    _, slot = send_for_reply(member, key, box, flat, FOR_REQUEST)
    return RequestHandle(member, key, slot, timeout)


def _flatten(
    member: Member, key: str, value: object, compress: str | None, track: Track | None, recent: Recent | None
) -> Flattened:
    try:
        flat = flatten(value, track is not None, member.cuda, compress, recent=recent)
    except (TypeError, ValueError) as error:
        raise refusal(key, error) from error.__cause__
    if track is not None:
        track(flat.trainable)
    return flat
