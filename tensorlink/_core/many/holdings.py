"""The parts of versions that this member holds, as a publisher or as one of its ranks, and how readers get them.

A reader asks for a part, or for an extract of it. On one host it borrows the payload itself. Else what it has asked for
is a stream of chunks, and those who ask for the same form a chain: the first pulls from us, and each later one from the
reader before it. Parts, requests and extracts pass through, as payloads do.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo, printable

from ..._base.errors import PeerLost, listed
from ..._channel import Counts
from ..frames import CHUNK, DROPPED_PART, OFFER, PART, SOURCE
from ..peer import Peer
from ..recent import RecentKeys
from ..sends import size_on_wire
from ..server import Server
from ..step import Step


@dataclass(eq=False)
class _ChunkStream:
    ticket: int
    request: bytes
    extract: Any
    readers: dict[bytes, None] = field(default_factory=dict)  # who pulls it, or keeps it
    chain: list[bytes] = field(default_factory=list)  # those of them who may pass it on


@dataclass(eq=False)
class Holding:
    key: str
    used: int = 0
    counts: Counts = field(default_factory=Counts)
    parts: dict[int, Any] = field(default_factory=dict)  # by ticket
    streams: dict[bytes, _ChunkStream] = field(default_factory=dict)  # by name
    leaders: dict[int, MemberInfo] = field(default_factory=dict)  # of the parts that are in another's versions
    missed: tuple[str, ...] | None = None  # while we close: the readers without the last value, once the leader knows


class Holdings:
    def __init__(self, step: Step, server: Server) -> None:
        self.by_key: RecentKeys[Holding] = RecentKeys(lambda holding: not holding.parts, lambda _: None)
        self._step = step
        self._server = server

    def hold(self, key: str, part: Any) -> int:
        """Returns its ticket."""
        holding = self.by_key.get(key) or self.by_key.add(Holding(key))
        holding.used = ticket = self._step.next_number()
        holding.parts[ticket] = part
        part.payload.keep()
        return ticket

    def newest(self, key: str) -> tuple[int, Any] | None:
        return next(reversed(self.by_key[key].parts.items()), None) if key in self.by_key else None

    def drop(self, key: str, ticket: int) -> None:
        if holding := self.by_key.get(key):
            holding.parts.pop(ticket, None)
            holding.leaders.pop(ticket, None)
            holding.streams = {name: each for name, each in holding.streams.items() if each.ticket != ticket}

    def lend(self, key: str, peer: Peer, ticket: int, size: int | None = None) -> Any:
        """A part's payload, for a reader that will read `size` bytes of it, or else all."""
        holding = self.by_key[key]
        payload = holding.parts[ticket].payload
        size = size_on_wire(payload) if size is None else size
        holding.counts.add(self._step.next_number(), peer.route_of(payload.device), 0, 0, size)
        return payload

    def behind(self, keys: Iterable[str]) -> Iterator[tuple[str, MemberInfo]]:
        """The leaders whose readers may still need our parts."""
        for holding in filter(None, map(self.by_key.get, keys)):
            if holding.leaders and holding.missed is None:
                yield holding.key, next(iter(holding.leaders.values()))

    def failures(self) -> Iterator[PeerLost]:
        for holding in self.by_key.values():
            if names := holding.missed:
                who = printable(listed(map(repr, names)))
                yield PeerLost(f"the last value published on {holding.key!r} could not be given to {who}", names[0])

    def on_want(self, peer: Peer, key: str, ask: int, ticket: int, request: bytes) -> None:
        holding, reader = self.by_key.get(key), peer.info.id
        if holding is None or (part := holding.parts.get(ticket)) is None:
            peer.say(DROPPED_PART, key, ask)
            return
        self._leave(holding, reader, [name for name, each in holding.streams.items() if each.ticket == ticket])
        streams = holding.streams.items()
        name = next((name for name, each in streams if (each.ticket, each.request) == (ticket, request)), None)
        extract = holding.streams[name].extract if name else part.extract(request)
        is_near = not peer.link.route.crosses_network
        if part.payload.device or (is_near and not extract.is_delta) or (not request and extract.length <= 1):
            peer.say(PART, key, ask, True, payload=self.lend(key, peer, ticket, extract.size if request else None))
        elif extract.length <= 1:
            peer.say(PART, key, ask, False, payload=self._cut(holding, peer, extract, 0))
        else:
            name = name or self._server.own_id + self._step.next_number().to_bytes(8)
            stream = holding.streams.setdefault(name, _ChunkStream(ticket, request, extract))
            stream.readers[reader] = None
            stream.chain += [] if is_near else [reader]
            peer.say(OFFER, key, ask, name, extract.length, extract.size, self._source(stream, reader))

    def on_bypass(self, peer: Peer, key: str, name: bytes, failed: bytes, only_from_us: bool) -> None:
        source = self._server.own_id  # which will say so, if the stream has ended
        if stream := self._stream(key, name):
            stream.chain = [each for each in stream.chain if each != failed]
            source = source if only_from_us else self._source(stream, peer.info.id)
        peer.say(SOURCE, key, name, source)

    def on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> bool:
        """False if the stream is not ours."""
        if stream := self._stream(key, name):
            peer.say(CHUNK, key, name, index, payload=self._cut(self.by_key[key], peer, stream.extract, index))
        return stream is not None

    def on_forgot(self, peer: Peer, key: str, name: bytes) -> None:
        if self._stream(key, name):
            self._leave(self.by_key[key], peer.info.id, [name])

    def on_drop(self, _: Peer, key: str, ticket: int) -> None:
        self.drop(key, ticket)

    def on_served(self, _: Peer, key: str, missed: tuple[str, ...]) -> None:
        if holding := self.by_key.get(key):
            holding.missed = missed

    def on_absent(self, member: bytes) -> None:
        for key, holding in self.by_key.items():
            self._leave(holding, member, list(holding.streams))
            for ticket in [ticket for ticket, leader in holding.leaders.items() if leader.id == member]:
                self.drop(key, ticket)

    def _stream(self, key: str, name: bytes) -> _ChunkStream | None:
        return self.by_key[key].streams.get(name) if key in self.by_key else None

    def _cut(self, holding: Holding, peer: Peer, extract: Any, index: int) -> Any:
        chunk = extract.chunk(index)
        holding.counts.add(self._step.next_number(), peer.route, 0, 0, chunk.size)
        return chunk

    def _leave(self, holding: Holding, reader: bytes, names: list[bytes]) -> None:
        for name in names:
            stream = holding.streams[name]
            stream.readers.pop(reader, None)
            stream.chain = [each for each in stream.chain if each != reader]
            if not stream.readers:
                del holding.streams[name]

    def _source(self, stream: _ChunkStream, reader: bytes) -> bytes:
        """Always one that came earlier, so that no two readers wait for each other."""
        place = stream.chain.index(reader) if reader in stream.chain else 0
        return stream.chain[place - 1] if place else self._server.own_id
