"""One member of a group: the parts of a client, and the events that pass between them."""

from dataclasses import replace
from time import monotonic

from tensorlink_server.wire import protocol
from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Curve
from tensorlink_server.wire.protocol import Card, printable

from .._base.errors import Aborted, TensorlinkError, log
from .._base.settings import Settings
from .._base.stats import Stats
from .._gpu.cuda import find_cuda
from .._gpu.link import DeviceLink
from .._loop.loop import TICK, Progress
from .._protocol.departures import Loss, Losses
from .._protocol.gradients import Ledger
from .._protocol.lookups import Lookups
from .._protocol.mailboxes import Mailboxes
from .._protocol.outboxes import Outboxes
from .._protocol.peer import Peer
from .._transports.base import Link, Route
from .._transports.connector import Connector
from .._transports.table import NCCL_ONLY, obstacles, usable
from .membership import Membership
from .waits import Blocked, Waits

_HANDSHAKE_SECONDS = 2.0


class Node:
    def __init__(self, settings: Settings, server: Address, security: Curve | None) -> None:
        self.cuda = find_cuda(settings.device)
        self._obstacles = obstacles(settings, self.cuda)
        self.settings = settings = replace(settings, transports=usable(settings.transports, self._obstacles))
        self.progress = progress = Progress(settings.name)
        self.stats = Stats()
        self.losses = Losses()
        self.peers: list[Peer] = []
        self._peer_of: dict[bytes, Peer] = {}
        self.connector = Connector(progress, settings, self)
        self.membership = membership = Membership(progress, settings, server, security, self)
        lookups = Lookups(membership.tell, progress.call_later)
        self.outboxes = Outboxes(settings.max_pending_bytes, self.stats, self.losses, lookups)
        self.mailboxes = Mailboxes(self.losses, membership.tell, lambda: membership.online, self._why_unanswered)
        self.ledger = Ledger(self.mailboxes, self.stats)
        self.waits = Waits(settings.name, progress, membership, self.outboxes, self.connector.explain_missing_link)
        # Bound directly, to save a call for each frame.
        self.on_message = self.mailboxes.deliver
        self.on_receipts = self.outboxes.on_receipts
        self.on_peer_claim = self.outboxes.on_peer_claim
        self.on_answer = self.ledger.on_answer

    def join(self) -> None:
        membership, timeout = self.membership, self.settings.timeout
        patience = monotonic() + timeout + _HANDSHAKE_SECONDS
        membership.connect()
        self.waits.until(
            lambda: membership.welcomed or membership.refusal,
            timeout,
            lambda: Blocked("server", str(membership.address), notes=["Is tensorlink-server running there?"]),
            grace=lambda: timeout < _HANDSHAKE_SECONDS and membership.is_promising and monotonic() < patience,
        )
        if membership.refusal is not None:
            raise membership.refusal
        self._keep_house()

    def refuse_calls(self) -> None:
        self.progress.halt(lambda: TensorlinkError(f"the client {self.settings.name!r} is closed"))

    def shut_down(self) -> None:
        self.refuse_calls()
        self.progress.stop()
        for peer in self.peers:
            peer.link.close()
        self.membership.close()
        self.connector.close()
        self.progress.close()
        self.mailboxes.boxes.clear()
        self.outboxes.boxes.clear()

    def close_in_child(self) -> None:
        self.progress.close_in_child()
        self.connector.default_pool.close_in_child()
        for peer in self.peers:
            peer.link.close_in_child()

    def introduce(self, interface: str) -> Card:
        return self.connector.listen(interface)

    def restore(self) -> None:
        self.mailboxes.restore()
        self.outboxes.restore()
        self.waits.restore()

    def before_asking(self) -> None:
        self.outboxes.lookups.tell_batch()

    def on_notice(self, notice: str, arguments: protocol.Message) -> None:
        match notice, arguments:
            case "route", (key, card):
                self._on_route(key, Card(*card))
            case "sender", (key, card):
                self._on_sender(key, Card(*card))
            case "claimed", (key, cards):
                for card in cards:
                    self._on_sender(key, Card(*card))
                self.mailboxes.on_claimed(key)
            case "conflict", (key, name):
                self.mailboxes.on_conflict(key, name)
            case "left", (member, name, cause):
                if member not in self._peer_of:  # else the link will tell, after its last messages
                    self.connector.cancel(member)
                    self.outboxes.on_left(member)
                    self.mailboxes.on_lost(self.losses.record(Loss.announced(member, name, cause, final=False)))
            case "replaced", (name,):
                self.losses.replaced(name)
            case "aborted", (name, reason):
                self.on_abort(name, reason)
            case _:
                raise ValueError(f"unknown notice {notice!r:.40}")

    def is_linked(self, member: bytes) -> bool:
        return member in self._peer_of

    def on_link(self, card: Card, link: Link) -> None:
        log.debug("%r reaches %r by %s", self.settings.name, card.name, link.route.transport)
        peer = Peer(card, self._equip_for_cuda(card, link), self.progress, self)
        self.peers.append(peer)
        if not self.connector.accepting:
            peer.say_goodbye(None)
        elif self._peer_of.setdefault(card.id, peer) is peer:  # a link to ourselves has both its ends here
            self.losses.forget(card.id)
            self.outboxes.on_link(peer)

    def on_unreachable(self, card: Card, cause: str) -> None:
        loss = Loss(card.id, card.name, cause)
        log.warning("%r has no link: %s", self.settings.name, loss)
        self.ledger.on_lost(None, loss, self.outboxes.on_unreachable(loss))
        self.mailboxes.on_lost(loss)

    def on_lost(self, peer: Peer, loss: Loss) -> None:
        self.peers.remove(peer)
        if self._peer_of.get(loss.member) is peer:
            del self._peer_of[loss.member]
        if self.connector.accepting:
            if not loss.clean:
                log.warning("%r lost a peer: %s", self.settings.name, loss)
            self.losses.record(loss)
            self.ledger.on_lost(peer, loss, self.outboxes.on_link_lost(peer, loss))
            self.mailboxes.on_lost(loss)

    def on_abort(self, name: str, reason: str) -> None:
        if self.progress.halted is None:
            self.membership.stay_away()
            # Passed on, so that the news spreads without a server, and arrives before our own goodbye.
            for peer in self.peers:
                peer.abort(name, reason)
            text = f"{name!r} aborted group {self.settings.group!r}: {printable(reason)}"
            self.progress.halt(lambda: Aborted(text))

    def _why_unanswered(self, key: str, waiting_since: float) -> Loss | None:
        message = self.ledger.next_by_hand(key)
        return None if message is None else self.outboxes.orphaned_by(message, waiting_since)

    def _equip_for_cuda(self, card: Card, link: Link) -> Link:
        obstacle = self._obstacles.get("nccl")
        if self.cuda is None:
            link.device_route = Route(link.route.transport, obstacle)
            return link
        if obstacle is None and "nccl" not in card.transports:
            obstacle = f"{card.name!r} has no GPU or no NCCL library, or does not allow NCCL"
        may_stage = NCCL_ONLY not in (self.settings.transports, card.transports)
        return DeviceLink(self.progress, link, self.cuda, int(self.connector.card.id > card.id), obstacle, may_stage)

    def _on_route(self, key: str, card: Card) -> None:
        if not self.losses.is_final(card.id):
            self.outboxes.on_route(key, card, self._peer_of.get(card.id))
            self.connector.connect(card, as_sender=True)

    def _on_sender(self, key: str, card: Card) -> None:
        if not self.losses.is_final(card.id):
            self.mailboxes.on_sender(key, card)
            self.connector.connect(card, as_sender=False)

    def _keep_house(self) -> None:
        self.progress.call_later(TICK, self._keep_house)
        for peer in self.peers:
            peer.link.tidy()
        self.connector.trim()
        self.mailboxes.boxes.trim()
        self.outboxes.boxes.trim()
        self.waits.report()
