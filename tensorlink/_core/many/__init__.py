"""Keys with many receivers: shared ones and published ones.

Both work by pulling. The giving side says `NEWS` when it may have something, the taking side asks while a receive is
waiting, and each question gets one answer. So a receiver that is slow or frozen is never sent anything large.
"""

from collections.abc import Callable, Iterator
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, SHARED, ControlMessage, MemberInfo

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
from .holdings import Holdings
from .publications import Publications
from .subscriptions import Subscriptions
from .teams import Teams
from .workers import Workers

_WITH_PAYLOAD = (frames.WHOLE, frames.PART, frames.CHUNK)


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
        self.teams = Teams(step, server, self.peer_of)
        self.holdings = Holdings(step, server)
        self.publications = Publications(step, server, self.holdings, self.teams, self.peer_of)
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
            frames.UNABLE: self.publications.on_unable,
            frames.UNREAD: self.publications.on_unread,
            frames.WHOLE: self.subscriptions.on_whole,
            frames.HEAD: self.subscriptions.on_head,
            frames.STALLED: self.subscriptions.on_stalled,
            frames.LAST: self.subscriptions.on_last,
            frames.ENOUGH: self.subscriptions.on_enough,
            frames.RESIGN: self.subscriptions.on_resign,
            frames.WANT: self.holdings.on_want,
            frames.BYPASS: self.holdings.on_bypass,
            frames.FORGOT: self.holdings.on_forgot,
            frames.PULL: self._on_pull,
            frames.PART: self.subscriptions.on_part,
            frames.OFFER: self.subscriptions.on_offer,
            frames.DROPPED_PART: self.subscriptions.on_dropped_part,
            frames.SOURCE: self.subscriptions.on_source,
            frames.CHUNK: self.subscriptions.on_chunk,
            frames.MISSING: self.subscriptions.on_missing,
            frames.WAITING: self.subscriptions.on_waiting,
            frames.ARRIVE: self.teams.on_arrive,
            frames.WITHDRAW: self.teams.on_withdraw,
            frames.VERDICT: self.teams.on_verdict,
            frames.DROP: self.holdings.on_drop,
            frames.SERVED: self.holdings.on_served,
        }

    def taker(self, box: Mailbox) -> Workers | Subscriptions:
        """The side that fills a mailbox which is not a sole receiver's."""
        return self.workers if box.kind == SHARED else self.subscriptions

    def is_published(self, key: str) -> bool:
        return key in self._reserved or key in self.publications.by_key

    def own_readers_behind(self) -> Iterator[tuple[str, MemberInfo]]:
        """Those that lack our last value. For a rank, its leader stands for them."""
        yield from self.publications.behind(self.publications.by_key)
        yield from self.holdings.behind(self.holdings.by_key)

    def readers_behind(self) -> list[tuple[str, MemberInfo]]:
        """The keys and readers that closing serves first: our own readers, and those that follow us in a chain."""
        return [*self.own_readers_behind(), *self.subscriptions.behind(self.subscriptions.by_key)]

    def is_reader_behind(self, key: str, reader: MemberInfo) -> bool:
        return any(
            (key, reader) in side.behind([key]) for side in (self.publications, self.holdings, self.subscriptions)
        )

    def hurry(self, key: str, member: MemberInfo) -> None:
        if peer := self.peer_of.get(member.id):
            peer.say_closing()
        else:
            self.publications.reach_out(key, member.id)

    def on_server_found(self) -> None:
        self._reserved.clear()
        self.publications.claim_again()
        self.teams.join_again()

    def on_notice(self, notice: ControlMessage) -> None:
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
        self._handlers[kind](peer, *fields, *([payload] if kind in _WITH_PAYLOAD else []))

    def on_link(self, peer: Peer) -> None:
        self.dispatch.on_link(peer)
        self.teams.on_link(peer)
        self.publications.on_link(peer)
        self.subscriptions.on_link(peer)

    def on_lost(self, peer: Peer, departure: Departure) -> None:
        self.dispatch.on_lost(peer, departure)
        self.workers.on_lost(peer)
        self.publications.on_lost(departure)
        self.subscriptions.on_lost(peer)
        self.on_absent(departure)

    def on_absent(self, departure: Departure) -> None:
        """There is no link to this member, and there will be none."""
        self.dispatch.on_absent(departure)
        if departure.member not in self.peer_of:
            self.teams.on_absent(departure)
            self.holdings.on_absent(departure.member)
            self.publications.on_absent(departure)
        self.subscriptions.on_absent(departure.member, departure)

    def on_tick(self) -> None:
        self.dispatch.on_tick()
        self.workers.on_tick()
        self.acks.on_tick()
        self.publications.on_tick()
        self.subscriptions.on_tick()
        self.holdings.by_key.trim()
        self.teams.by_label.trim()

    def release(self) -> None:
        self.dispatch.release()
        for table in (self.publications.by_key, self.holdings.by_key, self.subscriptions.by_key, self.teams.by_label):
            table.clear()

    def _box(self, key: str) -> Mailbox | None:
        box = self._mailboxes.boxes.get(key)
        return box if box is not None and box.kind in (SHARED, PUBLISHED) else None

    def _on_news(self, peer: Peer, key: str) -> None:
        if box := self._box(key):
            self._mailboxes.on_sender(key, peer.info)
            self.taker(box).on_news(peer, box)
        else:
            peer.say(frames.UNREAD, key)

    def _on_nothing(self, peer: Peer, key: str) -> None:
        if box := self._box(key):
            box.unheard.pop(peer.info.id, None)
            self.taker(box).on_nothing(peer, box)

    def _on_closing(self, peer: Peer) -> None:
        peer.is_closing = True
        self.workers.on_closing()
        self.publications.on_closing(peer)
        self.subscriptions.on_closing()

    def _on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> None:
        if not self.holdings.on_pull(peer, key, name, index):
            self.subscriptions.on_pull(peer, key, name, index)
