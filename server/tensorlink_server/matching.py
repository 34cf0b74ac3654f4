"""The matching core: a message goes in, and the messages to send come out. No sockets and no threads."""

from collections.abc import Callable, Iterator

from . import conflicts, diagnosis, teams
from .budget import Budget
from .state import Barrier, Group, Key, MemberRecord
from .succession import Succession
from .wire.protocol import (
    PUBLISHED,
    SHARED,
    SOLE,
    VERSION,
    ControlMessage,
    MemberInfo,
    Origin,
    ProtocolError,
    Wait,
    is_count,
    is_flag,
    is_key,
    is_member_info,
    is_origin,
    is_rate,
    is_seconds,
    is_text,
    is_token,
    is_wait,
    many,
    optional,
    printable,
    record,
    version_mismatch,
)

Outgoing = list[tuple[bytes, ControlMessage]]

_DEATHS_REMEMBERED = 64
_ORPHANS_REMEMBERED = 1024
_SHORTEST_IMPOSED_TIMEOUT = 1.5  # three of the slowest heartbeats
_TOO_BUSY = "The server has too many waits to explain, so it skipped this one."
_NEWS_OF_A_RECEIVER = {SOLE: "route", SHARED: "worker", PUBLISHED: "reader"}

_SIGNATURES = {
    "join": record(is_count, is_key, is_member_info, is_seconds, is_origin),
    "status": record(is_count),
    "claim": record(is_key),
    "share": record(is_key),
    "read": record(is_key),
    "publish": record(is_key),
    "serve": record(is_key, is_flag),
    "meet": record(is_key, is_token),
    "team": record(is_key, is_count),
    "unteam": record(many(is_key)),
    "release": record(many(is_key)),
    "want": record(is_key),
    "use": record(many(record(is_key, optional(is_token)))),
    "unwant": record(many(is_key)),
    "arrive": record(is_count, is_key, is_count),
    "withdraw": record(is_count, is_key),
    "members": record(is_count),
    "snapshot": record(is_count),
    "report": record(many(record(is_wait, is_seconds)), many(record(is_key, is_count, is_count)), many(is_key)),
    "rates": record(many(record(is_key, is_rate, is_rate))),
    "explain": record(is_count, many(is_wait)),
    "abort": record(is_count, is_text),
    "leave": record(is_count, optional(is_text)),
}


class Matcher:
    def __init__(
        self,
        clock: Callable[[], float],
        date: Callable[[], float] | None = None,
        log: Callable[[str], object] = lambda _: None,
    ) -> None:
        """`date` is a clock that goes on across restarts. `log` is given a line for each event that people look for."""
        self.groups: dict[str, Group] = {}
        self._connected: dict[bytes, MemberRecord] = {}
        self._clock = clock
        self._log = log
        self._succession = Succession(date or clock)
        # Explanations that delayed matching would cause more timeouts, each of which asks for another.
        self._explaining = Budget(clock, share=0.1, burst=0.25)
        self._outgoing: Outgoing = []

    def handle(self, connection: bytes, message: object) -> Outgoing:
        """Act on one message. A malformed one raises `ProtocolError` and changes nothing."""
        if type(message) is not tuple or len(message) < 2 or type(message[0]) is not str:
            raise ProtocolError("a message is an array that starts with an operation")
        operation, arguments = message[0], message[1:]
        if operation in ("join", "status") and arguments[0] != VERSION:
            return [(connection, ("refused", version_mismatch("the server", "this client", arguments[0])))]
        if operation not in _SIGNATURES or not _SIGNATURES[operation](arguments):
            raise ProtocolError(f"malformed {operation!r:.40} message")
        if operation == "status":
            return [(connection, ("status", diagnosis.snapshot(self.groups, self._clock())))]
        if operation == "join":
            self._join(connection, arguments[1], MemberInfo(*arguments[2]), arguments[3], Origin(*arguments[4]))
        elif member := self._connected.get(connection):  # else it has left, or its group was aborted
            getattr(self, "_" + operation)(member, *arguments)
        return self._take_outgoing()

    def disconnect(self, connection: bytes, cause: str) -> Outgoing:
        if member := self._connected.get(connection):
            self._depart(member, cause)
        return self._take_outgoing()

    def info_of(self, connection: bytes) -> MemberInfo | None:
        member = self._connected.get(connection)
        return None if member is None else member.info

    def allowed_silences(self) -> Iterator[tuple[bytes, float]]:
        """How long each connection may be silent: as long as the least patient member of its group allows."""
        for group in self.groups.values():
            shortest = min(member.peer_timeout for member in group.members.values())
            imposed = max(shortest, _SHORTEST_IMPOSED_TIMEOUT)
            for member in group.members.values():
                yield member.connection, min(member.peer_timeout, imposed)

    def _join(self, connection: bytes, group_name: str, info: MemberInfo, peer_timeout: float, origin: Origin) -> None:
        if connection in self._connected:
            raise ProtocolError("joined twice")
        if group_name in self.groups and (earlier := self.groups[group_name].members.get(info.id)):
            if earlier.info != info:
                raise ProtocolError("joined under another member's id")
            if origin.joins < earlier.origin.joins:
                return  # a cut has held this up, on a connection that the member has given up since
            self._remove(earlier)  # it reconnected before we saw its old connection end
        stamp = self._succession.stamp(origin.stamp)
        if self._succession.is_outranked(group_name, info.name, stamp):
            self._note(group_name, info.name, "was turned away, because it has been replaced")
            self._put_out(group_name, info, stamp, connection)
            return
        self._succession.on_back(info.id)
        if origin.replaces:
            self._replace(group_name, info.name, stamp)
        group = self.groups.setdefault(group_name, Group(group_name))
        if group.deaths.pop(info.name, None) is not None:
            self._tell_all(group, "replaced", info.name, info.id)
        member = MemberRecord(connection, info, group, peer_timeout, origin, stamp)
        self._connected[connection] = group.members[info.id] = member
        for name in group.published:
            self._tell(member, "reserved", name)
        for name, owner in group.served.items():
            self._tell(member, "served", name, owner.info.name)
        if origin.stamp is None:
            self._tell(member, "admitted", stamp)
        else:
            for outranked in self._succession.outranked_in(group_name):  # it may have missed the news
                self._tell(member, "put_out", *outranked)
        self._tell(member, "welcome")
        verb = "joined" if origin.stamp is None else "joined again"
        self._note(group_name, info.name, f"{verb} from {origin.host}, process {origin.pid}, at {info.address}")

    def _replace(self, group_name: str, name: str, stamp: int) -> None:
        absent = self._succession.replace(group_name, name, stamp)
        if group := self.groups.get(group_name):
            for id in absent:
                self._tell_all(group, "put_out", id, name)
            for old in [each for each in group.members.values() if each.info.name == name and each.stamp < stamp]:
                self._note(group_name, name, "was replaced")
                self._remove(old)
                self._put_out(group_name, old.info, old.stamp, old.connection)

    def _put_out(self, group_name: str, info: MemberInfo, stamp: int, connection: bytes) -> None:
        """It is told first, so that it does not take the end of its links for the death of its peers."""
        self._succession.on_gone(info.id, group_name, info.name, stamp)
        self._outgoing.append((connection, ("put_out", info.id, info.name)))
        if group := self.groups.get(group_name):
            self._tell_all(group, "put_out", info.id, info.name)

    def _claim(self, member: MemberRecord, name: str, kind: str = SOLE) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_receiving(name, key, member, kind):
            self._refuse(member, name, kind, reason)
            return
        if kind != SOLE or not key.receivers:  # a worker or a reader claims again when it needs a new link
            for sender in key.senders:
                self._tell(sender, _NEWS_OF_A_RECEIVER[kind], name, member.info)
        key.kind, key.released = kind, False
        if kind == PUBLISHED:
            self._reserve(member.group, name)
        key.matched |= bool(key.senders)
        key.receivers[member] = member.claims[name] = None
        if death := member.group.orphaned.pop(name, None):
            self._tell(member, "died", name, *death)
        self._tell(member, "claimed", name, tuple(sender.info for sender in key.senders))

    def _share(self, member: MemberRecord, name: str) -> None:
        self._claim(member, name, SHARED)

    def _read(self, member: MemberRecord, name: str) -> None:
        self._claim(member, name, PUBLISHED)

    def _want(self, member: MemberRecord, name: str, known_receiver: bytes | None = None) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_sending(name, key):
            self._refuse(member, name, "want", reason)
        else:
            self._add_sender(member, name, key, known_receiver)

    def _publish(self, member: MemberRecord, name: str) -> None:
        key = member.group.key(name)
        if reason := conflicts.against_publishing(name, key, member):
            self._refuse(member, name, "publish", reason)
        else:
            key.kind = PUBLISHED
            self._reserve(member.group, name)
            self._add_sender(member, name, key)
            self._tell(member, "published", name)

    def _serve(self, member: MemberRecord, name: str, is_served: bool) -> None:
        group, key = member.group, member.group.keys.get(name)
        if not is_served and group.served.get(name) is member:
            del group.served[name]
            self._tell_all(group, "served", name, None)
        elif is_served and (key is None or not conflicts.against_receiving(name, key, member, SOLE)):
            group.served[name] = member
            self._tell_all(group, "served", name, member.info.name)

    def _refuse(self, member: MemberRecord, name: str, operation: str, reason: str) -> None:
        self._tell(member, "conflict", name, operation, reason)
        self._note(member.group.name, member.info.name, f"met a conflict: {reason}")

    def _reserve(self, group: Group, name: str) -> None:
        """A `send` does not wait for the server, so it can only be refused by what its client knows."""
        if name not in group.published:
            group.published[name] = None
            self._tell_all(group, "reserved", name)

    def _add_sender(self, member: MemberRecord, name: str, key: Key, known_receiver: bytes | None = None) -> None:
        key.senders[member] = member.wants[name] = None
        for receiver in key.receivers:
            key.matched = True
            if receiver.info.id != known_receiver:
                self._tell(member, _NEWS_OF_A_RECEIVER[key.kind], name, receiver.info)
            self._tell(receiver, "sender", name, member.info)

    def _meet(self, member: MemberRecord, name: str, other_id: bytes) -> None:
        """A reader wants a link to another, or to a rank. Tickets come from here, since other links may be plain."""
        other = member.group.members.get(other_id)
        if other is not None and name in member.claims and (name in other.claims or other.teams):
            self._tell(other, "meet", name, member.info, False)
            self._tell(member, "meet", name, other.info, True)
        else:
            self._tell(member, "absent", other_id)

    def _team(self, member: MemberRecord, label: str, place: int) -> None:
        for its_place, mate in teams.join(member, label, place):
            self._tell(mate, "mate", label, place, member.info)
            self._tell(member, "mate", label, its_place, mate.info)

    def _unteam(self, member: MemberRecord, labels: tuple[str, ...]) -> None:
        teams.leave(member, labels)

    def _use(self, member: MemberRecord, keys: tuple[tuple[str, bytes | None], ...]) -> None:
        for name, known_receiver in keys:
            self._want(member, name, known_receiver)

    def _release(self, member: MemberRecord, names: tuple[str, ...]) -> None:
        for name in filter(member.claims.__contains__, names):
            key = member.group.keys[name]
            if key.kind == SOLE and key.senders:  # one of them may have a message in flight
                key.released = True
            else:
                self._unclaim(member, name)

    def _unclaim(self, member: MemberRecord, name: str) -> None:
        key = member.group.keys[name]
        del member.claims[name], key.receivers[member]
        if not key.receivers:
            key.released = key.matched = False
        self._forget_if_unused(member.group, name)

    def _unwant(self, member: MemberRecord, names: tuple[str, ...]) -> None:
        for name in filter(member.wants.__contains__, names):
            del member.wants[name]
            del member.group.keys[name].senders[member]
            self._forget_if_unused(member.group, name)

    def _forget_if_unused(self, group: Group, name: str) -> None:
        key = group.keys[name]
        if not key.senders and (not key.receivers or key.released):
            for receiver in key.receivers:
                del receiver.claims[name]
            del group.keys[name]
            if name in group.published:
                del group.published[name]
                self._tell_all(group, "freed", name)

    def _arrive(self, member: MemberRecord, request: int, name: str, size: int) -> None:
        barrier = member.group.barriers.setdefault(name, Barrier(size))
        if barrier.size != size:
            self._tell(member, "reply", request, barrier.size)
            return
        if (member, request) not in barrier.arrivals:  # an interrupted client may repeat itself
            barrier.arrivals.append((member, request))
        if len(barrier.arrivals) < size:
            self._tell(member, "parked", request)
            return
        del member.group.barriers[name]
        for waiter, its_request in barrier.arrivals:
            self._tell(waiter, "reply", its_request, size)

    def _withdraw(self, member: MemberRecord, request: int, name: str) -> None:
        barrier = member.group.barriers.get(name)
        if barrier is not None and (member, request) in barrier.arrivals:
            barrier.arrivals.remove((member, request))
            if not barrier.arrivals:
                del member.group.barriers[name]
            self._tell(member, "reply", request, None)

    def _members(self, member: MemberRecord, request: int) -> None:
        self._tell(member, "reply", request, tuple(other.info.name for other in member.group.members.values()))

    def _snapshot(self, member: MemberRecord, request: int) -> None:
        self._tell(member, "reply", request, diagnosis.snapshot(self.groups, self._clock()))

    def _report(
        self,
        member: MemberRecord,
        waits: tuple[ControlMessage, ...],
        backlogs: tuple[ControlMessage, ...],
        links: tuple[str, ...],
    ) -> None:
        now = self._clock()
        member.waits = [(Wait(*wait), now - seconds) for wait, seconds in waits]
        member.backlogs = {name: (messages, size) for name, messages, size in backlogs}
        member.redialling = links

    def _rates(self, member: MemberRecord, rates: tuple[ControlMessage, ...]) -> None:
        member.rates, member.rated_at = {name: (messages, size) for name, messages, size in rates}, self._clock()

    def _explain(self, member: MemberRecord, request: int, waits: tuple[ControlMessage, ...]) -> None:
        if self._explaining.is_spent():
            self._tell(member, "reply", request, (_TOO_BUSY,))
            return
        with self._explaining.charged():
            sentences = tuple(diagnosis.explain(self.groups, member, [Wait(*wait) for wait in waits]))
        self._tell(member, "reply", request, sentences)

    def _abort(self, member: MemberRecord, request: int, reason: str) -> None:
        self._note(member.group.name, member.info.name, f"aborted the group: {reason}")
        # Everybody is removed, so that newcomers find the group empty.
        for other in list(member.group.members.values()):
            self._tell(other, "aborted", member.info.name, reason)
            self._note(member.group.name, other.info.name, "left, because the group was aborted")
            self._remove(other)
        self._tell(member, "reply", request, None)

    def _leave(self, member: MemberRecord, request: int, cause: str | None) -> None:
        self._depart(member, cause)
        self._tell(member, "reply", request, None)

    def _depart(self, member: MemberRecord, cause: str | None) -> None:
        """A clean exit (no cause) concerns the member's counterparts. A death concerns the whole group."""
        group, info = member.group, member.info
        self._note(group.name, info.name, "left" if cause is None else f"is lost: it {cause}")
        if cause is None:
            concerned = [sender for name in member.claims for sender in group.keys[name].senders]
            concerned += [receiver for name in member.wants for receiver in group.keys[name].receivers]
        else:
            concerned = list(group.members.values())
            unmatched = [
                name for name in member.wants if not group.keys[name].receivers and name not in group.published
            ]
            orphaned = group.orphaned | dict.fromkeys(unmatched, (info.id, info.name, cause))
            group.orphaned = dict(list(orphaned.items())[-_ORPHANS_REMEMBERED:])
        self._remove(member)
        for other in dict.fromkeys(concerned):
            if other is not member:
                self._tell(other, "left", info.id, info.name, cause)
        if cause is not None:
            self._succession.on_gone(info.id, group.name, info.name, member.stamp)
            group.deaths[info.name] = cause
            if len(group.deaths) > _DEATHS_REMEMBERED:
                del group.deaths[next(iter(group.deaths))]

    def _remove(self, member: MemberRecord) -> None:
        group = member.group
        del self._connected[member.connection], group.members[member.info.id]
        for name in list(group.served):
            self._serve(member, name, False)
        self._unwant(member, tuple(member.wants))
        teams.leave(member, tuple(member.teams))
        for name in list(member.claims):
            self._unclaim(member, name)
        for name, barrier in list(group.barriers.items()):
            barrier.arrivals = [arrival for arrival in barrier.arrivals if arrival[0] is not member]
            if not barrier.arrivals:
                del group.barriers[name]
        if not group.members:
            del self.groups[group.name]

    def _note(self, group_name: str, name: str, event: str) -> None:
        self._log(printable(f"{name!r} in group {group_name!r} {event}"))

    def _tell(self, member: MemberRecord, *message: object) -> None:
        self._outgoing.append((member.connection, message))

    def _tell_all(self, group: Group, *message: object) -> None:
        for member in group.members.values():
            self._tell(member, *message)

    def _take_outgoing(self) -> Outgoing:
        outgoing, self._outgoing = self._outgoing, []
        return outgoing
