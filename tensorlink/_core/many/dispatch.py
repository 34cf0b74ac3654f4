"""The sender's side of a shared key. A message leaves only when a worker asks for one.

Until its ack comes, the worker may hand it back. From then on it is in the worker's hands, until the worker says
that it has finished with it. A message that a dead worker may have had is never sent again, but reported.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from ..._base.errors import TensorlinkError, listed
from ..departures import Departure
from ..effects import Log
from ..frames import NEWS, NOTHING
from ..lookups import Lookups
from ..outboxes import Outboxes
from ..peer import Peer
from ..sends import Failure, Outbox, Send
from ..step import Step


@dataclass(eq=False)
class _LostWork(Failure):
    """Messages that may have died with their workers. `departure` is the latest of those deaths."""

    sends: dict[Send, Departure] = field(default_factory=dict)

    def error(self) -> TensorlinkError:
        positions = listed(str(position) for position in sorted(send.position for send in self.sends))
        earlier = [each for each in dict.fromkeys(self.sends.values()) if each is not self.departure]
        return self.departure.error(
            f"{len(self.sends)} message(s) sent on {self.key!r} may have died with a worker (no. {positions}, counting "
            f"from 1){''.join(f': {each}; then' for each in earlier[-3:])}"
        )

    def is_told_by(self, send: Send | None, departure: Departure) -> bool:
        if send is None:
            return False
        self.sends.pop(send, None)  # its token has raised
        return send.failure is self or not self.sends


class Dispatch:
    def __init__(self, step: Step, outboxes: Outboxes, lookups: Lookups, peer_of: dict[bytes, Peer]) -> None:
        self._step = step
        self._outboxes = outboxes
        self._lookups = lookups
        self._peer_of = peer_of
        self._handed: dict[Peer, dict[int, Send]] = {}

    def unread(self) -> Iterator[tuple[str, Peer]]:
        """The key and the worker of each message that may yet come back."""
        for worker, sends in self._handed.items():
            yield from ((send.box.key, worker) for send in sends.values() if send.number in worker.unread)

    def workers(self) -> list[Peer]:
        """Those that have been handed a message, and have not finished with it."""
        return list(self._handed)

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

    def on_ask(self, worker: Peer, key: str) -> None:
        box = self._outboxes.boxes.get(key)
        if box is None or not box.unsent:
            worker.say(NOTHING, key)
            if box is not None:
                box.idle_workers[worker] = None
            return
        send = self._outboxes.hand_out(box, worker)
        box.in_hand += 1
        if worker not in self._handed:
            self._handed[worker] = {}
        self._handed[worker][send.number] = send

    def on_return(self, worker: Peer, message_id: int) -> None:
        if message_id not in worker.unread or (send := self._forget(worker, message_id)) is None:
            raise ProtocolError("it handed back a message that it does not hold")
        self._outboxes.take_back(send, worker)

    def on_finished(self, worker: Peer, message_id: int) -> None:
        if send := self._forget(worker, message_id):
            self._drop_payload(send)

    def on_lost(self, worker: Peer, departure: Departure) -> None:
        """Before `Outboxes` hears of it, so that no message of a shared key is left for that to fail."""
        lost: dict[Outbox, list[Send]] = {}
        for send in list(self._handed.get(worker, {}).values()):
            self._forget(worker, send.number)
            is_unread = send.number in worker.unread
            if is_unread and departure.said_goodbye:  # a goodbye comes with all the acks
                self._outboxes.take_back(send, worker)
                continue
            self._outboxes.write_off(send, worker)
            self._drop_payload(send)
            if not departure.clean:
                lost.setdefault(send.box, []).append(send)
        for box, sends in lost.items():
            self._report(box, sends, departure)
        for box in self._outboxes.boxes.values():
            box.idle_workers.pop(worker, None)
        for box in [] if departure.final else self.shared_with(departure.member):
            self._lookups.ask(box.key)  # if the worker is alive, the answer makes a new link

    def on_absent(self, departure: Departure) -> None:
        for box in self.shared_with(departure.member):
            box.workers.pop(departure.member, None)
            box.last_departure = departure

    def on_tick(self) -> None:
        for worker, sends in self._handed.items():
            for send in sends.values():
                if send.number not in worker.unread:
                    self._drop_payload(send)
        # A worker may have ignored the last lookup, while it still had a dying link to us.
        for box in self._outboxes.unrouted:
            if box.workers.keys() - self._peer_of.keys():
                self._lookups.ask(box.key)

    def _greet(self, box: Outbox, worker: Peer) -> None:
        box.last_departure = None
        worker.say(NEWS, box.key)

    def _forget(self, worker: Peer, message_id: int) -> Send | None:
        sends = self._handed.get(worker, {})
        if send := sends.pop(message_id, None):
            send.box.in_hand -= 1
            if not sends:
                self._handed.pop(worker, None)
        return send

    def _drop_payload(self, send: Send) -> None:
        if send.payload is not None:
            send.layout, send.payload = b"", None

    def _report(self, box: Outbox, sends: list[Send], departure: Departure) -> None:
        news = _LostWork(box.key, departure, delivered=False, sends=dict.fromkeys(sends, departure))
        self._step.emit(Log(str(news.error())))  # at once, because no call on the key may ever come
        if isinstance(box.failure, _LostWork):
            news.sends = box.failure.sends | news.sends
        box.failure = news
