"""The sending side of each key: its route, and the messages that nobody has read yet.

A message is blocked while it lacks credit, and unsent while the key has no route. It is unread from the moment at
which it has credit until its ack comes.
"""

import math
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import TensorlinkError, listed
from .._base.keys import RECENT_KEYS
from .._base.ranges import Ranges
from .credit import Credit
from .departures import Departure, Departures
from .effects import Log
from .frames import FOR_REQUEST, NEWS
from .lines import dequeue, enqueue
from .lookups import Lookups
from .losses import Loss, Losses
from .peer import Peer
from .recent import RecentKeys, put_recent
from .sends import Outbox, Send, Slot, size_on_wire
from .step import Step

_LOOKUP_SECONDS = 0.3  # a key that is unmatched for this long has no receiver


class Outboxes:
    def __init__(self, step: Step, credit: Credit, departures: Departures, lookups: Lookups) -> None:
        self.boxes: RecentKeys[Outbox] = RecentKeys(Outbox.is_idle, self._on_forgotten)
        self.unrouted: dict[Outbox, None] = {}  # those that hold unsent messages
        self.starved = step.ledger.starved
        self.losses = Losses(self.boxes, departures.elastic)
        # The sends on forgotten keys. Keys with one send are kept apart, so that those of steps push out no others.
        self._sent_before: tuple[dict[str, int], dict[str, int]] = {}, {}
        self._step = step
        self.credit = credit
        self._departures = departures
        self._lookups = lookups

    def open(self, key: str) -> Outbox:
        box = self.boxes.get(key)
        if box is None:
            box = self.boxes.add(Outbox(self._step.ledger, key))
            box.admitted = sum(counts.pop(key, 0) for counts in self._sent_before)
            box.failure = self.losses.first_on(key)
            if peer := self._lookups.begin(key):
                box.receiver, box.peer = peer.info, peer
        return box

    def submit(self, box: Outbox, layout: bytes, payload: Any, nbytes: int, slot: Slot | None) -> Send:
        """For a message that the box's channel could not take at once."""
        send = Send(self._step, box, layout, payload, nbytes, slot)
        box.used = send.number
        if slot is not None:
            slot.number, slot.send = send.number, send
        if box.failure is not None:
            self._refuse(send, box.failure)
            send.slot = None
            return send
        box.blocked.append(send)
        self._advance(box)
        if box.needs_lookup:
            self._look_up(box)
        return send

    def has_credit(self, box: Outbox) -> bool:
        return not box.blocked and self.credit.allows(box)

    def has_waiting(self, numbers: range) -> bool:
        """Whether a message with one of these ids has yet to leave."""
        lines = [*(box.unsent for box in self.unrouted), *(box.blocked for box in self.starved)]
        places = ((line, bisect_left(line, numbers.start, key=attrgetter("number"))) for line in lines)
        return any(place < len(line) and line[place].number in numbers for line, place in places)

    def cancel(self, send: Send, verb: str = "cancelled") -> bool:
        """Take back a message that has not left."""
        step, box = self._step, send.box
        if send.peer is not None or send.has_failed or send.cancelled:
            return False
        dequeue(box.unsent if send.admitted else box.blocked, send)
        send.complete(step, TensorlinkError(f"the send on {box.key!r} was {verb}"))
        if send.admitted:
            box.counts.add(box.used, None, -1, -send.nbytes, -size_on_wire(send.payload))
            box.charge(-1, -send.cost)
        send.cancelled, send.payload = True, None
        self._advance(box)
        self.feed_starved()
        return True

    def discard(self, key: str) -> list[Send]:
        """Cancel all that has not left. The newest go first, so that none gets an earlier one's credit."""
        box = self.boxes.get(key)
        return [send for send in reversed([*box.unsent, *box.blocked]) if self.cancel(send, "discarded")] if box else []

    def hand_out(self, box: Outbox, worker: Peer) -> Send:
        """Send a shared key's oldest message. It keeps its payload, in case it comes back."""
        send = box.unsent[0]
        layout, payload = send.layout, send.payload
        payload.keep()
        if send.slot is not None:
            send.slot.is_plain = False  # its reply also says that the worker has finished
        self._send_oldest(box, worker)
        send.layout, send.payload = layout, payload
        self._advance(box)
        return send

    def take_back(self, send: Send, worker: Peer) -> None:
        """Undo `hand_out`, so that the job goes to the next worker that asks."""
        if worker.unread.pop(send.number, None) is None:
            send.box.charge(1, send.cost)
        send.peer, send.slot = None, worker.awaited.pop(send.number, None)
        if send.slot is None and send.wants:  # the next worker will run a backward pass all the same
            send.slot = Slot(send.box, send.wants)
            send.slot.is_spare, send.slot.send = True, send
        if send.slot is not None:
            send.slot.peer = None
        enqueue(send.box.unsent, send)
        self._advance(send.box)

    def write_off(self, send: Send, worker: Peer) -> None:
        """Return the credit of a message that was handed out, and whose ack will never come."""
        if worker.unread.pop(send.number, None):
            send.box.charge(-1, -send.cost)
            self._advance(send.box)
            self.feed_starved()

    def judge(self, send: Send, waiting_since: int) -> None:
        if departure := self.orphaned_by(send, waiting_since):
            context = f"nobody receives on {send.box.key!r}, and a member of the group has gone"
            send.blame(self._step, departure, context)

    def orphaned_by(self, send: Send | None, waiting_since: float) -> Departure | None:
        """The unreported departure that may explain why a message has found no receiver."""
        if send is None or send.peer is not None or self._step.now - send.began < _LOOKUP_SECONDS:
            return None
        if (box := send.box).receivers():
            return None
        if box.last_departure is not None and box.last_departure.reported_at >= waiting_since:
            return box.last_departure
        return self._departures.unreported_death(waiting_since)

    def stranded_by(self, send: Send) -> Departure | None:
        """The same for `close`, which loses the message by giving up, and so needs a death that concerns it."""
        if send.box.receivers() or send.box.is_acknowledged:  # whose workers are expected to be replaced
            return None
        departure = self.orphaned_by(send, math.inf)
        if departure is not None and departure is send.box.last_departure and not departure.clean:
            return departure
        return self._departures.death_since(send.number)

    def backlogs(self) -> Iterator[tuple[str, int, int]]:
        return ((box.key, box.unread, box.unread_bytes) for box in self.boxes.values() if box.unread)

    def ask_for_missing_links(self) -> None:
        """A lookup makes both ends connect. One may have ignored the last, while it still had a dying link to us."""
        stuck = [box for box in self.unrouted if self._step.now - box.unsent[0].began > _LOOKUP_SECONDS]
        for key in {box.receiver.id: box.key for box in stuck if box.receiver is not None}.values():
            self._lookups.ask(key)

    def lift_limit(self) -> None:
        """At close, the receiver is to hold everything, whether or not it is reading."""
        self.credit.lift()
        for box in list(self.starved):
            self._advance(box)

    def on_route(self, key: str, receiver: MemberInfo, peer: Peer | None) -> None:
        box = self.boxes.get(key)
        # While messages are unread, only the link can tell what became of them.
        if box is not None and (box.peer is None or (box.peer.info.id != receiver.id and not box.unread)):
            box.receiver, box.peer = receiver, peer
            # The server may name a receiver whose death it has yet to learn of.
            if peer is not None or (box.last_departure and box.last_departure.member != receiver.id):
                box.last_departure = None
            self._advance(box)

    def on_link(self, peer: Peer) -> None:
        for box in self._routed_to(peer.info.id):
            self.on_route(box.key, peer.info, peer)

    def feed_starved(self) -> None:
        """After credit has returned. Under a total limit any box may use it, and they take turns."""
        repaid = self._step.ledger.repaid
        for box in list(self.starved if self.credit.total_limit < math.inf else repaid):
            if box.blocked and (box in repaid or self.credit.allows(box)):
                self._advance(box)
        repaid.clear()

    def on_link_lost(self, peer: Peer, departure: Departure) -> list[Send]:
        """Fail what the peer had not read. Returns the sends that were blocked behind that, which fail too."""
        for box in self._routed_to(peer.info.id):
            if box.peer is peer:
                box.peer, box.receiver, box.needs_lookup, box.last_departure = None, None, True, departure
        lost: defaultdict[Outbox, Ranges] = defaultdict(Ranges)
        in_transit = {peer.unread[number][0] for number in peer.in_transit()}
        for number, (box, cost, _, position) in peer.unread.items():
            box.charge(-1, -cost)
            numbers, slot = lost[box], peer.awaited.get(number)
            if slot is None or slot.wants != FOR_REQUEST:  # which reports its own loss
                numbers.add(position)
        refused = []
        for box, numbers in lost.items():
            delivered = departure.clean and box not in in_transit and not box.blocked
            refused += self._lose(box, Loss(box.key, departure, numbers, delivered))
        peer.unread.clear()
        self.feed_starved()
        return refused

    def on_unreachable(self, departure: Departure) -> list[Send]:
        """Fail the messages that were waiting for the link. Returns them."""
        return [send for box in self._routed_to(departure.member) for send in self.fail_unsent(box, departure)]

    def fail_unsent(self, box: Outbox, departure: Departure) -> list[Send]:
        """Returns those messages, and the sends that were blocked behind them."""
        unsent, box.unsent, box.receiver, box.needs_lookup = list(box.unsent), deque(), None, True
        self.unrouted.pop(box, None)
        loss = self._drop(box, unsent, departure)
        failed = [*unsent, *self._lose(box, loss)] if unsent else []
        self.feed_starved()
        return failed

    def refuse_messages(self, box: Outbox, refusal: Departure) -> list[Send]:
        """Fail all that has not left, except requests. Returns those sends."""
        unsent, blocked = ([each for each in line if each.wants != FOR_REQUEST] for line in (box.unsent, box.blocked))
        for send in (*unsent, *blocked):
            dequeue(box.unsent if send.admitted else box.blocked, send)
        self._record(self._drop(box, unsent, refusal), blocked)
        self._advance(box)
        self.feed_starved()
        return [*unsent, *blocked]

    def on_left(self, member: bytes) -> None:
        """It left before we had a link, so nothing is lost: the messages go to the key's next receiver."""
        for box in self._routed_to(member):
            box.receiver = None

    def _routed_to(self, member: bytes) -> list[Outbox]:
        return [box for box in self.boxes.values() if box.receiver is not None and box.receiver.id == member]

    def _advance(self, box: Outbox) -> None:
        """Move the box's messages on, as far as its credit and its route allow."""
        step = self._step
        while box.unsent and box.peer is not None:
            self._send_oldest(box, box.peer)
        while box.blocked and self.credit.allows(box):
            send = box.blocked[0]
            dequeue(box.blocked, send)
            self.starved.pop(box, None)  # it has had its turn
            send.complete(step)
            self._admit(send, box.peer)
        if box.blocked and box.peer is not None:
            box.peer.sync()
        if box.unsent and box.needs_lookup:  # it was blocked when its link was lost
            self._look_up(box)
        if box.unsent and box.idle_workers:
            for worker in box.idle_workers:
                worker.say(NEWS, box.key)
            box.idle_workers = {}
        for table, line in (self.unrouted, box.unsent), (self.starved, box.blocked):
            if line:
                table[box] = None
            else:
                table.pop(box, None)

    def _look_up(self, box: Outbox) -> None:
        box.needs_lookup = box.is_refused = False
        self._lookups.ask(box.key)

    def _admit(self, send: Send, peer: Peer | None) -> None:
        box, route = send.box, peer.route_of(send.payload.device) if peer else None
        send.note_admitted()
        box.charge(1, send.cost)
        self.credit.warn_if_high(self.boxes.values())
        box.counts.add(self._step.next_number(), route, 1, send.nbytes, size_on_wire(send.payload))
        if peer is None:
            enqueue(box.unsent, send)
        else:
            self._transmit(send, peer)

    def _send_oldest(self, box: Outbox, peer: Peer) -> None:
        send = box.unsent[0]
        dequeue(box.unsent, send)
        box.counts.add(self._step.next_number(), peer.route_of(send.payload.device), 0, 0, 0)
        self._transmit(send, peer)

    def _transmit(self, send: Send, peer: Peer) -> None:
        peer.transmit(send.box, send.number, send.position, send.cost, send.layout, send.payload, send.slot)
        send.peer, send.slot = peer, None
        send.drop_payload()

    def _drop(self, box: Outbox, sends: list[Send], departure: Departure) -> Loss:
        """For unsent messages that have been taken out of their line."""
        for send in sends:
            box.charge(-1, -send.cost)
            send.has_failed, send.payload = True, None
        return Loss(box.key, departure, Ranges(send.position for send in sends if send.wants != FOR_REQUEST))

    def _lose(self, box: Outbox, loss: Loss) -> list[Send]:
        """Returns the sends that were blocked behind the lost messages."""
        blocked = list(box.blocked)
        box.blocked.clear()
        self.starved.pop(box, None)
        self._record(loss, blocked)
        return blocked

    def _record(self, loss: Loss, blocked: list[Send]) -> None:
        """Fail the sends that were blocked. One that has no handle left to raise that counts as sent, and as lost."""
        for send in blocked:
            if send.handle is not None and send.handle() is None:
                send.note_admitted()
                loss.numbers.add(send.position)
        if loss.numbers:
            loss = self.losses.add(loss)
        for send in blocked:
            self._refuse(send, loss)

    def _refuse(self, send: Send, loss: Loss) -> None:
        send.report(self._step, loss)
        send.has_failed, send.payload = True, None

    def _on_forgotten(self, boxes: list[Outbox]) -> None:
        self._lookups.forget([box.key for box in boxes])
        lost = []
        for box in boxes:
            box.peer = None  # a thread without the lock may still have the box
            put_recent(self._sent_before[box.admitted > 1], box.key, box.admitted, RECENT_KEYS)
            if box.failure is not None:
                lost += [each for each in self.losses.on_forgotten(box.key) if not each.delivered]
        if lost:  # no call may ever come on these keys again
            keys = listed(dict.fromkeys(repr(each.key) for each in lost))
            self._step.emit(Log(f"messages sent on {keys} may never have been read: {lost[0].departure}"))
