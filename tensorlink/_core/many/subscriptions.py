"""A reader's side of a published key: a mailbox that holds the newest version at most.

Each call fetches, and so learns whether there is a newer version than the last that came. A version enters the mailbox
only when a fetch that began after the call has ended, so a call never gets one that was stale when it began.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, MemberInfo

from ..._channel import Message
from ..frames import FETCH, GOT, NO_REPLY, POLL_SECONDS
from ..mailboxes import Mailbox, Mailboxes, Receive
from ..peer import Peer
from ..server import Server
from ..step import Step
from .relay import Download, Relay


@dataclass(eq=False)
class Subscription:
    box: Mailbox
    relay: Relay
    publishers: dict[Peer, None] = field(default_factory=dict)  # the last counts; a dead one may still have a link
    has: bytes | None = None  # the name of the last version that came
    came_at: int = 0  # and its number as a message
    withheld: Message | None = None  # that version, if it is neither taken nor in the mailbox
    entitled: Receive | None = None  # the call for which a version was last put there
    has_news: bool = False
    fetching: int = 0  # the moment at which the open fetch began
    fetching_since: float = 0.0  # and the time
    checked: int = 0  # the same moment, for the last fetch that has ended

    @property
    def publisher(self) -> Peer | None:
        return next(reversed(self.publishers), None)


class Subscriptions:
    def __init__(
        self,
        step: Step,
        mailboxes: Mailboxes,
        server: Server,
        peer_of: dict[bytes, Peer],
    ) -> None:
        self.by_key: dict[str, Subscription] = {}
        self._step = step
        self._mailboxes = mailboxes
        self._server = server
        self._peer_of = peer_of
        self._strangers: dict[bytes, None] = {}

    def is_asking(self, box: Mailbox, now: float) -> bool:
        subscription = self.by_key[box.key]
        return bool(subscription.fetching) and now - subscription.fetching_since < POLL_SECONDS

    def behind(self, keys: Iterable[str]) -> Iterator[tuple[str, MemberInfo]]:
        known = filter(None, map(self.by_key.get, keys))
        return ((each.box.key, reader) for each in known for reader in each.relay.followers())

    def settle(self, box: Mailbox) -> None:
        """Time is up, and a version that may be stale is better than none."""
        self._advance(self.by_key[box.key], is_final=True)

    def on_receive(self, receive: Receive) -> None:
        step, box, subscription = self._step, receive.box, self.by_key.get(receive.key)
        if subscription is None or subscription.box is not box:
            subscription = Subscription(box, Relay(step, box.key, self._server, self._peer_of, self._strangers))
            self.by_key[box.key] = subscription
            box.is_pinned = True  # or we would forget which version the program has had
        if box.lost and not box.senders:
            self._server.tell(PUBLISHED, box.key)  # if only the link has broken, the answer makes a new one
        self._advance(subscription)

    def on_taken(self, receive: Receive, message: Message) -> None:
        subscription = self.by_key[receive.key]
        subscription.entitled = None  # it holds the version's memory
        self._advance(subscription)

    def on_given_up(self, receive: Receive) -> None:
        self._advance(self.by_key[receive.key])

    def on_news(self, publisher: Peer, box: Mailbox) -> None:
        subscription = self.by_key[box.key]
        if publisher not in subscription.publishers:
            subscription.publishers[publisher] = None
            self._start_afresh(subscription)
        subscription.has_news = True
        self._advance(subscription)

    def on_nothing(self, publisher: Peer, box: Mailbox) -> None:
        if subscription := self._fetching_from(publisher, box.key):
            self._end_fetch(subscription)

    def on_version(self, publisher: Peer, key: str, name: bytes, layout: bytes, payload: Any) -> None:
        if subscription := self._fetching_from(publisher, key):
            self._arrive(subscription, publisher, name, layout, payload)

    def on_offer(self, publisher: Peer, key: str, name: bytes, layout: bytes, size: int, source: bytes) -> None:
        if subscription := self._fetching_from(publisher, key):
            subscription.relay.begin(Download(publisher, name, layout, size, self._step.now), source)
            self._advance(subscription)

    def on_source(self, publisher: Peer, key: str, name: bytes, source: bytes) -> None:
        if subscription := self._fetching_from(publisher, key):
            subscription.relay.on_source(name, source)

    def on_chunk(self, _: Peer, key: str, name: bytes, index: int, chunk: Any) -> None:
        if subscription := self.by_key.get(key):
            if whole := subscription.relay.on_chunk(name, index, chunk):
                payload = chunk.joined([whole.chunks[index] for index in range(whole.length)])
                self._arrive(subscription, whole.publisher, name, whole.layout, payload)
            else:
                subscription.relay.serve(is_fetching=True)

    def on_meeting(self, key: str, follower: MemberInfo) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.expect(follower)

    def on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_pull(peer, name, index)
            subscription.relay.serve(bool(subscription.fetching))

    def on_missing(self, peer: Peer, key: str, name: bytes) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_failed(peer.info.id, name)

    def on_waiting(self, peer: Peer, key: str) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_waiting(peer)

    def on_resign(self, publisher: Peer, key: str) -> None:
        if subscription := self.by_key.get(key):
            subscription.box.senders.pop(publisher.info.id, None)
            self._drop_publisher(subscription, publisher)

    def on_closing(self) -> None:
        for subscription in self.by_key.values():
            self._advance(subscription)

    def on_link(self, peer: Peer) -> None:
        self._strangers.pop(peer.info.id, None)
        for subscription in self.by_key.values():
            subscription.relay.pull()

    def on_lost(self, peer: Peer) -> None:
        for subscription in self.by_key.values():
            self._drop_publisher(subscription, peer)

    def on_absent(self, member: bytes) -> None:
        for subscription in self.by_key.values():
            subscription.relay.on_failed(member)

    def on_tick(self) -> None:
        for key, subscription in list(self.by_key.items()):
            box, publisher = subscription.box, subscription.publisher
            if self._mailboxes.boxes.get(key) is not box:  # the server refused it, and the key is now a mailbox
                self.by_key.pop(key, None)
                continue
            subscription.relay.on_tick(newest=subscription.has if publisher and not subscription.has_news else None)
            if box.receives and box.senders and not publisher:
                self._server.tell(PUBLISHED, key)  # it may have ignored the last, while it had a dying link to us

    def _advance(self, subscription: Subscription, is_final: bool = False) -> None:
        step, box, publisher = self._step, subscription.box, subscription.publisher
        first = box.receives[0] if box.receives else None
        for message in box.mail():
            is_newest = message.number == subscription.came_at
            if not is_newest or first is not subscription.entitled:
                self._mailboxes.withdraw(box, message)
                subscription.withheld = message if is_newest else subscription.withheld
        if first and subscription.withheld:
            is_fresh = publisher is None or subscription.checked > first.number
            if is_fresh or is_final or first is subscription.entitled:
                self._mailboxes.append(box, subscription.withheld)
                subscription.withheld, subscription.entitled = None, first
        if publisher and not subscription.fetching:
            is_unchecked = box.receives and subscription.checked < box.receives[-1].number
            if is_unchecked or (subscription.has_news and (box.receives or publisher.is_closing)):
                subscription.fetching, subscription.fetching_since = step.next_number(), step.now
                subscription.has_news = False
                publisher.say(FETCH, box.key, subscription.has)
        subscription.relay.serve(bool(subscription.fetching))

    def _fetching_from(self, publisher: Peer, key: str) -> Subscription | None:
        subscription = self.by_key.get(key)
        return subscription if subscription and subscription.fetching and subscription.publisher is publisher else None

    def _arrive(self, subscription: Subscription, publisher: Peer, name: bytes, layout: bytes, payload: Any) -> None:
        step = self._step
        publisher.say(GOT, subscription.box.key, name)
        if name != subscription.has:
            parsed = step.ledger.parse_layout(layout)
            step.ledger.check_payload(parsed, payload)
            subscription.has, subscription.came_at = name, step.next_number()
            subscription.withheld = Message(subscription.came_at, publisher, 0, NO_REPLY, parsed, payload)
        self._end_fetch(subscription)

    def _end_fetch(self, subscription: Subscription) -> None:
        subscription.checked, subscription.fetching = subscription.fetching, 0
        subscription.box.unheard = {}
        self._advance(subscription)

    def _drop_publisher(self, subscription: Subscription, peer: Peer) -> None:
        if peer is subscription.publisher:
            self._start_afresh(subscription)
        subscription.publishers.pop(peer, None)
        self._advance(subscription)

    def _start_afresh(self, subscription: Subscription) -> None:
        """The publisher changes, so the open fetch is of no use."""
        subscription.relay.cancel()
        subscription.fetching, subscription.checked, subscription.has_news = 0, 0, True
