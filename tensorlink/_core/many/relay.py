"""A large version on its way along a chain of readers: pulling its chunks from a source, and passing them on."""

from typing import Any, NamedTuple

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from ..._base.limits import MAX_PAYLOAD_BYTES
from ..frames import BYPASS, CHUNK, MISSING, PULL, WAITING
from ..peer import Peer
from ..server import Server
from ..step import Step, put_recent

CHUNK_BYTES = 512 << 10

_WINDOW = 16  # chunks that have been pulled, and have not come
_SILENCE_SECONDS = 1.5  # a source that is waiting for chunks itself says so more often than this
_STARVATION_SECONDS = 4.0  # and is bypassed all the same after this
_MEETING_SECONDS = 0.25  # for a link to a new source, which serves later versions if it comes too late for this
_STRANGERS_REMEMBERED = 1024
_STALLS_ALLOWED = 2  # then the chunks come from the publisher
_LINGER_SECONDS = 1.0  # for a version that has been superseded, since its last use


def bounds(index: int, size: int) -> tuple[int, int]:
    if index * CHUNK_BYTES >= size:
        raise ProtocolError("a chunk beyond the end of its version")
    return index * CHUNK_BYTES, min((index + 1) * CHUNK_BYTES, size)


class Download:
    source: bytes | None = None  # a member's id; None while the publisher is choosing another
    peer: Peer | None = None  # the link that our pulls went by
    pulled = 0
    stalls = 0

    def __init__(self, publisher: Peer, name: bytes, layout: bytes, size: int, now: float) -> None:
        if not 0 < size <= MAX_PAYLOAD_BYTES:
            raise ProtocolError(f"an offer of {size} bytes")
        self.publisher = publisher
        self.name = name
        self.layout = layout
        self.size = size
        self.length = -(-size // CHUNK_BYTES)
        self.chunks: dict[int, Any] = {}
        self.heard_at = self.fed_at = self.used_at = now

    def has_stalled(self, now: float) -> bool:
        """There is no way around the publisher, so only the end of its link ends a wait for that."""
        is_relayed = self.source not in (None, self.publisher.info.id)
        silence = _MEETING_SECONDS if self.peer is None else _SILENCE_SECONDS
        return is_relayed and (now - self.heard_at > silence or now - self.fed_at > _STARVATION_SECONDS)


class _Pull(NamedTuple):
    peer: Peer
    name: bytes
    chunk: int


class Relay:
    """One reader's part in the chains of one key."""

    incoming: Download | None = None
    _whole: Download | None = None  # the last that arrived, for readers that come later
    _pulls: tuple[_Pull, ...] = ()  # of others, for chunks that we do not have yet

    def __init__(
        self, step: Step, key: str, server: Server, peer_of: dict[bytes, Peer], strangers: dict[bytes, None]
    ) -> None:
        """`strangers` are the readers that this member has tried to meet, on any key, and has had no link to since."""
        self._strangers = strangers
        self._step = step
        self._key = key
        self._server = server
        self._peer_of = peer_of
        self._followers: dict[bytes, tuple[MemberInfo, float]] = {}  # who has more to pull, and since when

    def followers(self) -> list[MemberInfo]:
        """Those that would have to go to the publisher if we left now."""
        return [info for info, since in self._followers.values() if self._step.now - since < _SILENCE_SECONDS]

    def expect(self, follower: MemberInfo) -> None:
        self._followers[follower.id] = (follower, self._step.now)

    def begin(self, download: Download, source: bytes) -> None:
        self.incoming = download
        self.on_source(download.name, source)

    def cancel(self) -> None:
        self.incoming = None

    def serve(self, is_fetching: bool) -> None:
        """Answer the pulls that can be answered. During a fetch, any version may be about to be offered to us."""
        known = {each.name: each for each in (self._whole, self.incoming) if each}
        waiting = []
        for pull in self._pulls:
            download = known.get(pull.name)
            if pull.peer.departure is not None:
                continue
            if download and pull.chunk in download.chunks:
                pull.peer.say(CHUNK, self._key, pull.name, pull.chunk, payload=download.chunks[pull.chunk])
                download.used_at = self._step.now
                if pull.chunk == download.length - 1:
                    self._followers.pop(pull.peer.info.id, None)
            elif (pull.chunk < download.length) if download else (is_fetching and not self.incoming):
                waiting.append(pull)
            else:
                pull.peer.say(MISSING, self._key, pull.name)
        self._pulls = tuple(waiting)

    def on_pull(self, peer: Peer, name: bytes, index: int) -> None:
        self._pulls += (_Pull(peer, name, index),)
        self.expect(peer.info)

    def on_source(self, name: bytes, source: bytes) -> None:
        if (download := self.incoming) and download.name == name:
            download.source, download.peer, download.pulled = source, None, len(download.chunks)
            download.heard_at = download.fed_at = self._step.now
            if source in self._peer_of or source == download.publisher.info.id:
                self.pull()
            elif source in self._strangers:
                self._bypass(download)
            else:
                put_recent(self._strangers, source, None, _STRANGERS_REMEMBERED)
                self._server.tell("meet", self._key, source)

    def on_chunk(self, name: bytes, index: int, chunk: Any) -> Download | None:
        """Returns the download, if that was its last chunk. One from a source that we have bypassed is as good."""
        step, download = self._step, self.incoming
        if download is None or download.name != name or index != len(download.chunks):
            return None
        start, end = bounds(index, download.size)
        if chunk.size != end - start:
            raise ProtocolError(f"a chunk of {chunk.size} bytes")
        download.chunks[index] = chunk
        download.heard_at = download.fed_at = download.used_at = step.now
        if len(download.chunks) < download.length:
            self.pull()
            return None
        self._whole, self.incoming = download, None
        return download

    def on_waiting(self, peer: Peer) -> None:
        if (download := self.incoming) and download.peer is peer:
            download.heard_at = self._step.now

    def on_failed(self, member: bytes, name: bytes | None = None) -> None:
        """That member has gone, or lacks the version of that name."""
        self._followers.pop(member, None)
        if (download := self.incoming) and download.source == member and name in (None, download.name):
            self._bypass(download)

    def on_tick(self, newest: bytes | None) -> None:
        """`newest` names the last version that came, unless it is known to be out of date."""
        now = self._step.now
        for peer in {pull.peer: None for pull in self._pulls}:
            peer.say(WAITING, self._key)
        if (whole := self._whole) and (whole.name != newest or self.incoming) and now - whole.used_at > _LINGER_SECONDS:
            self._whole = None
        if (download := self.incoming) and download.has_stalled(now):
            download.stalls += 1
            self._bypass(download)

    def pull(self) -> None:
        """Keep the window full, if there is a link to the source."""
        download = self.incoming
        peer = self._peer_of.get(download.source) if download and download.source else None
        if download and peer:
            first, end = max(download.pulled, len(download.chunks)), len(download.chunks) + _WINDOW
            download.peer, download.pulled = peer, min(end, download.length)
            for index in range(first, download.pulled):
                peer.say(PULL, self._key, download.name, index)

    def _bypass(self, download: Download) -> None:
        download.publisher.say(BYPASS, self._key, download.name, download.source, download.stalls >= _STALLS_ALLOWED)
        download.source = download.peer = None
