"""The server's state machine: a message goes in, and the messages to send come out. No sockets and no threads.

It admits and removes the members itself, and passes on what concerns their keys, teams and barriers.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from . import barriers, diagnosis, teams
from .budget import Budget
from .keys import Keys
from .notices import Addressed, Notices
from .state import Group, MemberRecord
from .succession import Succession
from .wire.protocol import (
    PUBLISHED,
    SHARED,
    SOLE,
    VERSION,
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
    record,
    version_mismatch,
)

_DEATHS_REMEMBERED = 64
_ORPHANS_REMEMBERED = 1024
_SHORTEST_IMPOSED_TIMEOUT = 1.5  # three of the slowest heartbeats
_TOO_BUSY = "The server has too many waits to explain, so it skipped this one."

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
        self._notices = notices = Notices(log)
        self._keys = keys = Keys(notices)
        self._succession = Succession(date or clock)
        # Explanations that delayed matching would cause more timeouts, each of which asks for another.
        self._explaining = Budget(clock, share=0.1, burst=0.25)
        self._handlers: dict[str, Callable[..., None]] = {
            **{kind: partial(keys.claim, kind=kind) for kind in (SOLE, SHARED, PUBLISHED)},
            "publish": keys.publish,
            "serve": keys.serve,
            "meet": keys.meet,
            "release": keys.release,
            "want": keys.want,
            "use": keys.use,
            "unwant": keys.unwant,
            "team": partial(teams.join, notices),
            "unteam": teams.leave,
            "arrive": partial(barriers.arrive, notices),
            "withdraw": partial(barriers.withdraw, notices),
            "members": self._members,
            "snapshot": self._snapshot,
            "report": self._report,
            "rates": self._rates,
            "explain": self._explain,
            "abort": self._abort,
            "leave": self._leave,
        }

    def handle(self, connection: bytes, message: object) -> Addressed:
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
            self._handlers[operation](member, *arguments)
        return self._notices.take()

    def disconnect(self, connection: bytes, cause: str) -> Addressed:
        if member := self._connected.get(connection):
            self._depart(member, cause)
        return self._notices.take()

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
            self._notices.log(group_name, info.name, "was turned away, because it has been replaced")
            self._put_out(group_name, info, stamp, connection)
            return
        self._succession.on_back(info.id)
        if origin.replaces:
            self._replace(group_name, info.name, stamp)
        group = self.groups.setdefault(group_name, Group(group_name))
        if group.deaths.pop(info.name, None) is not None:
            self._notices.tell_all(group, "replaced", info.name, info.id)
        member = MemberRecord(connection, info, group, peer_timeout, origin, stamp)
        self._connected[connection] = group.members[info.id] = member
        for name in group.published:
            self._notices.tell(member, "reserved", name)
        for name, owner in group.served.items():
            self._notices.tell(member, "served", name, owner.info.name)
        if origin.stamp is None:
            self._notices.tell(member, "admitted", stamp)
        else:
            for outranked in self._succession.outranked_in(group_name):  # it may have missed the news
                self._notices.tell(member, "put_out", *outranked)
        self._notices.tell(member, "welcome")
        verb = "joined" if origin.stamp is None else "joined again"
        self._notices.log(group_name, info.name, f"{verb} from {origin.host}, process {origin.pid}, at {info.address}")

    def _replace(self, group_name: str, name: str, stamp: int) -> None:
        absent = self._succession.replace(group_name, name, stamp)
        if group := self.groups.get(group_name):
            for id in absent:
                self._notices.tell_all(group, "put_out", id, name)
            for old in [each for each in group.members.values() if each.info.name == name and each.stamp < stamp]:
                self._notices.log(group_name, name, "was replaced")
                self._remove(old)
                self._put_out(group_name, old.info, old.stamp, old.connection)

    def _put_out(self, group_name: str, info: MemberInfo, stamp: int, connection: bytes) -> None:
        """It is told first, so that it does not take the end of its links for the death of its peers."""
        self._succession.on_gone(info.id, group_name, info.name, stamp)
        self._notices.send(connection, "put_out", info.id, info.name)
        if group := self.groups.get(group_name):
            self._notices.tell_all(group, "put_out", info.id, info.name)

    def _members(self, member: MemberRecord, request: int) -> None:
        self._notices.tell(member, "reply", request, tuple(other.info.name for other in member.group.members.values()))

    def _snapshot(self, member: MemberRecord, request: int) -> None:
        self._notices.tell(member, "reply", request, diagnosis.snapshot(self.groups, self._clock()))

    def _report(
        self, member: MemberRecord, waits: tuple[Any, ...], backlogs: tuple[Any, ...], redialling: tuple[str, ...]
    ) -> None:
        now = self._clock()
        member.waits = [(Wait(*wait), now - seconds) for wait, seconds in waits]
        member.backlogs = {name: (messages, size) for name, messages, size in backlogs}
        member.redialling = redialling

    def _rates(self, member: MemberRecord, rates: tuple[Any, ...]) -> None:
        member.rates, member.rated_at = {name: (messages, size) for name, messages, size in rates}, self._clock()

    def _explain(self, member: MemberRecord, request: int, waits: tuple[Any, ...]) -> None:
        if self._explaining.is_spent():
            self._notices.tell(member, "reply", request, (_TOO_BUSY,))
            return
        with self._explaining.charged():
            sentences = tuple(diagnosis.explain(self.groups, member, [Wait(*wait) for wait in waits]))
        self._notices.tell(member, "reply", request, sentences)

    def _abort(self, member: MemberRecord, request: int, reason: str) -> None:
        self._notices.log(member.group.name, member.info.name, f"aborted the group: {reason}")
        # Everybody is removed, so that newcomers find the group empty.
        for other in list(member.group.members.values()):
            self._notices.tell(other, "aborted", member.info.name, reason)
            self._notices.log(member.group.name, other.info.name, "left, because the group was aborted")
            self._remove(other)
        self._notices.tell(member, "reply", request, None)

    def _leave(self, member: MemberRecord, request: int, cause: str | None) -> None:
        self._depart(member, cause)
        self._notices.tell(member, "reply", request, None)

    def _depart(self, member: MemberRecord, cause: str | None) -> None:
        """A clean exit (no cause) concerns the member's counterparts. A death concerns the whole group."""
        group, info = member.group, member.info
        self._notices.log(group.name, info.name, "left" if cause is None else f"is lost: it {cause}")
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
                self._notices.tell(other, "left", info.id, info.name, cause)
        if cause is not None:
            self._succession.on_gone(info.id, group.name, info.name, member.stamp)
            group.deaths[info.name] = cause
            if len(group.deaths) > _DEATHS_REMEMBERED:
                del group.deaths[next(iter(group.deaths))]

    def _remove(self, member: MemberRecord) -> None:
        group = member.group
        del self._connected[member.connection], group.members[member.info.id]
        self._keys.on_left(member)
        teams.leave(member, tuple(member.teams))
        barriers.leave(member)
        if not group.members:
            del self.groups[group.name]
