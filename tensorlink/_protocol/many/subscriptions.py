"""A reader's side of a published key: a mailbox that holds the newest version at most.

Each call fetches, and so learns whether there is a newer version than the last that came. A version enters the mailbox
only when a fetch that began after the call has ended, so a call never gets one that was stale when it began.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, MemberInfo

from ..frames import ANSWER_SECONDS, FETCH, GOT, NO_ANSWER, WAITING
from ..mailboxes import Mailbox, Mailboxes, Message, Receive
from ..peer import Peer
from ..server import Server
from ..step import Step
from .relay import Relay, Transfer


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
        parse_layout: Callable[[bytes, Any], Any],
    ) -> None:
        self.by_key: dict[str, Subscription] = {}
        self._step = step
        self._mailboxes = mailboxes
        self._server = server
        self._peer_of = peer_of
        self._parse_layout = parse_layout

    def is_asking(self, box: Mailbox, now: float) -> bool:
        subscription = self.by_key[box.key]
        return bool(subscription.fetching) and now - subscription.fetching_since < ANSWER_SECONDS

    def behind(self) -> Iterator[tuple[str, MemberInfo]]:
        return ((key, reader) for key, each in self.by_key.items() for reader in each.relay.followers())

    def settle(self, box: Mailbox) -> None:
        """Time is up, and a version that may be stale is better than none."""
        self._advance(self.by_key[box.key], is_final=True)

    def on_receive(self, receive: Receive) -> None:
        step, box, subscription = self._step, receive.box, self.by_key.get(receive.key)
        if subscription is None or subscription.box is not box:
            subscription = Subscription(box, Relay(step, box.key, self._server, self._peer_of))
            step.put(self.by_key, box.key, subscription)
            step.save(box)
            box.is_pinned = True  # or we would forget which version the program has had
        if box.lost and not box.senders:
            self._server.tell(PUBLISHED, box.key)  # if only the link has broken, the answer makes a new one
        self._advance(subscription)

    def on_taken(self, receive: Receive, message: Message) -> None:
        subscription = self.by_key[receive.key]
        self._step.save(subscription)
        subscription.entitled = None  # it holds the version's memory
        self._advance(subscription)

    def on_given_up(self, receive: Receive) -> None:
        self._advance(self.by_key[receive.key])

    def on_news(self, publisher: Peer, box: Mailbox) -> None:
        subscription = self.by_key[box.key]
        if publisher not in subscription.publishers:
            self._step.put(subscription.publishers, publisher, None)
            self._start_afresh(subscription)
        self._step.save(subscription)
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
            subscription.relay.begin(Transfer(publisher, name, layout, size, self._step.now), source)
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
            self._step.pop(subscription.box.senders, publisher.info.id)
            self._drop_publisher(subscription, publisher)

    def on_closing(self) -> None:
        for subscription in self.by_key.values():
            self._advance(subscription)

    def on_link(self) -> None:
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
                self._step.pop(self.by_key, key)
                continue
            subscription.relay.on_tick(newest=subscription.has if publisher and not subscription.has_news else None)
            if publisher and subscription.fetching:
                publisher.say(WAITING, key)  # so that it does not close without us
            elif box.receives and box.senders and not publisher:
                self._server.tell(PUBLISHED, key)  # it may have ignored the last, while it had a dying link to us

    def _advance(self, subscription: Subscription, is_final: bool = False) -> None:
        step, box, publisher = self._step, subscription.box, subscription.publisher
        step.save(subscription)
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
            step.save(subscription)
            subscription.has, subscription.came_at = name, step.next_number()
            parsed = self._parse_layout(layout, payload)
            subscription.withheld = Message(subscription.came_at, publisher, 0, NO_ANSWER, parsed, payload)
        self._end_fetch(subscription)

    def _end_fetch(self, subscription: Subscription) -> None:
        self._step.save(subscription)
        subscription.checked, subscription.fetching = subscription.fetching, 0
        self._step.save(subscription.box)
        subscription.box.unheard = {}
        self._advance(subscription)

    def _drop_publisher(self, subscription: Subscription, peer: Peer) -> None:
        if peer is subscription.publisher:
            self._start_afresh(subscription)
        self._step.pop(subscription.publishers, peer)
        self._advance(subscription)

    def _start_afresh(self, subscription: Subscription) -> None:
        """The publisher changes, so the open fetch is of no use."""
        subscription.relay.cancel()
        self._step.save(subscription)
        subscription.fetching, subscription.checked, subscription.has_news = 0, 0, True
