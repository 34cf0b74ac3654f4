"""A reader's side of a published key: a mailbox that holds the newest version at most.

Each call fetches, and so learns whether there is a newer version than the last that came. A version enters the mailbox
only when a fetch that began after the call has ended, so a call never gets one that was stale when it began.

What has come may be only some slices, or a delta, and so of no use to the next call. It is then fetched again. The
publisher keeps such a version, and does not close, until we say that it is safe with us.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import PUBLISHED, MemberInfo, printable

from ..._channel import Message
from ..departures import Departure
from ..frames import FETCH, GOT, MISSING, NO_REPLY, POLL_SECONDS, UNABLE, UNREAD
from ..mailboxes import Mailbox, Mailboxes, Receive
from ..peer import Peer
from ..recent import RecentKeys
from ..server import Server
from ..step import Step
from .assembly import Assembly
from .publications import Holder
from .relay import Relay

_LOST_PART = "has lost its link to the publisher's other ranks"


@dataclass(eq=False)
class Subscription:
    key: str
    box: Mailbox
    relay: Relay
    wish: Any  # of the last call
    used: int = 0
    publishers: dict[Peer, None] = field(default_factory=dict)  # the last counts; a dead one may still have a link
    has: bytes | None = None  # the name of the last version that came
    came_at: int = 0  # and its number as a message
    order: Any = None  # and what was fetched of it, until it has been taken
    is_safe: bool = False  # the publisher need not keep it
    is_needed: bool = False  # another reader may come to us for it
    withheld: Message | None = None  # that version, if it is neither taken nor in the mailbox
    entitled: Receive | None = None  # the call for which a version was last put there
    has_news: bool = False
    is_last: bool = False  # one of the publisher's ranks is closing
    assembly: Assembly | None = None
    fetching: int = 0  # the moment at which the open fetch began
    fetching_since: float = 0.0  # and the time
    checked: int = 0  # the same moment, for the last fetch that has ended
    asked_for: bytes = b""  # the version that the open fetch has named
    refused: bytes = b""  # the last that was named in vain
    loss: tuple[str, Departure] | None = None  # of one of the publisher's ranks

    @property
    def publisher(self) -> Peer | None:
        return next(reversed(self.publishers), None)

    @property
    def is_closing(self) -> bool:
        return self.publisher is not None and (self.is_last or self.publisher.is_closing)

    @property
    def must_last(self) -> bool:
        """Whether what we fetch has to do for any later call, because there will be no second chance."""
        return self.is_closing and not (self.box.receives and self.box.receives[0].is_taking)

    @property
    def expects_offers(self) -> bool:
        return self.assembly.expects_offers(self.relay) if self.assembly else bool(self.fetching)


class Subscriptions:
    def __init__(self, step: Step, mailboxes: Mailboxes, server: Server, peer_of: dict[bytes, Peer]) -> None:
        self.by_key: RecentKeys[Subscription] = RecentKeys(self._is_idle, self._on_forgotten)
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
        return ((each.key, reader) for each in known for reader in each.relay.followers())

    def settle(self, box: Mailbox) -> None:
        """Time is up, and a version that may be stale is better than none."""
        self._advance(self.by_key[box.key], is_final=True)

    def reconsider(self, receive: Receive, rejected: Message | None) -> None:
        """The call has changed what it wants, or cannot use the message that it is entitled to."""
        subscription = self.by_key[receive.key]
        if rejected is not None and rejected in receive.box.messages:
            self._mailboxes.withdraw(receive.box, rejected)
            if rejected.number == subscription.came_at:
                self._discard(subscription)
        self._advance(subscription)

    def on_receive(self, receive: Receive) -> None:
        step, box, subscription = self._step, receive.box, self.by_key.get(receive.key)
        if subscription is None or subscription.box is not box:
            relay = Relay(step, box.key, self._server, self._peer_of, self._strangers)
            subscription = self.by_key.add(Subscription(box.key, box, relay, receive.wish))
            box.is_pinned = True  # or we would forget which version the program has had
        subscription.used = step.next_number()
        if box.lost and not box.senders:
            self._server.tell(PUBLISHED, box.key)  # if only the link has broken, the answer makes a new one
        self._advance(subscription)

    def on_taken(self, receive: Receive, message: Message) -> None:
        subscription = self.by_key[receive.key]
        subscription.entitled, subscription.wish = None, receive.wish  # the first holds the version's memory
        if not message.peer.is_self and (extra := message.payload.uncounted()):
            receive.box.counts.add(receive.box.used, message.peer.route, 0, 0, extra)
        if message.number == subscription.came_at:
            subscription.order = None
            self._confirm(subscription)
        self._advance(subscription)

    def on_given_up(self, receive: Receive) -> None:
        self._advance(self.by_key[receive.key])

    def on_news(self, publisher: Peer, box: Mailbox) -> None:
        subscription = self.by_key[box.key]
        if publisher not in subscription.publishers:
            subscription.publishers[publisher] = None
            self._start_afresh(subscription)
        subscription.has_news, subscription.is_last = True, False  # `LAST` follows again if it still holds
        self._advance(subscription)

    def on_nothing(self, publisher: Peer, box: Mailbox) -> None:
        if subscription := self._fetching_from(publisher, box.key):
            self._end_fetch(subscription)

    def on_whole(self, publisher: Peer, key: str, name: bytes, layout: bytes, payload: Any) -> None:
        if subscription := self._fetching_from(publisher, key):
            parsed = self._step.ledger.parse_layout(layout)
            self._arrive(subscription, parsed, subscription.wish.whole(name, parsed, payload))

    def on_head(self, publisher: Peer, key: str, name: bytes, layout: bytes, places: tuple[Any, ...]) -> None:
        if subscription := self._fetching_from(publisher, key):
            parsed, holders = self._step.ledger.parse_layout(layout), [Holder(*each) for each in places]
            order = subscription.wish.order(name, parsed, holders, subscription.must_last)
            subscription.box.leader = holders[0].rank if len(holders) > 2 else None
            subscription.relay.make_room()
            subscription.assembly = assembly = Assembly(self._step, key, name, parsed, holders, order)
            assembly.ask(self._peer_of)
            assembly.meet(self._server)
            self._check_assembly(subscription, assembly)

    def on_part(self, _: Peer, key: str, ask: int, is_whole: bool, payload: Any) -> None:
        if assembly := self._asking(key, ask):
            assembly.add(ask, payload, is_whole)
            self._check_assembly(self.by_key[key], assembly)

    def on_offer(self, holder: Peer, key: str, ask: int, name: bytes, length: int, size: int, source: bytes) -> None:
        if assembly := self._asking(key, ask):
            self.by_key[key].relay.begin(assembly.download(holder, ask, name, length, size), source)
            self._check_assembly(self.by_key[key], assembly)

    def on_dropped_part(self, holder: Peer, key: str, ask: int) -> None:
        if self._asking(key, ask):
            departure = Departure(holder.info.id, holder.info.name, _LOST_PART, self._step.next_number())
            self._lose_holder(self.by_key[key], departure)

    def on_source(self, _: Peer, key: str, name: bytes, source: bytes) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_source(name, source)

    def on_chunk(self, peer: Peer, key: str, name: bytes, index: int, chunk: Any) -> None:
        if subscription := self.by_key.get(key):
            if whole := subscription.relay.on_chunk(name, index, chunk):
                self.on_part(peer, key, whole.ask, False, whole.staging)
            else:
                subscription.relay.serve(subscription.expects_offers)

    def on_meeting(self, key: str, follower: MemberInfo) -> None:
        if (subscription := self.by_key.get(key)) and (subscription.fetching or subscription.relay.kept):
            subscription.relay.expect(follower)

    def on_pull(self, peer: Peer, key: str, name: bytes, index: int) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_pull(peer, name, index)
            subscription.relay.serve(subscription.expects_offers)
        else:
            peer.say(MISSING, key, name)

    def on_missing(self, peer: Peer, key: str, name: bytes) -> None:
        if subscription := self.by_key.get(key):
            if (download := subscription.relay.incoming.get(name)) and download.holder is peer:
                self.on_dropped_part(peer, key, download.ask)
            else:
                subscription.relay.on_failed(peer.info.id, name)

    def on_waiting(self, peer: Peer, key: str) -> None:
        if subscription := self.by_key.get(key):
            subscription.relay.on_waiting(peer)

    def on_enough(self, _: Peer, key: str) -> None:
        if subscription := self.by_key.get(key):
            subscription.is_needed = False

    def on_last(self, publisher: Peer, key: str) -> None:
        if (subscription := self.by_key.get(key)) and subscription.publisher is publisher:
            subscription.is_last = True
            self._advance(subscription)

    def on_stalled(self, publisher: Peer, key: str, text: str, fields: tuple[bytes, str, str | None] | None) -> None:
        if (subscription := self.by_key.get(key)) and subscription.publisher is publisher:
            subscription.box.stall = printable(text)
            departure = fields and Departure(*fields, self._step.next_number())
            if departure and (subscription.loss is None or subscription.loss[1].member != departure.member):
                subscription.loss = f"no new version of {key!r} can come, because {printable(text)}", departure
            if departure and departure.member not in self._peer_of:  # else its own link will tell
                self._lose_holder(subscription, departure)
            self._advance(subscription)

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
            subscription.relay.on_link()
            if subscription.assembly:
                subscription.assembly.ask(self._peer_of)

    def on_lost(self, peer: Peer) -> None:
        for subscription in self.by_key.values():
            self._drop_publisher(subscription, peer)

    def on_absent(self, member: bytes, departure: Departure | None = None) -> None:
        """Without a departure it is only the word of a server, which may be one that has just restarted."""
        for subscription in self.by_key.values():
            if departure is not None and member not in self._peer_of:
                self._lose_holder(subscription, departure)
            subscription.relay.on_failed(member)

    def on_tick(self) -> None:
        self.by_key.trim()
        for key, subscription in list(self.by_key.items()):
            box, publisher = subscription.box, subscription.publisher
            if self._mailboxes.boxes.get(key) is not box:  # the server refused it, and the key is now a mailbox
                self.by_key.pop(key, None)
                continue
            is_needed = subscription.is_needed and bool(publisher) and not subscription.has_news
            subscription.relay.on_tick(is_needed or (bool(subscription.assembly) and subscription.expects_offers))
            if subscription.assembly:
                subscription.assembly.meet(self._server)
            if box.receives and box.senders and not publisher:
                self._server.tell(PUBLISHED, key)  # it may have ignored the last, while it had a dying link to us

    def _advance(self, subscription: Subscription, is_final: bool = False) -> None:
        box, publisher = subscription.box, subscription.publisher
        first = box.receives[0] if box.receives else None
        if first:
            subscription.wish = first.wish
        for message in box.mail():
            is_newest = message.number == subscription.came_at
            is_kept = first and first is subscription.entitled and (is_newest or first.is_taking)
            if not is_kept or not self._suits(subscription, message, first):
                self._mailboxes.withdraw(box, message)
                subscription.withheld = message if is_newest else subscription.withheld
        if subscription.withheld and not self._suits(subscription, subscription.withheld, first):
            self._discard(subscription)
        if first and subscription.withheld and not box.messages:
            is_fresh = publisher is None or subscription.checked > first.number
            if is_fresh or is_final or first is subscription.entitled:
                self._mailboxes.append(box, subscription.withheld)
                subscription.withheld, subscription.entitled = None, first
        order = subscription.order
        if order and order.is_lasting and (subscription.is_closing or not subscription.wish.is_collective):
            self._confirm(subscription)
        if publisher and not subscription.fetching and not (first and first.is_taking and box.messages):
            is_unchecked = box.receives and subscription.checked < box.receives[-1].number
            if is_unchecked or (subscription.has_news and (box.receives or subscription.is_closing)):
                self._fetch(subscription, publisher, first)
        if subscription.loss and not (subscription.fetching or subscription.withheld):
            context, departure = subscription.loss
            for receive in [each for each in box.receives if not each.done and each.number < departure.reported_at]:
                self._mailboxes.fail(receive, departure.error(context), departure)
        subscription.relay.serve(subscription.expects_offers)

    def _suits(self, subscription: Subscription, message: Message, first: Receive | None) -> bool:
        """Whether to keep what has come. Without a publisher there is nothing better."""
        order = message.payload
        if subscription.publisher is None:
            return True
        if subscription.must_last and not order.is_lasting:
            return False
        return first is None or (order.serves(first.wish) and first.wanted in (b"", order.name, subscription.refused))

    def _discard(self, subscription: Subscription) -> None:
        subscription.withheld = subscription.has = subscription.order = None
        subscription.is_safe, subscription.has_news = False, True

    def _confirm(self, subscription: Subscription) -> None:
        if not subscription.is_safe and subscription.publisher:
            subscription.publisher.say(GOT, subscription.key, subscription.has)
        subscription.is_safe = True

    def _fetch(self, subscription: Subscription, publisher: Peer, first: Receive | None) -> None:
        wanted = first.wanted if first and first.wanted != subscription.refused else b""
        if wanted == subscription.has and not (subscription.withheld or subscription.box.messages):
            wanted, subscription.refused = b"", wanted  # the program has had it
        subscription.fetching, subscription.fetching_since = self._step.next_number(), self._step.now
        subscription.has_news, subscription.asked_for = False, wanted
        publisher.say(
            FETCH, subscription.key, subscription.has, subscription.is_safe, wanted, subscription.wish.is_whole
        )

    def _fetching_from(self, publisher: Peer, key: str) -> Subscription | None:
        subscription = self.by_key.get(key)
        return subscription if subscription and subscription.fetching and subscription.publisher is publisher else None

    def _asking(self, key: str, ask: int) -> Assembly | None:
        assembly = self.by_key[key].assembly if key in self.by_key else None
        return assembly if assembly and ask in assembly.missing else None

    def _check_assembly(self, subscription: Subscription, assembly: Assembly) -> None:
        if assembly.missing:
            subscription.relay.serve(subscription.expects_offers)
        else:
            self._arrive(subscription, assembly.layout, assembly.order)

    def _arrive(self, subscription: Subscription, layout: Any, order: Any) -> None:
        subscription.has, subscription.came_at = order.name, self._step.next_number()
        subscription.withheld = Message(subscription.came_at, subscription.publisher, 0, NO_REPLY, layout, order)
        subscription.order, subscription.is_safe, subscription.is_needed = order, False, bool(subscription.assembly)
        if subscription.loss and subscription.loss[1].happened_at < subscription.fetching:
            subscription.loss = None
        subscription.box.stall = ""
        self._end_fetch(subscription)

    def _end_fetch(self, subscription: Subscription) -> None:
        named, receives = subscription.asked_for, subscription.box.receives
        if named != subscription.has:
            subscription.checked, subscription.refused = subscription.fetching, named or subscription.refused
        elif receives and receives[0].wanted == named:  # it need not be the newest, so it will do for no other call
            subscription.checked = receives[0].number + 1
        subscription.fetching, subscription.assembly = 0, None
        subscription.box.unheard = {}
        self._advance(subscription)

    def _lose_holder(self, subscription: Subscription, departure: Departure) -> None:
        assembly, publisher = subscription.assembly, subscription.publisher
        if assembly and publisher and (holder := assembly.needed(departure.member)):
            context = f"the newest version of {subscription.key!r} lacks the shards of rank {holder.rank}"
            subscription.loss = context, Departure(*departure.fields, self._step.next_number())
            publisher.say(UNABLE, subscription.key, assembly.name, departure.fields)
            subscription.relay.cancel()
            self._end_fetch(subscription)

    def _drop_publisher(self, subscription: Subscription, peer: Peer) -> None:
        if peer is subscription.publisher:
            self._start_afresh(subscription)
            if peer.departure is not None and not peer.departure.clean:  # one error will do for both
                subscription.loss = None
        subscription.publishers.pop(peer, None)
        self._advance(subscription)

    def _start_afresh(self, subscription: Subscription) -> None:
        """The publisher changes, so the open fetch is of no use."""
        subscription.relay.cancel()
        subscription.fetching, subscription.checked, subscription.has_news = 0, 0, True
        subscription.assembly, subscription.is_last, subscription.box.stall = None, False, ""

    def _is_idle(self, subscription: Subscription) -> bool:
        """A version that a publisher has left with us is not to be had again."""
        is_entrusted = subscription.withheld and (subscription.is_closing or not subscription.publisher)
        return not (subscription.box.receives or subscription.fetching or subscription.relay.kept or is_entrusted)

    def _on_forgotten(self, subscriptions: list[Subscription]) -> None:
        for subscription in subscriptions:
            for publisher in subscription.publishers:
                publisher.say(UNREAD, subscription.key)
        self._mailboxes.forget([each.box for each in subscriptions])
