"""The sender's side of a shared key. A message, or *job*, leaves only when a worker asks for one.

A worker may hand back a job that its program has not taken. A plain job that a dead worker may have taken is never sent
again, but reported. One that the worker is to acknowledge stays here until it has, and else goes to another.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from ..._base.errors import listed
from ..._base.keys import RECENT_KEYS
from ..._base.ranges import Ranges
from ..departures import Departure
from ..effects import Log
from ..frames import NEWS, NOTHING
from ..lookups import Lookups
from ..losses import LostJobs
from ..outboxes import Outboxes
from ..peer import Peer
from ..sends import Outbox, Send, Slot
from ..step import Step

_WORKERS_OUTLIVED = 3  # then a job is reported, so that it cannot kill them all


@dataclass(eq=False)
class _Hands:
    """What one worker has had from us. Jobs are listed by their ids."""

    offered: dict[int, Send] = field(default_factory=dict)  # plain ones that may yet come back
    held: dict[int, Send] = field(default_factory=dict)  # those that await its program's `ack`
    done: dict[int, Send] = field(default_factory=dict)  # acknowledged, but their results had yet to leave
    taken: dict[str, Ranges] = field(default_factory=dict)  # the numbers that its death would lose, on recent keys
    taken_earlier: int = 0

    def note_taken(self, send: Send) -> None:
        key = send.box.key
        numbers = self.taken[key] = self.taken.pop(key, Ranges())  # the newest key goes last
        numbers.add(send.position)
        send.drop_payload()
        if len(self.taken) > RECENT_KEYS:
            self.taken_earlier += len(self.taken.pop(next(iter(self.taken))))


class Dispatch:
    _done_bytes = 0  # of the jobs that are kept without counting as unread

    def __init__(self, step: Step, outboxes: Outboxes, lookups: Lookups, peer_of: dict[bytes, Peer]) -> None:
        self._step = step
        self._outboxes = outboxes
        self._lookups = lookups
        self._peer_of = peer_of
        self._hands: defaultdict[Peer, _Hands] = defaultdict(_Hands)

    def unread(self) -> Iterator[tuple[Send, Peer]]:
        """The jobs that may yet come back."""
        for worker, hands in self._hands.items():
            for jobs in (hands.held, hands.offered):
                yield from ((send, worker) for number, send in jobs.items() if number in worker.unread)

    def awaits_ack(self, send: Send, worker: Peer) -> bool:
        return send.number in self._hands[worker].held

    def has_served(self, worker: Peer) -> bool:
        return worker in self._hands

    def workers(self) -> list[Peer]:
        """Those that have been handed a job which their program may not have taken."""
        return [worker for worker, hands in self._hands.items() if hands.offered]

    def shared_with(self, member: bytes) -> list[Outbox]:
        return [box for box in self._outboxes.boxes.values() if member in box.workers]

    def on_worker(self, key: str, worker: MemberInfo) -> None:
        if box := self._outboxes.boxes.get(key):
            box.workers[worker.id] = worker
            if peer := self._peer_of.get(worker.id):
                self._greet(box, peer)

    def on_link(self, peer: Peer) -> None:
        for box in self.shared_with(peer.info.id):
            self._greet(box, peer)

    def on_ask(self, worker: Peer, key: str, will_ack: bool) -> None:
        hands, box = self._catch_up(worker), self._outboxes.boxes.get(key)
        if box is not None:
            box.is_acknowledged |= will_ack
        if box is not None and box.unsent:
            send = self._outboxes.hand_out(box, worker)
            (hands.held if will_ack else hands.offered)[send.number] = send
            return
        worker.say(NOTHING, key)
        if box is not None:
            box.idle_workers[worker] = None

    def on_return(self, worker: Peer, message_id: int) -> None:
        hands = self._hands[worker]
        send = hands.offered.pop(message_id, None) or hands.held.pop(message_id, None)
        if send is None or message_id not in worker.unread:
            raise ProtocolError("it handed back a message that it does not hold")
        self._outboxes.take_back(send, worker)

    def on_hold(self, worker: Peer, message_id: int) -> None:
        hands = self._catch_up(worker)
        if send := hands.offered.pop(message_id, None):
            hands.held[message_id] = send

    def on_released(self, worker: Peer, message_id: int) -> None:
        hands = self._hands[worker]
        if send := hands.held.pop(message_id, None):
            hands.offered[message_id] = send

    def on_done(self, worker: Peer, message_id: int) -> None:
        """Its credit returns, or a program that takes results only after it has sent every job would never do so."""
        hands = self._hands[worker]
        if send := hands.held.pop(message_id, None):
            hands.done[message_id] = send
            send.box.kept += 1
            self._done_bytes += send.cost
            if self._done_bytes > self._step.ledger.limit:
                send.drop_payload()  # it can still be reported
            self._outboxes.write_off(send, worker)

    def on_finished(self, worker: Peer, message_id: int) -> None:
        hands = self._hands[worker]
        if send := hands.held.pop(message_id, None) or self._pop_done(hands, message_id):
            send.drop_payload()
            self._outboxes.write_off(send, worker)

    def on_answered(self, worker: Peer, slot: Slot) -> None:
        """Its token has the gradient, or the worker's own error."""
        if worker in self._hands and (numbers := self._catch_up(worker).taken.get(slot.box.key)):
            numbers.discard(slot.position)

    def on_lost(self, worker: Peer, departure: Departure) -> None:
        """Before `Outboxes` hears of it, so that no message of a shared key is left for that to fail."""
        for box in self._outboxes.boxes.values():
            box.idle_workers.pop(worker, None)
        if worker in self._hands:
            self._empty_hands(worker, departure)
        for box in [] if departure.final else self.shared_with(departure.member):
            self._lookups.ask(box.key)  # if the worker is alive, the answer makes a new link

    def on_absent(self, departure: Departure) -> None:
        for box in self.shared_with(departure.member):
            box.workers.pop(departure.member, None)
            box.last_departure = departure

    def on_tick(self) -> None:
        for worker in self._hands:
            self._catch_up(worker)
        # A worker may have ignored the last lookup, while it still had a dying link to us.
        for box in self._outboxes.unrouted:
            if box.workers.keys() - self._peer_of.keys():
                self._lookups.ask(box.key)

    def release(self) -> None:
        self._hands.clear()

    def _greet(self, box: Outbox, worker: Peer) -> None:
        box.last_departure = None
        worker.say(NEWS, box.key)

    def _catch_up(self, worker: Peer) -> _Hands:
        """The channel takes acks without a word to us."""
        hands = self._hands[worker]
        for number in [each for each in hands.offered if each not in worker.unread]:
            hands.note_taken(hands.offered.pop(number))
        return hands

    def _pop_done(self, hands: _Hands, message_id: int) -> Send | None:
        if send := hands.done.pop(message_id, None):
            send.box.kept -= 1
            self._done_bytes -= send.cost
        return send

    def _empty_hands(self, worker: Peer, departure: Departure) -> None:
        hands = self._catch_up(worker)
        del self._hands[worker]
        if departure.clean:
            hands.taken, hands.taken_earlier = {}, 0
        lost = []
        for send in hands.offered.values():
            if departure.said_goodbye:  # which comes with all the acks
                self._outboxes.take_back(send, worker)
            else:
                lost.append(send)
        for send in [*hands.held.values(), *filter(None, (self._pop_done(hands, each) for each in list(hands.done)))]:
            # A worker that says goodbye has handed back what it had not taken, except what had yet to reach it.
            entry = worker.unread.get(send.number)
            send.outlived += not (departure.said_goodbye and entry is not None and entry[2] > worker.held)
            if send.outlived < _WORKERS_OUTLIVED and send.payload is not None:
                self._outboxes.take_back(send, worker)
            else:
                lost.append(send)
        for send in lost:
            hands.note_taken(send)
        self._report(hands, departure)
        for send in lost:
            self._outboxes.write_off(send, worker)

    def _report(self, hands: _Hands, departure: Departure) -> None:
        news: list[LostJobs] = []
        for key, numbers in hands.taken.items():
            if numbers or (hands.taken_earlier and not news):
                news.append(LostJobs(key, departure, numbers, unnamed=0 if news else hands.taken_earlier))
                self._outboxes.losses.add(news[-1])
        if news:  # at once, because no call on the key may ever come
            self._step.emit(Log(f"{listed(each.summary() for each in news)}: {departure}"))
