"""The sending side of each key: its route, its credit, and the messages that nobody has read yet. No sockets."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from .._base.errors import PeerLost
from .._base.keys import RecentKeys
from .._base.stats import Counts, Stats
from .._memory.payload import EMPTY, Payload
from .._transports.base import Link
from .._values.capture import Flattened
from .departures import Loss, Losses
from .lookups import Lookups
from .peer import Peer

_LOOKUP_SECONDS = 0.3  # a key that is unmatched for this long has no receiver
_OVERHEAD_BYTES = 256  # charged for each message, so that empty ones cannot pile up without bound


@dataclass(slots=True, eq=False)
class Failure:
    """Messages of one key that went down with their receiver."""

    key: str
    loss: Loss
    unread: int = 0
    delivered: bool = True  # all of them reached a receiver that then closed, and was warned

    def error(self) -> PeerLost:
        return self.loss.error(f"{self.unread} message(s) sent on {self.key!r} may never have been read")


@dataclass(slots=True, eq=False)
class Outgoing:
    box: "Outbox"
    id: int
    wants: int
    layout: bytes
    payload: Payload
    nbytes: int
    cost: int
    counts: Counts
    admitted: bool = False  # it is within the credit, so `send` may return
    peer: Peer | None = None  # set once it has left
    number: int = 0  # its place among what the peer has been sent
    queued_at: float = 0.0
    failure: Failure | None = None


@dataclass(slots=True, eq=False)
class Outbox:
    key: str
    needs_lookup: bool = False  # it has lost its receiver, so the next send asks for another
    receiver: MemberInfo | None = None
    peer: Peer | None = None
    blocked: deque[Outgoing] = field(default_factory=deque)  # waiting for credit
    unsent: deque[Outgoing] = field(default_factory=deque)  # waiting for a route
    unread: int = 0  # admitted messages without a receipt
    unread_bytes: int = 0
    failure: Failure | None = None  # for the next call to raise
    last_loss: Loss | None = None  # of its receiver, until it has another

    def is_idle(self) -> bool:
        return not self.unread and not self.blocked and self.failure is None


class Outboxes:
    def __init__(self, limit: float, stats: Stats, losses: Losses, lookups: Lookups) -> None:
        self.boxes: RecentKeys[Outbox] = RecentKeys(Outbox.is_idle, lookups.forget)
        self.lookups = lookups
        self._limit = limit
        self._stats = stats
        self._losses = losses
        self._ids = itertools.count()
        self._in_flight: dict[int, Outgoing] = {}

    def submit(self, key: str, value: Flattened, payload: Payload, wants: int) -> Outgoing:
        box = self.boxes.get(key)
        if box is None:
            box = self.boxes.add(key, Outbox(key))
            if peer := self.lookups.begin(key):
                box.receiver, box.peer = peer.info, peer
        else:
            self.boxes.move_to_end(key)
            if box.failure is not None:
                raise self.report(box, box.failure)
        cost = value.host_size + (value.device.size if value.device else 0) + len(value.layout) + _OVERHEAD_BYTES
        message = Outgoing(box, next(self._ids), wants, value.layout, payload, value.nbytes, cost, self._stats.of(key))
        if self._leaves_at_once(box):
            self._transmit(message)  # first, so that the receiver is not kept waiting for the books
            self._admit(message)
        else:
            message.queued_at = monotonic()
            box.blocked.append(message)
            self._advance(box)
        if box.needs_lookup:
            box.needs_lookup = False
            self.lookups.ask(key)
        return message

    def way_out(self, key: str) -> tuple[Link | None, bool]:
        """The key's link, and whether a message submitted now would be handed to it within that call."""
        box = self.boxes.get(key)
        return (None, False) if box is None or box.peer is None else (box.peer.link, self._leaves_at_once(box))

    def withdraw(self, message: Outgoing) -> bool:
        """Take back a message that has not left."""
        box = message.box
        if message.peer is not None or message.failure is not None:
            return False
        (box.unsent if message.admitted else box.blocked).remove(message)
        if message.admitted:
            message.counts.messages -= 1
            message.counts.bytes -= message.nbytes
            self._credit(message)
            self._advance(box)
        message.payload = EMPTY
        return True

    def report(self, box: Outbox, failure: Failure) -> PeerLost:
        if box.failure is failure:
            box.failure = None
        return failure.error()

    def orphaned_by(self, message: Outgoing, waiting_since: float) -> Loss | None:
        """The unreported loss that may explain why a message has found no receiver."""
        box = message.box
        if message.peer is not None or box.receiver is not None or monotonic() - message.queued_at < _LOOKUP_SECONDS:
            return None
        if box.last_loss is not None and box.last_loss.reported_at >= waiting_since:
            return box.last_loss
        return self._losses.unheard_death(waiting_since)

    def stranded_by(self, message: Outgoing) -> Loss | None:
        """The same for `close`, which loses the message by giving up, and so needs a death that concerns it."""
        if message.box.receiver is not None:
            return None
        loss = self.orphaned_by(message, math.inf)
        if loss is not None and loss is message.box.last_loss and not loss.clean:
            return loss
        return self._losses.death_since(message.queued_at)

    def lift_limit(self) -> None:
        """At close, the receiver is to hold everything, whether or not it is reading."""
        self._limit = math.inf
        for box in self.boxes.values():
            self._advance(box)

    def undelivered(self) -> Iterator[Outgoing]:
        for box in self.boxes.values():
            yield from box.unsent
        for message in self._in_flight.values():
            if message.peer is not None and message.number > message.peer.held:
                yield message

    def restore(self) -> None:
        for key in self.boxes:
            self.lookups.ask(key)

    def on_route(self, key: str, receiver: MemberInfo, peer: Peer | None) -> None:
        box = self.boxes.get(key)
        # While messages are unread, only the link can tell what became of them.
        if box is not None and (box.peer is None or (box.peer.info.id != receiver.id and not box.unread)):
            box.receiver, box.peer, box.last_loss = receiver, peer, None
            self._advance(box)

    def on_peer_claim(self, peer: Peer, key: str, granted: bool) -> None:
        if granted:
            self.on_route(key, peer.info, peer)
        self.lookups.on_announcement(peer, key, granted, in_use=key in self.boxes)

    def on_link(self, peer: Peer) -> None:
        for box in self._routed_to(peer.info.id):
            if box.peer is None:
                box.peer = peer
                self._advance(box)

    def on_receipts(self, peer: Peer, ids: tuple[int, ...]) -> None:
        for message_id in ids:
            message = self._in_flight.get(message_id) if type(message_id) is int else None
            if message is None or message.peer is not peer:
                raise ProtocolError("a receipt for a message that was not sent")
            del self._in_flight[message_id]
            self._credit(message)
            if message.box.blocked:
                self._advance(message.box)

    def on_link_lost(self, peer: Peer, loss: Loss) -> list[Outgoing]:
        """Fail what the peer had not read, and the sends blocked behind that. Returns those messages."""
        unread = [message for message in self._in_flight.values() if message.peer is peer]
        for message in unread:
            del self._in_flight[message.id]
        failed = self._fail(unread, loss, peer.held)
        for box in self.boxes.values():
            if box.peer is peer:
                box.peer, box.receiver, box.needs_lookup, box.last_loss = None, None, True, loss
        return failed

    def on_unreachable(self, loss: Loss) -> list[Outgoing]:
        unsent: list[Outgoing] = []
        for box in self._routed_to(loss.member):
            unsent += box.unsent
            box.unsent.clear()
            box.receiver, box.needs_lookup = None, True
        return self._fail(unsent, loss, held=-1)

    def on_left(self, member: bytes) -> None:
        """It left before we had a link, so nothing is lost: the messages go to the key's next receiver."""
        for box in self._routed_to(member):
            box.receiver = None

    def _leaves_at_once(self, box: Outbox) -> bool:
        return box.peer is not None and not box.blocked and box.unread_bytes <= self._limit

    def _routed_to(self, member: bytes) -> list[Outbox]:
        return [box for box in self.boxes.values() if box.receiver is not None and box.receiver.id == member]

    def _fail(self, messages: list[Outgoing], loss: Loss, held: int) -> list[Outgoing]:
        failed = list(messages)
        for message in messages:
            box = message.box
            message.failure = box.failure = failure = box.failure or Failure(box.key, loss)
            failure.unread += 1
            failure.delivered &= loss.clean and message.number <= held and not box.blocked
            message.payload = EMPTY
            self._credit(message)
            while box.blocked:
                failed.append(box.blocked.popleft())
                failed[-1].failure, failed[-1].payload = failure, EMPTY
        return failed

    def _credit(self, message: Outgoing) -> None:
        message.box.unread -= 1
        message.box.unread_bytes -= message.cost

    def _advance(self, box: Outbox) -> None:
        while box.blocked and box.unread_bytes <= self._limit:
            box.unsent.append(box.blocked.popleft())
            self._admit(box.unsent[-1])
        while box.unsent and box.peer is not None:
            self._transmit(box.unsent.popleft())
        if box.blocked and box.peer is not None:
            box.peer.sync()

    def _admit(self, message: Outgoing) -> None:
        box, counts = message.box, message.counts
        message.admitted = True
        box.unread += 1
        box.unread_bytes += message.cost
        counts.messages += 1
        counts.bytes += message.nbytes

    def _transmit(self, message: Outgoing) -> None:
        box, peer = message.box, message.box.peer
        assert peer is not None
        peer.send_message(box.key, message.id, message.wants, message.layout, message.payload)
        message.counts.route = peer.route_of(message.payload)
        message.peer, message.number, message.layout, message.payload = peer, peer.sent, b"", EMPTY
        self._in_flight[message.id] = message
