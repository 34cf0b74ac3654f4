"""The sending side of each key: its route, its credit, and the messages that nobody has read yet.

A message is blocked while it lacks credit, and unsent while the key has no route. It is unread from the moment at
which it has credit until its receipt comes.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from .._base.errors import PeerLost, TensorlinkError, listed
from .departures import Departure, Departures
from .effects import Log
from .frames import MESSAGE
from .lookups import Lookups
from .operation import Blocked, Operation
from .peer import Peer
from .recent import RecentKeys, Traffic
from .step import Step

_LOOKUP_SECONDS = 0.3  # a key that is unmatched for this long has no receiver
OVERHEAD_BYTES = 256  # charged for each message, so that empty ones cannot pile up without bound
_OLD_FAILURES_KEPT = 16


@dataclass(eq=False)
class Failure:
    """Messages of one key that went down with their receiver."""

    key: str
    departure: Departure
    unread: int = 0
    delivered: bool = True  # all of them reached a receiver that then closed, and was warned

    def error(self) -> PeerLost:
        return self.departure.error(f"{self.unread} message(s) sent on {self.key!r} may never have been read")


@dataclass(eq=False)
class Outbox:
    key: str
    needs_lookup: bool = False  # it has lost its receiver, so the next send asks for another
    receiver: MemberInfo | None = None
    peer: Peer | None = None
    blocked: deque["Send"] = field(default_factory=deque)
    unsent: deque["Send"] = field(default_factory=deque)
    unread: int = 0
    unread_bytes: int = 0
    failure: Failure | None = None  # for the next call to raise
    last_departure: Departure | None = None  # of its receiver, until it has another

    def is_idle(self) -> bool:
        return not self.unread and not self.blocked


class Send(Operation):
    """One message. It completes when it has credit, which is when `send` may return."""

    admitted = False  # it has credit
    cancelled = False
    peer: Peer | None = None  # set once it has left
    failure: Failure | None = None

    def __init__(self, step: Step, box: Outbox, wants: int, layout: bytes, payload: Any, nbytes: int) -> None:
        self.callbacks = []
        self.number = step.next_number()  # also its id on the wire
        self.began = step.now
        self.box = box
        self.wants = wants
        self.layout = layout
        self.payload = payload
        self.nbytes = nbytes
        self.cost: int = payload.size + (payload.device.size if payload.device else 0) + len(layout) + OVERHEAD_BYTES

    def describe(self, kind: str) -> Blocked:
        box = self.box
        receiver = box.receiver if self.peer is None else self.peer.info
        notes = [] if receiver else ["Nobody receives on that key."]
        if kind == "send":
            notes.append(f"{box.unread} messages of {box.unread_bytes:,} bytes are unread, above max_pending_bytes.")
        return Blocked(kind, box.key, [receiver] if receiver else [], notes)


class Outboxes:
    def __init__(self, step: Step, limit: float, traffic: Traffic, departures: Departures, lookups: Lookups) -> None:
        self.boxes: RecentKeys[Outbox] = RecentKeys(step, Outbox.is_idle, self._on_forgotten)
        self.unrouted: OrderedDict[Outbox, None] = OrderedDict()  # those that hold unsent messages
        self._old_failures: dict[str, Failure] = {}  # of forgotten keys, for `close` to raise
        self._step = step
        self.limit = limit
        self._traffic = traffic
        self._departures = departures
        self._lookups = lookups

    def submit(self, key: str, wants: int, layout: bytes, payload: Any, nbytes: int) -> Send:
        step, box = self._step, self.boxes.get(key)
        if box is None:
            box = self.boxes.add(key, Outbox(key))
            if peer := self._lookups.begin(key):
                box.receiver, box.peer = peer.info, peer
        else:
            self.boxes.move_to_end(key)
            step.save(box)
        send = Send(step, box, wants, layout, payload, nbytes)
        if box.failure is not None:
            self._refuse(send, box.failure)
            return send
        if box.peer is not None and self.has_credit(box):
            send.done = True
            self._admit(send, box.peer)
        else:
            step.enqueue(box.blocked, send)
            self._advance(box)
        if box.needs_lookup:
            box.needs_lookup = False
            self._lookups.ask(key)
        return send

    def has_credit(self, box: Outbox) -> bool:
        return not box.blocked and box.unread_bytes <= self.limit

    def cancel(self, send: Send) -> bool:
        """Take back a message that has not left."""
        step, box = self._step, send.box
        if send.peer is not None or send.failure is not None or send.cancelled:
            return False
        step.dequeue(box.unsent if send.admitted else box.blocked, send)
        send.complete(step, TensorlinkError(f"the send on {box.key!r} was cancelled"))
        send.cancelled, send.payload = True, None
        if send.admitted:
            self._traffic.count(box.key, None, -1, -send.nbytes)
            self._return_credit(box, send.cost)
            self._advance(box)
        return True

    def judge(self, send: Send, waiting_since: int) -> None:
        if departure := self.orphaned_by(send, waiting_since):
            context = f"nobody receives on {send.box.key!r}, and a member of the group has gone"
            send.blame(self._step, departure, context)

    def on_reported(self, send: Send, departure: Departure) -> None:
        """The program has heard of this departure from a call on the message's key, so the next need not raise."""
        box = send.box
        if box.failure is not None and box.failure.departure is departure:
            self._step.save(box)
            box.failure = None

    def orphaned_by(self, send: Send, waiting_since: float) -> Departure | None:
        """The unreported departure that may explain why a message has found no receiver."""
        box = send.box
        if send.peer is not None or box.receiver is not None or self._step.now - send.began < _LOOKUP_SECONDS:
            return None
        if box.last_departure is not None and box.last_departure.reported_at >= waiting_since:
            return box.last_departure
        return self._departures.unreported_death(waiting_since)

    def stranded_by(self, send: Send) -> Departure | None:
        """The same for `close`, which loses the message by giving up, and so needs a death that concerns it."""
        if send.box.receiver is not None:
            return None
        departure = self.orphaned_by(send, math.inf)
        if departure is not None and departure is send.box.last_departure and not departure.clean:
            return departure
        return self._departures.death_since(send.number)

    def failures(self) -> Iterator[Failure]:
        """Those that no call has raised yet."""
        yield from self._old_failures.values()
        yield from filter(None, (box.failure for box in self.boxes.values()))

    def backlogs(self) -> Iterator[tuple[str, int, int]]:
        return ((box.key, box.unread, box.unread_bytes) for box in self.boxes.values() if box.unread)

    def ask_for_missing_links(self) -> None:
        """A lookup makes both ends connect. One may have ignored the last, while it still had a dying link to us."""
        stuck = [box for box in self.unrouted if self._step.now - box.unsent[0].began > _LOOKUP_SECONDS]
        for key in {box.receiver.id: box.key for box in stuck if box.receiver is not None}.values():
            self._lookups.ask(key)

    def lift_limit(self) -> None:
        """At close, the receiver is to hold everything, whether or not it is reading."""
        self._step.save(self)
        self.limit = math.inf
        for box in self.boxes.values():
            self._advance(box)

    def on_route(self, key: str, receiver: MemberInfo, peer: Peer | None) -> None:
        box = self.boxes.get(key)
        # While messages are unread, only the link can tell what became of them.
        if box is not None and (box.peer is None or (box.peer.info.id != receiver.id and not box.unread)):
            self._step.save(box)
            box.receiver, box.peer = receiver, peer
            # The server may name a receiver whose death it has yet to learn of.
            if peer is not None or (box.last_departure and box.last_departure.member != receiver.id):
                box.last_departure = None
            self._advance(box)

    def on_link(self, peer: Peer) -> None:
        for box in self._routed_to(peer.info.id):
            self.on_route(box.key, peer.info, peer)

    def on_receipts(self, peer: Peer, ids: tuple[Any, ...]) -> None:
        step = self._step
        boxes: dict[Outbox, None] = {}
        try:
            read = step.pop_all(peer.unread, ids)
        except (KeyError, TypeError):
            raise ProtocolError("a receipt for a message that was not sent") from None
        for box, cost, _ in read:
            if box not in boxes:
                step.save(box)
                boxes[box] = None
            box.unread -= 1
            box.unread_bytes -= cost
        for box in boxes:
            if box.blocked:
                self._advance(box)

    def on_link_lost(self, peer: Peer, departure: Departure) -> list[Send]:
        """Fail what the peer had not read. Returns the sends that were blocked behind that, which fail too."""
        self._step.save(peer)
        unread, peer.unread = peer.unread, {}
        for box in self._routed_to(peer.info.id):
            if box.peer is peer:
                self._step.save(box)
                box.peer, box.receiver, box.needs_lookup, box.last_departure = None, None, True, departure
        refused = []
        for box, cost, position in unread.values():
            refused += self._lose(box, cost, departure, was_held=position <= peer.held)
        return refused

    def on_unreachable(self, departure: Departure) -> list[Send]:
        """Fail the messages that were waiting for the link. Returns them."""
        step, failed = self._step, []
        for box in self._routed_to(departure.member):
            step.save(box)
            step.pop(self.unrouted, box)
            unsent, box.unsent, box.receiver, box.needs_lookup = box.unsent, deque(), None, True
            for send in unsent:
                failed += [send, *self._lose(box, send.cost, departure, was_held=False)]
                step.save(send)
                send.failure, send.payload = box.failure, None
        return failed

    def on_left(self, member: bytes) -> None:
        """It left before we had a link, so nothing is lost: the messages go to the key's next receiver."""
        for box in self._routed_to(member):
            self._step.save(box)
            box.receiver = None

    def _routed_to(self, member: bytes) -> list[Outbox]:
        return [box for box in self.boxes.values() if box.receiver is not None and box.receiver.id == member]

    def _advance(self, box: Outbox) -> None:
        """Move the box's messages on, as far as its credit and its route allow."""
        step = self._step
        step.save(box)
        while box.unsent and box.peer is not None:
            send = box.unsent[0]
            step.dequeue(box.unsent, send)
            step.save(send)
            self._traffic.count(box.key, box.peer.route_of(send.payload.device), 0, 0)
            self._transmit(send, box.peer)
        while box.blocked and box.unread_bytes <= self.limit:
            send = box.blocked[0]
            step.dequeue(box.blocked, send)
            send.complete(step)
            self._admit(send, box.peer)
        if box.blocked and box.peer is not None:
            box.peer.sync()
        if box.unsent:
            step.put(self.unrouted, box, None)
        else:
            step.pop(self.unrouted, box)

    def _admit(self, send: Send, peer: Peer | None) -> None:
        """The caller has saved the message and its box."""
        box = send.box
        send.admitted = True
        box.unread += 1
        box.unread_bytes += send.cost
        self._traffic.count(box.key, peer.route_of(send.payload.device) if peer else None, 1, send.nbytes)
        if peer is None:
            self._step.enqueue(box.unsent, send)
        else:
            self._transmit(send, peer)

    def _transmit(self, send: Send, peer: Peer) -> None:
        peer.say(MESSAGE, send.box.key, send.number, send.wants, send.layout, payload=send.payload)
        send.peer, send.layout, send.payload = peer, b"", None
        self._step.put(peer.unread, send.number, (send.box, send.cost, peer.sent))
        if send.wants:
            self._step.put(peer.unanswered, send.number, None)

    def _return_credit(self, box: Outbox, cost: int) -> None:
        self._step.save(box)
        box.unread -= 1
        box.unread_bytes -= cost

    def _lose(self, box: Outbox, cost: int, departure: Departure, was_held: bool) -> list[Send]:
        """An unread message has gone down with its receiver. Returns the sends that were blocked behind it."""
        self._return_credit(box, cost)
        box.failure = failure = box.failure or Failure(box.key, departure)
        self._step.save(failure)
        failure.unread += 1
        failure.delivered &= departure.clean and was_held and not box.blocked
        blocked, box.blocked = list(box.blocked), deque()
        for send in blocked:
            self._refuse(send, failure)
        return blocked

    def _refuse(self, send: Send, failure: Failure) -> None:
        send.complete(self._step, failure.error(), failure.departure)
        send.failure, send.payload = failure, None

    def _on_forgotten(self, boxes: list[Outbox]) -> None:
        self._lookups.forget([box.key for box in boxes])
        # No call may ever come on these keys again, so what they have lost is logged now and raised by `close`.
        failures = [box.failure for box in boxes if box.failure is not None and not box.failure.delivered]
        for failure in failures:
            self._step.put_recent(self._old_failures, failure.key, failure, _OLD_FAILURES_KEPT)
        if failures:
            keys = listed(repr(failure.key) for failure in failures)
            self._step.emit(Log(f"messages sent on {keys} may never have been read: {failures[0].departure}"))
