"""The publisher's side of a published key: which version is the newest, and who lacks it.

A version is a layout and some parts. The first is the layout's own payload, and each other is one rank's shards. The
ranks' leader is the key's publisher, and tells them when no reader needs a part any more.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tensorlink_server.wire.protocol import MemberInfo, printable

from ..._base.errors import KeyConflict, TensorlinkError
from ..._base.limits import CHUNK_BYTES
from ..departures import Departure
from ..effects import Log
from ..frames import DROP, ENOUGH, HEAD, LAST, NEWS, NOTHING, RESIGN, SERVED, STALLED, WHOLE
from ..operation import Operation
from ..peer import Peer
from ..recent import RecentKeys
from ..server import Server
from ..step import Step
from .holdings import Holdings
from .teams import LEADER, Round, Team, Teams, named


class Value(NamedTuple):
    """What one call of `publish` has to give. A rank other than the leader has only its shards."""

    layout: bytes
    parts: list[Any]
    nbytes: int


class Holder(NamedTuple):
    """Where one part of a version is."""

    id: bytes
    rank: int
    ticket: int


@dataclass(eq=False)
class _Version:
    name: bytes  # unique among all publishers' versions
    layout: bytes
    holders: tuple[Holder, ...]
    was_read: bool
    loss: Departure | None = None  # of a holder
    closing: dict[bytes, bool] = field(default_factory=dict)  # the holders that want to leave, and whether they may

    def is_held_by(self, member: bytes) -> bool:
        return any(each.id == member for each in self.holders)


@dataclass(eq=False)
class _KnownReader:
    info: MemberInfo
    has: bytes | None = None
    in_transit: _Version | None = None  # the one older version that a reader can cost us
    is_told: bool = True  # it will fetch before it needs more news
    keeps: bool = False  # it may be keeping a version for others
    is_cut_off: bool = False  # its link has broken, and we have yet to learn whether it lives
    is_asked_after: bool = False
    has_left: bool = False  # by the server's word, which its link has yet to confirm
    failure: Departure | None = None  # why it cannot get the newest version


@dataclass(eq=False)
class _Publication:
    key: str
    used: int = 0
    newest: _Version | None = None
    versions: dict[bytes, _Version] = field(default_factory=dict)  # that, and those in transit
    claim: Operation = field(default_factory=Operation)
    claims: int = 1  # that the server has yet to answer
    readers: dict[bytes, _KnownReader] = field(default_factory=dict)
    team: Team | None = None
    stall: str = ""  # why no newer version comes
    loss: Departure | None = None  # of a rank

    def lacking(self) -> list[_KnownReader]:
        return [each for each in self.readers.values() if self.newest and each.has != self.newest.name]

    def obstacle(self, reader: _KnownReader) -> Departure | None:
        """Why it is no use waiting for the reader to get the newest version."""
        return reader.failure or (self.newest.loss if self.newest and reader.in_transit is not self.newest else None)


class Publications:
    def __init__(
        self, step: Step, server: Server, holdings: Holdings, teams: Teams, peer_of: dict[bytes, Peer]
    ) -> None:
        self.by_key: RecentKeys[_Publication] = RecentKeys(self._is_idle, self._on_forgotten)
        self._withdrawn: dict[str, str] = {}  # why, until `publish` or `close` can raise it
        self._step = step
        self._server = server
        self._holdings = holdings
        self._teams = teams
        self._peer_of = peer_of

    def claim(self, key: str) -> Operation | None:
        """For a new key, returns the claim on it. That fails if the server refuses it."""
        if key in self.by_key:
            return None
        self._withdrawn.pop(key, None)
        self._server.tell("publish", key)
        return self.by_key.add(_Publication(key, self._step.next_number())).claim

    def publish(self, key: str, value: Value) -> Operation | None:
        claim = self.claim(key)
        self._add(key, value, [self._holdings.hold(key, part) for part in value.parts], None)
        return claim

    def propose(self, team: Team, vote: bytes, value: Value) -> Round:
        """The value becomes part of a version if all the team's ranks give the same vote."""
        tickets = [self._holdings.hold(team.subject, part) for part in value.parts]
        round = Round(team, tickets[-1], vote)
        round.on_end = partial(self._on_round, value, tickets)
        if publication := self.by_key.get(team.subject):
            publication.team = team
        self._teams.arrive(round)
        return round

    def behind(self, keys: Iterable[str]) -> Iterator[tuple[str, MemberInfo]]:
        """The readers that lack a newest version, and may yet get it."""
        for publication in filter(None, map(self.by_key.get, keys)):
            yield from (
                (publication.key, each.info) for each in publication.lacking() if not publication.obstacle(each)
            )

    def failures(self) -> Iterator[TensorlinkError]:
        """For `close` to raise."""
        for key, publication in self.by_key.items():
            for reader in publication.lacking():
                if cause := publication.obstacle(reader):
                    yield cause.error(f"the last value published on {key!r} could not be given to {reader.info.name!r}")
        yield from map(KeyConflict, self._withdrawn.values())

    def reach_out(self, key: str, member: bytes) -> None:
        """The server's answer names a reader that was cut off if it still lives, and so makes a new link."""
        if (reader := self._reader_on(key, member)) and reader.is_cut_off and not reader.is_asked_after:
            reader.is_asked_after = True
            self.by_key[key].claims += 1
            self._server.tell("publish", key)

    def claim_again(self) -> None:
        for key, publication in self.by_key.items():
            self._server.tell("publish", key)
            publication.claims = 1
            for member in [each for each in publication.readers if each not in self._peer_of]:
                self._remove(publication, member)  # the server will name those that are still there

    def on_published(self, key: str) -> None:
        if publication := self.by_key.get(key):
            publication.claims -= 1
            if not publication.claim.done:
                publication.claim.complete(self._step)
            for reader in [
                each for each in publication.readers.values() if each.is_asked_after and not publication.claims
            ]:
                self._remove(publication, reader.info.id)

    def on_conflict(self, key: str, reason: str) -> None:
        if publication := self.by_key.pop(key, None):
            if publication.claim.done:  # another has been quicker to tell a restarted server
                self._withdrawn[key] = f"the value published on {key!r} is withdrawn: {printable(reason)}"
                self._step.emit(Log(self._withdrawn[key]))
            publication.claim.complete(self._step, KeyConflict(printable(reason)))
            self._say_to(publication.readers.values(), RESIGN, key)
            for version in publication.versions.values():
                self._drop(key, version)

    def on_reader(self, key: str, info: MemberInfo) -> None:
        if publication := self.by_key.get(key):
            reader = publication.readers.setdefault(info.id, _KnownReader(info))
            reader.has_left = reader.is_cut_off = reader.is_asked_after = False
            self._tell(publication, reader)

    def on_link(self, peer: Peer) -> None:
        for publication in self.by_key.values():
            if reader := publication.readers.get(peer.info.id):
                reader.failure, reader.is_cut_off, reader.is_asked_after = None, False, False
                self._tell(publication, reader)

    def on_left(self, member: bytes) -> None:
        """The server's word."""
        for publication in self.by_key.values():
            if member not in self._peer_of:
                self._remove(publication, member)
            elif reader := publication.readers.get(member):
                reader.has_left = True

    def on_lost(self, departure: Departure) -> None:
        """A broken link does not say whether its other end lives."""
        for publication in self.by_key.values():
            if reader := publication.readers.get(departure.member):
                reader.is_cut_off, reader.in_transit = True, None
                if departure.final or reader.has_left:
                    self._remove(publication, departure.member)

    def on_unreachable(self, departure: Departure) -> None:
        for publication in self.by_key.values():
            if reader := publication.readers.get(departure.member):
                reader.failure = departure

    def on_absent(self, departure: Departure) -> None:
        member = departure.member
        for publication in self.by_key.values() if member != self._server.own_id else ():
            for version in publication.versions.values():
                if version.is_held_by(member):
                    version.loss = version.loss or departure
            team, known = publication.team, publication.loss
            if team and (places := team.places_of(member)) and (not known or (known.clean and not departure.clean)):
                publication.loss = departure
                self._stall(publication, f"rank {team.ranks[places[0]]} of its publisher is missing")
            self._settle(publication)

    def on_closing(self, peer: Peer) -> None:
        for publication in self.by_key.values():
            if (version := publication.newest) and version.is_held_by(peer.info.id):
                version.closing.setdefault(peer.info.id, False)
                self._say_to(publication.lacking(), LAST, publication.key)
                self._settle(publication)

    def on_tick(self) -> None:
        self.by_key.trim()
        for publication in self.by_key.values():
            if not self._server.online:  # nobody can say that they live
                readers = publication.readers.items()
                for member in [id for id, each in readers if id not in self._peer_of and not each.failure]:
                    self._remove(publication, member)
            self._note_absentees(publication)

    def on_fetch(self, peer: Peer, key: str, has: bytes | None, is_safe: bool, wanted: bytes, is_whole: bool) -> None:
        if (publication := self.by_key.get(key)) is None:
            peer.say(RESIGN, key)
            return
        reader = publication.readers.setdefault(peer.info.id, _KnownReader(peer.info))
        version = publication.versions.get(wanted, publication.newest)
        publication.used = self._step.next_number()
        reader.has, reader.in_transit, reader.is_told, reader.failure = has if is_safe else None, None, False, None
        self._note_absentees(publication)
        if publication.stall:
            self._say_stalled(publication, reader)
        if version is None or version.loss or has == version.name:
            reader.in_transit = version if version and not (is_safe or version.loss) else None
            peer.say(NOTHING, key)
        elif is_whole and self._goes_at_once(key, version, peer):
            payload = self._holdings.lend(key, peer, version.holders[0].ticket)
            peer.say(WHOLE, key, version.name, version.layout, payload=payload)
        else:
            reader.in_transit, reader.keeps = version, True
            peer.say(HEAD, key, version.name, version.layout, version.holders)
        if version is not publication.newest:
            self._tell(publication, reader)
        self._settle(publication)

    def on_got(self, peer: Peer, key: str, name: bytes) -> None:
        if reader := self._reader_on(key, peer.info.id):
            publication, reader.has = self.by_key[key], name
            if version := publication.versions.get(name):
                version.was_read = True
                reader.in_transit = None if reader.in_transit is version else reader.in_transit
            self._settle(publication)

    def on_unable(self, peer: Peer, key: str, name: bytes, fields: tuple[bytes, str, str | None]) -> None:
        if (reader := self._reader_on(key, peer.info.id)) and reader.in_transit and reader.in_transit.name == name:
            if reader.in_transit is self.by_key[key].newest:
                reader.failure = Departure(*fields, self._step.next_number())
            reader.in_transit = None
            self._settle(self.by_key[key])

    def on_unread(self, peer: Peer, key: str) -> None:
        if publication := self.by_key.get(key):
            self._remove(publication, peer.info.id)

    def _on_round(self, value: Value, tickets: list[int], round: Round) -> None:
        team, key = round.team, round.team.subject
        if not round.is_unanimous:
            for ticket in tickets:
                self._holdings.drop(key, ticket)
            if None in round.votes and (publication := self.by_key.get(key)):
                self._note_absentees(publication, [place for place, vote in enumerate(round.votes) if vote is None])
        elif team.place == LEADER:
            self.claim(key)
            self._add(key, value, tickets, round)
        else:
            holding = self._holdings.by_key[key]
            holding.leaders[round.ticket] = team.mates[LEADER]
            holding.counts.add(self._step.next_number(), None, 1, value.nbytes, 0)

    def _add(self, key: str, value: Value, tickets: list[int], round: Round | None) -> None:
        publication, own_id, team = self.by_key[key], self._server.own_id, round.team if round else None
        holders = [Holder(own_id, team.ranks[LEADER] if team else 0, ticket) for ticket in tickets]
        if round and team:
            holders += [
                Holder(team.mates[at].id, team.ranks[at], round.tickets[at]) for at in range(1, len(team.ranks))
            ]
        publication.used = number = self._step.next_number()
        is_empty = not value.nbytes and len(value.layout) == 1  # as None is
        version = publication.newest = _Version(own_id + number.to_bytes(8), value.layout, tuple(holders), is_empty)
        publication.versions[version.name] = version
        publication.team, publication.stall, publication.loss = team, "", None
        self._holdings.by_key[key].counts.add(number, None, 1, value.nbytes, 0)
        for reader in publication.readers.values():
            if reader.info.id in self._peer_of:
                reader.failure = None
            if not reader.is_told:
                self._tell(publication, reader)
        self._settle(publication)

    def _goes_at_once(self, key: str, version: _Version, peer: Peer) -> bool:
        payload = self._holdings.by_key[key].parts[version.holders[0].ticket].payload
        is_near = not peer.link.route.crosses_network
        return len(version.holders) == 1 and (is_near or bool(payload.device) or payload.size <= CHUNK_BYTES)

    def _settle(self, publication: _Publication) -> None:
        """Let go of what no reader needs, here and elsewhere."""
        key, newest, readers = publication.key, publication.newest, publication.readers.values()
        if len(publication.versions) > 1:
            needed = {newest, *(each.in_transit for each in readers)}
            for version in [each for each in publication.versions.values() if each not in needed]:
                self._drop(key, publication.versions.pop(version.name))
        lacking = publication.lacking()
        peers = (self._peer_of.get(each.info.id) for each in lacking)
        if newest and not any(peer and peer.link.route.crosses_network for peer in peers):
            for reader in [each for each in readers if each.keeps and each.has == newest.name]:
                reader.keeps = False
                self._say_to([reader], ENOUGH, key)
        if newest and not all(newest.closing.values()):
            for reader in lacking:
                self.reach_out(key, reader.info.id)
            if all(map(publication.obstacle, lacking)):
                for holder in filter(None, map(self._peer_of.get, newest.closing)):
                    holder.say(SERVED, key, tuple(each.info.name for each in lacking))
                newest.closing = dict.fromkeys(newest.closing, True)

    def _drop(self, key: str, version: _Version) -> None:
        for holder in version.holders:
            if holder.id == self._server.own_id:
                self._holdings.drop(key, holder.ticket)
            elif peer := self._peer_of.get(holder.id):
                peer.say(DROP, key, holder.ticket)

    def _remove(self, publication: _Publication, member: bytes) -> None:
        if publication.readers.pop(member, None):
            self._settle(publication)

    def _reader_on(self, key: str, member: bytes) -> _KnownReader | None:
        return self.by_key[key].readers.get(member) if key in self.by_key else None

    def _tell(self, publication: _Publication, reader: _KnownReader) -> None:
        if peer := self._peer_of.get(reader.info.id):
            reader.is_told = True
            peer.say(NEWS, publication.key)
            if publication.newest and publication.newest.closing:
                peer.say(LAST, publication.key)

    def _say_to(self, readers: Iterable[_KnownReader], *frame: object) -> None:
        for peer in filter(None, (self._peer_of.get(each.info.id) for each in readers)):
            peer.say(*frame)

    def _note_absentees(self, publication: _Publication, places: list[int] | None = None) -> None:
        """Those of a round that has been given up, or else of the open one."""
        if (team := publication.team) and not publication.loss and (places or team.votes):
            ranks = named([team.ranks[place] for place in places or team.absentees()])
            if (text := f"the next version lacks the publish() of {ranks}") != publication.stall:
                self._stall(publication, text)

    def _stall(self, publication: _Publication, text: str) -> None:
        publication.stall = text
        for reader in publication.readers.values():
            self._say_stalled(publication, reader)

    def _say_stalled(self, publication: _Publication, reader: _KnownReader) -> None:
        """A rank that has closed is no error for a reader that has the last value, which will hear of the leader."""
        loss = publication.loss
        is_error = loss is not None and (not loss.clean or reader in publication.lacking())
        self._say_to([reader], STALLED, publication.key, publication.stall, loss.fields if loss and is_error else None)

    def _is_idle(self, publication: _Publication) -> bool:
        """A value that nobody has read is still waiting for its reader."""
        newest, team = publication.newest, publication.team
        return not publication.readers and (newest is None or newest.was_read) and not (team and team.votes)

    def _on_forgotten(self, publications: list[_Publication]) -> None:
        for publication in publications:
            for version in publication.versions.values():
                self._drop(publication.key, version)
        self._server.tell("unwant", tuple(each.key for each in publications))
