"""Keys with many receivers: shared ones and published ones.

Both work by pulling. The giving side says `NEWS` when it may have something, the taking side asks while a receive is
waiting, and each question gets one answer. So a receiver that is slow or frozen is never sent anything large.
"""

from collections.abc import Callable
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, SHARED, MemberInfo
from tensorlink_server.wire.protocol import Message as Notice

from .. import frames
from ..departures import Departure
from ..lookups import Lookups
from ..mailboxes import Mailbox, Mailboxes
from ..outboxes import Outboxes
from ..peer import Peer
from ..replies import Replies
from ..server import Server
from ..step import Step
from .acks import Acks
from .dispatch import Dispatch
from .publications import Publications
from .subscriptions import Subscriptions
from .workers import Workers


class OneToMany:
    """Passes each piece of news to the sides that it concerns."""

    def __init__(
        self,
        step: Step,
        server: Server,
        lookups: Lookups,
        outboxes: Outboxes,
        mailboxes: Mailboxes,
        replies: Replies,
    ) -> None:
        self.peer_of: dict[bytes, Peer] = {}  # `Links` keeps it
        self.dispatch = Dispatch(step, outboxes, lookups, self.peer_of)
        self.workers = Workers(step, mailboxes)
        self.acks = Acks(step, outboxes, replies, self.peer_of)
        self.publications = Publications(step, server, self.peer_of)
        self.subscriptions = Subscriptions(step, mailboxes, server, self.peer_of)
        self._step = step
        self._mailboxes = mailboxes
        self._reserved: dict[str, None] = {}  # the group's published keys
        self._handlers: dict[int, Callable[..., object]] = {
            frames.NEWS: self._on_news,
            frames.NOTHING: self._on_nothing,
            frames.CLOSING: self._on_closing,
            frames.ASK: self.dispatch.on_ask,
            frames.RETURN: self.dispatch.on_return,
            frames.HOLD: self.dispatch.on_hold,
            frames.RELEASE: self.dispatch.on_released,
            frames.DONE: self.dispatch.on_done,
            frames.FINISHED: self.dispatch.on_finished,
            frames.FETCH: self.publications.on_fetch,
            frames.GOT: self.publications.on_got,
            frames.BYPASS: self.publications.on_bypass,
            frames.PULL: self._on_pull,
            frames.WAITING: self.subscriptions.on_waiting,
            frames.VERSION: self.subscriptions.on_version,
            frames.OFFER: self.subscriptions.on_offer,
            frames.SOURCE: self.subscriptions.on_source,
            frames.RESIGN: self.subscriptions.on_resign,
            frames.CHUNK: self.subscriptions.on_chunk,
            frames.MISSING: self.subscriptions.on_missing,
        }

    def taker(self, box: Mailbox) -> Workers | Subscriptions:
        """The side that fills a mailbox which is not a sole receiver's."""
        return self.workers if box.kind == SHARED else self.subscriptions

    def is_published(self, key: str) -> bool:
        return key in self._reserved or key in self.publications.by_key

    def readers_behind(self) -> list[tuple[str, MemberInfo]]:
        """The keys and readers that closing serves first: our own readers, and those that follow us in a chain."""
        publications, subscriptions = self.publications, self.subscriptions
        return [*publications.behind(publications.by_key), *subscriptions.behind(subscriptions.by_key)]

    def is_reader_behind(self, key: str, reader: MemberInfo) -> bool:
        return (key, reader) in [*self.publications.behind([key]), *self.subscriptions.behind([key])]

    def hurry(self, member: MemberInfo) -> None:
        if peer := self.peer_of.get(member.id):
            peer.say_closing()

    def on_server_found(self) -> None:
        self._reserved.clear()
        self.publications.claim_again()

    def on_notice(self, notice: Notice) -> None:
        match notice:
            case "reserved", key:
                self._reserved[key] = None
            case "freed", key:
                self._reserved.pop(key, None)
            case "published", key:
                self.publications.on_published(key)
            case "conflict", key, "publish", reason:
                self.publications.on_conflict(key, reason)
            case "absent", member:
                self.subscriptions.on_absent(member)
            case _:
                raise ValueError(f"unknown notice {notice!r:.40}")

    def on_frame(self, peer: Peer, kind: int, fields: tuple[Any, ...], payload: Any) -> None:
        self._handlers[kind](peer, *fields, *([payload] if kind in (frames.VERSION, frames.CHUNK) else []))

    def on_link(self, peer: Peer) -> None:
        self.dispatch.on_link(peer)
        self.publications.on_link(peer)
        self.subscriptions.on_link(peer)

    def on_lost(self, peer: Peer, departure: Departure) -> None:
        self.dispatch.on_lost(peer, departure)
        self.workers.on_lost(peer)
        self.subscriptions.on_lost(peer)
        self.on_absent(departure)

    def on_absent(self, departure: Departure) -> None:
        """There is no link to this member, and there will be none."""
        self.dispatch.on_absent(departure)
        self.publications.on_absent(departure.member)
        self.subscriptions.on_absent(departure.member)

    def on_tick(self) -> None:
        self.dispatch.on_tick()
        self.workers.on_tick()
        self.acks.on_tick()
        self.subscriptions.on_tick()

    def release(self) -> None:
        self.dispatch.release()
        self.publications.by_key.clear()
        self.subscriptions.by_key.clear()

    def _box(self, key: str) -> Mailbox | None:
        box = self._mailboxes.boxes.get(key)
        return box if box is not None and box.kind in (SHARED, PUBLISHED) else None

    def _on_news(self, peer: Peer, key: str) -> None:
        if box := self._box(key):
            self._mailboxes.on_sender(key, peer.info)
            self.taker(box).on_news(peer, box)

    def _on_nothing(self, peer: Peer, key: str) -> None:
        if box := self._box(key):
            box.unheard.pop(peer.info.id, None)
            self.taker(box).on_nothing(peer, box)

    def _on_closing(self, peer: Peer) -> None:
        peer.is_closing = True
        self.workers.on_closing()
        self.subscriptions.on_closing()

    def _on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> None:
        if not self.publications.on_pull(peer, key, name, index):
            self.subscriptions.on_pull(peer, key, name, index)
