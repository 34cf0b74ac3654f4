"""What two clients say to each other over a link.

Every frame is `[kind, read, ...]`, where `read` lists the ids of messages that the program has received
since the last frame. Those receipts return the sender's credit.
"""

from dataclasses import dataclass
from typing import Protocol

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError, is_count, is_flag, is_key, is_text

from .._base.stats import Route
from .._loop.loop import Loop
from .._memory.payload import Payload
from .._transports.base import Frame, Link
from .._values.layout import Layout, layout_of
from .departures import Loss

MESSAGE, ANSWER, RECEIPTS, SYNC, ABORT, GOODBYE, CLAIM = range(7)

# Whether a message expects a gradient, and who will take it at the sender.
NO_ANSWER, FOR_AUTOGRAD, FOR_HAND = _WANTS = (0, 1, 2)

_MAX_UNSENT_RECEIPTS = 256
_RECEIPT_INTERVAL = 0.004  # each wakes the sender's background thread
_RECEIPT_INTERVAL_FOR_EACH_LINK = 0.001  # so that a client with many senders writes no more of them


@dataclass(slots=True, eq=False)
class Message:
    peer: "Peer"
    id: int
    wants: int
    layout: Layout
    payload: Payload
    receipt_due: bool = True

    @property
    def route(self) -> Route:
        return self.peer.link.device_route if self.layout.has_cuda else self.peer.link.route


class PeerEvents(Protocol):
    def on_message(self, key: str, message: Message) -> None: ...

    def on_receipts(self, peer: "Peer", ids: tuple[int, ...]) -> None: ...

    def on_answer(self, peer: "Peer", message_id: int, answer: Message | Loss | None) -> None: ...

    def on_peer_claim(self, peer: "Peer", key: str, granted: bool) -> None: ...

    def on_abort(self, name: str, reason: str) -> None: ...

    def on_lost(self, peer: "Peer", loss: Loss) -> None: ...


class Peer:
    """Another client, for as long as one link to it lasts."""

    def __init__(self, info: MemberInfo, link: Link, loop: Loop, events: PeerEvents) -> None:
        self.info = info
        self.link = link
        self.loss: Loss | None = None
        self.sent = 0  # messages and answers
        self.held = 0  # how many of them the peer is known to have
        self._received = 0
        self._synced = 0
        self._receipts: list[int] = []
        self._batching = False
        self._is_short_of_credit = False  # it has asked for receipts
        self._leaving = False
        self._loop = loop
        self._events = events
        link.start(self._on_frame, self._on_break)

    def send_message(self, key: str, message_id: int, wants: int, layout: bytes, payload: Payload) -> None:
        self.sent += 1
        self.link.send((MESSAGE, self._take_receipts(), key, message_id, wants, layout), payload)

    def send_answer(self, message_id: int, layout: bytes | None, payload: Payload, failure: str | None) -> None:
        self.sent += 1
        self.link.send((ANSWER, self._take_receipts(), message_id, layout, failure), payload)

    def route_of(self, payload: Payload) -> Route:
        return self.link.device_route if payload.device else self.link.route

    def acknowledge(self, message: Message) -> None:
        """The receipt goes with the next frame, or soon by itself. Those for a run of small messages go together."""
        self._receipts.append(message.id)
        if not self._batching:
            self._begin_batch()
            self._loop.defer(self._send_receipts)
        elif len(self._receipts) >= _MAX_UNSENT_RECEIPTS:
            self._send_receipts()
        elif self._is_short_of_credit or message.payload.inline is None:
            self._is_short_of_credit = False
            self._loop.defer(self._send_receipts)

    def sync(self) -> None:
        """Ask the peer how much it holds, and to be quick with its next receipt."""
        if self._synced < self.sent:
            self._synced = self.sent
            self.link.send((SYNC, self._take_receipts()))

    def announce_claim(self, key: str, granted: bool) -> None:
        self.link.send((CLAIM, self._take_receipts(), key, granted))

    def abort(self, name: str, reason: str) -> None:
        self.link.send((ABORT, self._take_receipts(), name, reason))

    def say_goodbye(self, cause: str | None) -> None:
        """The peer answers by closing the link. What it sends meanwhile is not held, and it knows."""
        self._leaving = True
        self.link.send((GOODBYE, self._take_receipts(), self._received, cause))

    def _take_receipts(self) -> tuple[int, ...]:
        if not self._receipts:
            return ()
        receipts = tuple(self._receipts)
        self._receipts.clear()
        return receipts

    def _send_receipts(self) -> None:
        if self._receipts:
            self.link.send((RECEIPTS, self._take_receipts(), self._received))

    def _begin_batch(self) -> None:
        self._batching = True
        pause = max(_RECEIPT_INTERVAL, _RECEIPT_INTERVAL_FOR_EACH_LINK * self._loop.links)
        self._loop.call_later(pause, self._end_batch)

    def _end_batch(self) -> None:
        self._batching = False
        if self._receipts:
            self._begin_batch()
            self._send_receipts()

    def _on_frame(self, frame: Frame, payload: Payload) -> None:
        if type(frame) is not tuple or len(frame) < 2 or type(frame[1]) is not tuple:
            raise ProtocolError("not a frame")
        kind = frame[0]
        if self._leaving and kind != GOODBYE:
            return
        if frame[1]:
            self._events.on_receipts(self, frame[1])
        if kind == MESSAGE and len(frame) == 6:
            _, _, key, message_id, wants, layout = frame
            if not is_key(key) or type(message_id) is not int or wants not in _WANTS:
                raise ProtocolError("not a message")
            self._events.on_message(key, Message(self, message_id, wants, _checked(layout, payload), payload))
            self._received += 1
        elif kind == ANSWER and len(frame) == 5:
            self._on_answer(frame[2], frame[3], frame[4], payload)
            self._received += 1
        else:
            self._on_control(kind, frame[2:])

    def _on_answer(self, message_id: int, layout: bytes | None, failure: str | None, payload: Payload) -> None:
        if type(message_id) is not int or not (failure is None or is_text(failure)):
            raise ProtocolError("not an answer")
        answer: Message | Loss | None = None
        if failure is not None:
            answer = Loss(self.info.id, self.info.name, failure)
        elif layout is not None:
            answer = Message(self, message_id, NO_ANSWER, _checked(layout, payload), payload, receipt_due=False)
        self._events.on_answer(self, message_id, answer)

    def _on_control(self, kind: object, fields: Frame) -> None:
        if kind == RECEIPTS and len(fields) == 1 and is_count(fields[0]):
            self.held = fields[0]
        elif kind == CLAIM and len(fields) == 2 and is_key(fields[0]) and is_flag(fields[1]):
            self._events.on_peer_claim(self, *fields)
        elif kind == SYNC and not fields:
            self._is_short_of_credit = True
            self.link.send((RECEIPTS, self._take_receipts(), self._received))
        elif kind == ABORT and len(fields) == 2 and all(map(is_text, fields)):
            self._events.on_abort(*fields)
        elif kind == GOODBYE and len(fields) == 2 and is_count(fields[0]) and is_text(fields[1] or ""):
            self.held = fields[0]
            self.link.close()
            self._lose(Loss.announced(self.info.id, self.info.name, fields[1], final=True))
        else:
            raise ProtocolError("an unknown frame")

    def _on_break(self, cause: str) -> None:
        self._lose(Loss(self.info.id, self.info.name, cause))

    def _lose(self, loss: Loss) -> None:
        self.loss = loss
        self._events.on_lost(self, loss)


def _checked(layout: object, payload: Payload) -> Layout:
    if type(layout) is not bytes:
        raise ProtocolError("not a layout")
    return layout_of(layout, payload)
