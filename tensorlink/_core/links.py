"""Which members this one has links to, and what follows for its keys when a link is wanted, made or lost."""

import math

from tensorlink_server.wire.protocol import ControlMessage, MemberInfo

from .departures import Departure, Departures, EarlyDeath, Refusal, Replacement
from .effects import CloseLink, Connect, Log, ReportDeath, StopConnecting
from .frames import PUT_OUT
from .mailboxes import Mailboxes
from .many import OneToMany
from .many.teams import LEADER
from .outboxes import Outboxes
from .peer import Peer
from .replies import Replies
from .step import Step
from .watcher import Watcher

_RETURN_SECONDS = 1.0  # for a sender whose link has broken to make another


class Links:
    leaving = False
    _cause: str | None = None  # of that, for a link that is made only now

    def __init__(
        self,
        step: Step,
        name: str,
        departures: Departures,
        outboxes: Outboxes,
        mailboxes: Mailboxes,
        replies: Replies,
        many: OneToMany,
        watcher: Watcher,
    ) -> None:
        self.peers: dict[Peer, None] = {}
        self.peer_of = many.peer_of
        self._step = step
        self._name = name
        self._departures = departures
        self._outboxes = outboxes
        self._mailboxes = mailboxes
        self._replies = replies
        self._many = many
        self._watcher = watcher

    def leave(self, cause: str | None) -> None:
        self._many.workers.leave()
        self._many.acks.leave()
        for peer in self.peers:
            peer.say_goodbye(cause)
        self.leaving, self._cause = True, cause

    def on_link(self, peer: Peer) -> None:
        other = peer.info
        if isinstance(departure := self._departures.of(other.id), Replacement):  # it has thawed, and not heard yet
            self._dismiss(peer, departure)
            return
        self.peers[peer] = None
        if self.leaving:
            peer.say_goodbye(self._cause)
        elif other.id not in self.peer_of:  # a link to ourselves has both its ends here
            self.peer_of[other.id] = peer
            self._departures.forget(other.id)
            self._outboxes.on_link(peer)
            self._many.on_link(peer)

    def on_unreachable(self, other: MemberInfo, cause: str) -> None:
        departure = Departure(other.id, other.name, cause, self._step.next_number())
        self._step.emit(Log(f"{self._name!r} has no link: {departure}"))
        failed = self._outboxes.on_unreachable(departure)
        for box in self._many.dispatch.shared_with(other.id):
            if len(box.receivers()) == 1:
                failed += self._outboxes.fail_unsent(box, departure)
        self._replies.on_departure(departure, failed)
        if other.id not in self.peer_of:  # else it has dialled us meanwhile
            self._many.publications.on_unreachable(departure)
        self._many.on_absent(departure)
        if other.id not in self.peer_of:
            self._mailboxes.on_departure(departure)
        self._watcher.judge_all()

    def on_notice(self, notice: ControlMessage) -> None:
        """The server's news of other members."""
        match notice:
            case "route", key, receiver:
                self.on_route(key, MemberInfo(*receiver))
            case "sender", key, sender:
                self.on_sender(key, MemberInfo(*sender))
            case "claimed", key, senders:
                self.on_claimed(key, [MemberInfo(*sender) for sender in senders])
            case "worker", key, worker:
                self.on_worker(key, MemberInfo(*worker))
            case "reader", key, reader:
                self.on_reader(key, MemberInfo(*reader))
            case "meet", key, other, we_pull:
                self.on_meeting(key, MemberInfo(*other), we_pull)
            case "mate", label, place, mate:
                self.on_mate(label, place, MemberInfo(*mate))
            case "left", member, name, cause:
                self.on_left(Departure(member, name, cause, self._step.next_number()))
            case "died", key, member, name, cause:
                self._mailboxes.on_early_death(key, EarlyDeath(member, name, cause, -math.inf))
            case "put_out", member, name:
                self.on_put_out(Replacement(member, name))
            case _:
                self._many.on_notice(notice)

    def on_route(self, key: str, receiver: MemberInfo) -> None:
        if not self._departures.is_final(receiver.id):
            self._outboxes.on_route(key, receiver, self.peer_of.get(receiver.id))
            self._connect(receiver, as_sender=True)

    def on_refused(self, key: str, reason: str) -> None:
        if box := self._outboxes.boxes.get(key):
            refusal = Refusal(b"", "", reason, self._step.next_number())
            self._replies.on_departure(refusal, self._outboxes.fail_unsent(box, refusal))
            box.is_refused = True

    def on_worker(self, key: str, worker: MemberInfo) -> None:
        if not self._departures.is_final(worker.id):
            self._many.dispatch.on_worker(key, worker)
            self._connect(worker, as_sender=True)

    def on_reader(self, key: str, reader: MemberInfo) -> None:
        if not self._departures.is_final(reader.id):
            self._many.publications.on_reader(key, reader)
            self._connect(reader, as_sender=True)

    def on_meeting(self, key: str, other: MemberInfo, we_pull: bool) -> None:
        if not self._departures.is_final(other.id):
            self._connect(other, as_sender=we_pull)
            if not we_pull:
                self._many.subscriptions.on_meeting(key, other)

    def on_mate(self, label: str, place: int, mate: MemberInfo) -> None:
        if not self._departures.is_final(mate.id) and self._many.teams.on_mate(label, place, mate):
            self._connect(mate, as_sender=place == LEADER)

    def on_sender(self, key: str, sender: MemberInfo) -> None:
        if not self._departures.is_final(sender.id):
            self._mailboxes.on_sender(key, sender)
            self._connect(sender, as_sender=False)
            if departure := self._departures.of(sender.id):
                self._step.later(_RETURN_SECONDS, lambda: self._check_return(departure))

    def on_claimed(self, key: str, senders: list[MemberInfo]) -> None:
        for sender in senders:
            self.on_sender(key, sender)
        self._mailboxes.on_claimed(key)
        if self._departures.has_deaths():
            self._watcher.judge_all()

    def on_left(self, departure: Departure) -> None:
        self._many.publications.on_left(departure.member)
        if peer := self.peer_of.get(departure.member):  # the link will tell, after its last messages
            self._step.emit(ReportDeath(peer.link))
        else:
            self._step.emit(StopConnecting(departure.member))
            departure = self._departures.record(departure)
            self._outboxes.on_left(departure.member)
            self._many.on_absent(departure)
            self._mailboxes.on_departure(departure)
            self._watcher.judge_all()

    def on_put_out(self, departure: Replacement) -> None:
        """Its link cannot be left to tell, since the member may be frozen."""
        if self._departures.is_final(departure.member):
            return
        self._departures.forget(departure.member)
        if (peer := self.peer_of.get(departure.member)) is None:
            self.on_left(departure)
        else:
            self._dismiss(peer, departure)
            self.on_lost(peer, departure)

    def on_lost(self, peer: Peer, departure: Departure) -> None:
        step = self._step
        peer.departure, peer.is_open = departure, False
        self.peers.pop(peer, None)
        if self.peer_of.get(departure.member) is peer:
            self.peer_of.pop(departure.member, None)
        if self.leaving:
            return
        if not departure.clean:
            step.emit(Log(f"{self._name!r} lost a peer: {departure}"))
        self._departures.record(departure)
        self._many.on_lost(peer, departure)
        failed = self._outboxes.on_link_lost(peer, departure)
        self._replies.on_departure(departure, failed, peer.awaited.values())
        peer.awaited.clear()
        self._mailboxes.on_departure(departure)
        self._watcher.judge_all()

    def _dismiss(self, peer: Peer, departure: Replacement) -> None:
        if peer.is_open:
            peer.say(PUT_OUT)  # it may read this before the server's notice
        peer.departure, peer.is_open = departure, False
        self._step.emit(CloseLink(peer.link))

    def _check_return(self, departure: Departure) -> None:
        """The news of this sender may be older than the break of its link, which then took its messages along."""
        if self._departures.of(departure.member) is departure and departure.reported_at == math.inf:
            self._mailboxes.on_departure(departure)
            self._watcher.judge_all()

    def _connect(self, other: MemberInfo, as_sender: bool) -> None:
        if other.id not in self.peer_of and not self.leaving:
            self._step.emit(Connect(other, as_sender))
