"""Streams on their way along chains of readers: pulling their chunks from a source, and passing them on."""

from typing import Any, NamedTuple

from tensorlink_server.wire.protocol import MemberInfo

from ..._base.limits import CHUNK_BYTES
from ..frames import BYPASS, CHUNK, FORGOT, MISSING, PULL, WAITING
from ..peer import Peer
from ..recent import put_recent
from ..server import Server
from ..step import Step

_WINDOW = 16  # full chunks that have been pulled and have not come, in all the streams of one version
_WIDEST_WINDOW = 128  # for the small chunks of a delta
_SILENCE_SECONDS = 1.5  # a source that is waiting for chunks itself says so more often than this
_STARVATION_SECONDS = 4.0  # and is bypassed all the same after this
_MEETING_SECONDS = 0.25  # for a link to a new source, which serves later versions if it comes too late for this
_STRANGERS_REMEMBERED = 1024
_STALLS_ALLOWED = 2  # then the chunks come from their holder
_LINGER_SECONDS = 1.0  # for a stream that no known reader needs, since its last use


class Download:
    source: bytes | None = None  # a member's id; None while the holder is choosing another
    peer: Peer | None = None  # the link that our pulls went by
    count = 0  # of the chunks that have come
    pulled = 0
    stalls = 0

    def __init__(self, holder: Peer, ask: int, name: bytes, length: int, staging: Any, now: float) -> None:
        self.holder = holder
        self.ask = ask
        self.name = name
        self.length = length
        self.staging = staging  # the payload that its chunks make
        self.heard_at = self.fed_at = self.used_at = now

    def has_stalled(self, now: float) -> bool:
        """There is no way around the holder, so only the end of its link ends a wait for that."""
        is_relayed = self.source not in (None, self.holder.info.id)
        silence = _MEETING_SECONDS if self.peer is None else _SILENCE_SECONDS
        return is_relayed and (now - self.heard_at > silence or now - self.fed_at > _STARVATION_SECONDS)


class _Pull(NamedTuple):
    peer: Peer
    name: bytes
    chunk: int


class Relay:
    """One reader's part in the chains of one key."""

    _pulls: tuple[_Pull, ...] = ()  # of others, for chunks that we do not have yet

    def __init__(
        self, step: Step, key: str, server: Server, peer_of: dict[bytes, Peer], strangers: dict[bytes, None]
    ) -> None:
        """`strangers` are the readers that this member has tried to meet, on any key, and has had no link to since."""
        self.incoming: dict[bytes, Download] = {}  # by name
        self.kept: dict[bytes, Download] = {}  # those that have arrived, for readers that come later
        self._strangers = strangers
        self._step = step
        self._key = key
        self._server = server
        self._peer_of = peer_of
        self._followers: dict[bytes, tuple[MemberInfo, float]] = {}  # who has more to pull, and since when

    def followers(self) -> list[MemberInfo]:
        """Those that would have to go to the holder if we left now."""
        return [info for info, since in self._followers.values() if self._step.now - since < _SILENCE_SECONDS]

    def expect(self, follower: MemberInfo) -> None:
        self._followers[follower.id] = (follower, self._step.now)

    def make_room(self) -> None:
        """Another version is coming."""
        if not self.followers():
            self._forget(self.kept, list(self.kept))

    def begin(self, download: Download, source: bytes) -> None:
        self.kept.pop(download.name, None)
        self.incoming[download.name] = download
        self.on_source(download.name, source)

    def cancel(self) -> None:
        self._forget(self.incoming, list(self.incoming))

    def serve(self, expects_offers: bool) -> None:
        """Answer the pulls that can be answered. A follower's offer may have been quicker than our own."""
        waiting = []
        for pull in self._pulls:
            download = self.incoming.get(pull.name) or self.kept.get(pull.name)
            if pull.peer.departure is not None:
                continue
            if download and pull.chunk < download.count:
                pull.peer.say(CHUNK, self._key, pull.name, pull.chunk, payload=download.staging.chunk(pull.chunk))
                download.used_at = self._step.now
                if pull.chunk == download.length - 1:
                    self._followers.pop(pull.peer.info.id, None)
            elif (pull.chunk < download.length) if download else expects_offers:
                waiting.append(pull)
            else:
                pull.peer.say(MISSING, self._key, pull.name)
        self._pulls = tuple(waiting)

    def on_pull(self, peer: Peer, name: bytes, index: int) -> None:
        self._pulls += (_Pull(peer, name, index),)
        self.expect(peer.info)

    def on_source(self, name: bytes, source: bytes) -> None:
        if download := self.incoming.get(name):
            download.source, download.peer, download.pulled = source, None, download.count
            download.heard_at = download.fed_at = self._step.now
            if source in self._peer_of or source == download.holder.info.id:
                self._pull(download)
            elif source in self._strangers:
                self._bypass(download)
            else:
                put_recent(self._strangers, source, None, _STRANGERS_REMEMBERED)
                self._server.tell("meet", self._key, source)

    def on_chunk(self, name: bytes, index: int, chunk: Any) -> Download | None:
        """Returns the download, if that was its last chunk. One from a source that we have bypassed is as good."""
        download = self.incoming.get(name)
        if download is None or index != download.count:
            return None
        download.staging.append(chunk)
        download.count += 1
        download.heard_at = download.fed_at = download.used_at = self._step.now
        if download.count < download.length:
            self._pull(download)
            return None
        self.kept[name] = self.incoming.pop(name)
        return download

    def on_link(self) -> None:
        for download in self.incoming.values():
            self._pull(download)

    def on_waiting(self, peer: Peer) -> None:
        for download in self.incoming.values():
            if download.peer is peer:
                download.heard_at = self._step.now

    def on_failed(self, member: bytes, name: bytes | None = None) -> None:
        """That member has gone, or lacks the stream of that name."""
        self._followers.pop(member, None)
        for download in self.incoming.values():
            if download.source == member and name in (None, download.name):
                self._bypass(download)

    def on_tick(self, is_needed: bool) -> None:
        """What we keep `is_needed` while a known reader lacks it, or while we may be offered the same stream again."""
        now = self._step.now
        for peer in {pull.peer: None for pull in self._pulls}:
            peer.say(WAITING, self._key)
        if not is_needed:
            self._forget(self.kept, [name for name, each in self.kept.items() if now - each.used_at > _LINGER_SECONDS])
        for download in self.incoming.values():
            if download.has_stalled(now):
                download.stalls += 1
                self._bypass(download)

    def _pull(self, download: Download) -> None:
        """Keep the window full, if there is a link to the source."""
        if peer := self._peer_of.get(download.source) if download.source else None:
            usual = download.staging.size // download.count if download.count else CHUNK_BYTES
            window = min(_WINDOW * CHUNK_BYTES // max(usual, 1), _WIDEST_WINDOW) // len(self.incoming)
            first = max(download.pulled, download.count)
            download.peer, download.pulled = peer, max(first, min(download.count + max(window, 2), download.length))
            for index in range(first, download.pulled):
                peer.say(PULL, self._key, download.name, index)

    def _bypass(self, download: Download) -> None:
        if download.holder.departure is None:
            download.holder.say(BYPASS, self._key, download.name, download.source, download.stalls >= _STALLS_ALLOWED)
        download.source = download.peer = None

    def _forget(self, downloads: dict[bytes, Download], names: list[bytes]) -> None:
        for name in names:
            if (holder := downloads.pop(name).holder).departure is None:
                holder.say(FORGOT, self._key, name)
