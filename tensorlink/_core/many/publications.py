"""The publisher's side of a published key. Nothing large leaves until a reader fetches it.

A reader on this host gets the one payload itself. Readers across a network form a chain for each version: the first
pulls chunks from the publisher, and each later one from the reader before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo, printable

from ..._base.errors import KeyConflict
from ..._channel import Counts
from ..effects import Log
from ..frames import CHUNK, NEWS, NOTHING, OFFER, RESIGN, SOURCE, VERSION
from ..operation import Operation
from ..peer import Peer
from ..sends import size_on_wire
from ..server import Server
from ..step import Step
from . import relay


@dataclass(eq=False)
class _Version:
    name: bytes  # unique among all publishers' versions
    layout: bytes
    payload: Any
    chain: tuple["_Reader", ...] = ()


@dataclass(eq=False)
class _Reader:
    info: MemberInfo
    has: bytes | None = None
    in_transit: _Version | None = None  # the one older version that a reader can cost us
    is_told: bool = True  # it will fetch before it needs more news


@dataclass(eq=False)
class _Publication:
    key: str
    newest: _Version
    claim: Operation = field(default_factory=Operation)
    counts: Counts = field(default_factory=Counts)
    readers: dict[bytes, _Reader] = field(default_factory=dict)


class Publications:
    def __init__(self, step: Step, server: Server, peer_of: dict[bytes, Peer]) -> None:
        self.by_key: dict[str, _Publication] = {}
        self.withdrawn: dict[str, str] = {}  # why, until `publish` or `close` can raise it
        self._step = step
        self._server = server
        self._peer_of = peer_of

    def publish(self, key: str, layout: bytes, payload: Any, nbytes: int) -> Operation | None:
        """For a key's first version, returns the claim on the key. That fails if the server refuses it."""
        step = self._step
        payload.keep()
        version = _Version(self._server.own_id + step.next_number().to_bytes(8), layout, payload)
        is_first = key not in self.by_key
        publication = self.by_key.setdefault(key, _Publication(key, version))
        publication.counts.add(step.next_number(), None, 1, nbytes, 0)
        if is_first:
            self.withdrawn.pop(key, None)
            self._server.tell("publish", key)
            return publication.claim
        publication.newest = version
        for reader in publication.readers.values():
            if not reader.is_told:
                self._tell(key, reader)
        return None

    def behind(self, keys: Iterable[str]) -> Iterator[tuple[str, MemberInfo]]:
        """The readers that lack a newest version."""
        for publication in filter(None, map(self.by_key.get, keys)):
            readers = publication.readers.values()
            yield from ((publication.key, each.info) for each in readers if each.has != publication.newest.name)

    def claim_again(self) -> None:
        for key in self.by_key:
            self._server.tell("publish", key)

    def on_published(self, key: str) -> None:
        if (publication := self.by_key.get(key)) and not publication.claim.done:
            publication.claim.complete(self._step)

    def on_conflict(self, key: str, reason: str) -> None:
        if publication := self.by_key.pop(key, None):
            if publication.claim.done:  # another has been quicker to tell a restarted server
                self.withdrawn[key] = f"the value published on {key!r} is withdrawn: {printable(reason)}"
                self._step.emit(Log(self.withdrawn[key]))
            publication.claim.complete(self._step, KeyConflict(printable(reason)))
            for peer in filter(None, map(self._peer_of.get, publication.readers)):
                peer.say(RESIGN, key)

    def on_reader(self, key: str, info: MemberInfo) -> None:
        if publication := self.by_key.get(key):
            self._tell(key, self._reader(publication, info))

    def on_link(self, peer: Peer) -> None:
        for key, publication in self.by_key.items():
            if reader := publication.readers.get(peer.info.id):
                self._tell(key, reader)

    def on_absent(self, member: bytes) -> None:
        for publication in self.by_key.values():
            if reader := publication.readers.pop(member, None):
                reader.in_transit = None  # a chain may still list the reader

    def on_fetch(self, peer: Peer, key: str, has: bytes | None) -> None:
        if (publication := self.by_key.get(key)) is None:
            peer.say(RESIGN, key)
            return
        reader, version = self._reader(publication, peer.info), publication.newest
        reader.has, reader.in_transit, reader.is_told = has, None, False
        payload = version.payload
        if has == version.name:
            peer.say(NOTHING, key)
        elif not peer.link.route.crosses_network or payload.device or payload.size <= relay.CHUNK_BYTES:
            peer.say(VERSION, key, version.name, version.layout, payload=payload)
            publication.counts.add(self._step.next_number(), peer.route_of(payload.device), 0, 0, size_on_wire(payload))
        else:
            version.chain = (*self._chain(publication, version, without=peer.info.id), reader)
            reader.in_transit = version
            peer.say(OFFER, key, version.name, version.layout, payload.size, self._source(version, reader))

    def on_bypass(self, peer: Peer, key: str, name: bytes, failed: bytes, only_from_us: bool) -> None:
        if (reader := self._known_reader(peer, key)) and (version := reader.in_transit) and version.name == name:
            version.chain = self._chain(self.by_key[key], version, without=failed)
            peer.say(SOURCE, key, name, self._server.own_id if only_from_us else self._source(version, reader))

    def on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> bool:
        """False if the version is not ours."""
        reader = self._known_reader(peer, key)
        if reader is None or reader.in_transit is None or reader.in_transit.name != name:
            return False
        payload = reader.in_transit.payload
        chunk = payload.part(*relay.bounds(index, payload.size))
        peer.say(CHUNK, key, name, index, payload=chunk)
        self.by_key[key].counts.add(self._step.next_number(), peer.route, 0, 0, chunk.size)
        return True

    def on_got(self, peer: Peer, key: str, name: bytes) -> None:
        if reader := self._known_reader(peer, key):
            reader.has, reader.in_transit = name, None

    def _reader(self, publication: _Publication, info: MemberInfo) -> _Reader:
        return publication.readers.setdefault(info.id, _Reader(info))

    def _known_reader(self, peer: Peer, key: str) -> _Reader | None:
        publication = self.by_key.get(key)
        return publication.readers.get(peer.info.id) if publication else None

    def _tell(self, key: str, reader: _Reader) -> None:
        if peer := self._peer_of.get(reader.info.id):
            reader.is_told = True
            peer.say(NEWS, key)

    def _chain(self, publication: _Publication, version: _Version, without: bytes) -> tuple[_Reader, ...]:
        present = (each for each in version.chain if publication.readers.get(each.info.id) is each)
        return tuple(each for each in present if each.info.id != without)

    def _source(self, version: _Version, reader: _Reader) -> bytes:
        """Always one that came earlier, so that no two readers wait for each other."""
        place = version.chain.index(reader) if reader in version.chain else 0
        return version.chain[place - 1].info.id if place else self._server.own_id
