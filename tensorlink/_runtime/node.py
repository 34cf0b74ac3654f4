"""One member of a group: the parts of a client, and the events that pass between them."""

from dataclasses import replace
from time import monotonic

from tensorlink_server.wire import protocol
from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Curve
from tensorlink_server.wire.protocol import MemberInfo, printable

from .._base.errors import Aborted, TensorlinkError, log
from .._base.settings import Settings
from .._base.stats import Stats
from .._gpu.transport import DeviceTransport
from .._loop.loop import TICK, Loop
from .._protocol.departures import Loss, Losses
from .._protocol.gradients import Ledger
from .._protocol.lookups import Lookups
from .._protocol.mailboxes import Mailboxes
from .._protocol.outboxes import Outboxes
from .._protocol.peer import Peer
from .._transports.base import Link
from .._transports.connector import Connector
from .._transports.table import usable
from .membership import Membership
from .waits import Blocked, Waits

_HANDSHAKE_SECONDS = 2.0


class Node:
    def __init__(self, settings: Settings, server: Address, security: Curve | None) -> None:
        self._devices = DeviceTransport(settings)
        self.cuda = self._devices.cuda
        self.settings = settings = replace(settings, transports=usable(settings.transports, self._devices.obstacle))
        self.loop = loop = Loop(settings.name)
        self.stats = Stats()
        self.losses = Losses()
        self.peers: list[Peer] = []
        self._peer_of: dict[bytes, Peer] = {}
        self.connector = Connector(loop, settings, self)
        self.membership = membership = Membership(loop, settings, server, security, self)
        lookups = Lookups(membership.tell, loop.call_later)
        self.outboxes = Outboxes(settings.max_pending_bytes, self.stats, self.losses, lookups)
        self.mailboxes = Mailboxes(self.losses, membership.tell, lambda: membership.online, self._why_unanswered)
        self.ledger = Ledger(self.mailboxes, self.stats)
        self.waits = Waits(settings.name, loop, membership, self.outboxes, self.connector.explain_missing_link)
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
        self.loop.halt(lambda: TensorlinkError(f"the client {self.settings.name!r} is closed"))

    def shut_down(self) -> None:
        self.refuse_calls()
        self.loop.stop()
        for peer in self.peers:
            peer.link.close()
        self.membership.close()
        self.connector.close()
        self.loop.close()
        self.mailboxes.boxes.clear()
        self.outboxes.boxes.clear()

    def close_in_child(self) -> None:
        self.loop.close_in_child()
        self.connector.default_pool.close_in_child()
        for peer in self.peers:
            peer.link.close_in_child()

    def introduce(self, interface: str) -> MemberInfo:
        return self.connector.listen(interface)

    def restore(self) -> None:
        self.mailboxes.restore()
        self.outboxes.restore()
        self.waits.restore()

    def before_asking(self) -> None:
        self.outboxes.lookups.tell_batch()

    def on_notice(self, notice: str, arguments: protocol.Message) -> None:
        match notice, arguments:
            case "route", (key, info):
                self._on_route(key, MemberInfo(*info))
            case "sender", (key, info):
                self._on_sender(key, MemberInfo(*info))
            case "claimed", (key, infos):
                for info in infos:
                    self._on_sender(key, MemberInfo(*info))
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

    def on_link(self, info: MemberInfo, link: Link) -> None:
        log.debug("%r reaches %r by %s", self.settings.name, info.name, link.route.transport)
        peer = Peer(info, self._devices.wrap(self.loop, link, self.connector.info, info), self.loop, self)
        self.peers.append(peer)
        if not self.connector.accepting:
            peer.say_goodbye(None)
        elif self._peer_of.setdefault(info.id, peer) is peer:  # a link to ourselves has both its ends here
            self.losses.forget(info.id)
            self.outboxes.on_link(peer)

    def on_unreachable(self, info: MemberInfo, cause: str) -> None:
        loss = Loss(info.id, info.name, cause)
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
        if self.loop.halted is None:
            self.membership.stay_away()
            # Passed on, so that the news spreads without a server, and arrives before our own goodbye.
            for peer in self.peers:
                peer.abort(name, reason)
            text = f"{name!r} aborted group {self.settings.group!r}: {printable(reason)}"
            self.loop.halt(lambda: Aborted(text))

    def _why_unanswered(self, key: str, waiting_since: float) -> Loss | None:
        message = self.ledger.next_by_hand(key)
        return None if message is None else self.outboxes.orphaned_by(message, waiting_since)

    def _on_route(self, key: str, info: MemberInfo) -> None:
        if not self.losses.is_final(info.id):
            self.outboxes.on_route(key, info, self._peer_of.get(info.id))
            self.connector.connect(info, as_sender=True)

    def _on_sender(self, key: str, info: MemberInfo) -> None:
        if not self.losses.is_final(info.id):
            self.mailboxes.on_sender(key, info)
            self.connector.connect(info, as_sender=False)

    def _keep_house(self) -> None:
        self.loop.call_later(TICK, self._keep_house)
        for peer in self.peers:
            peer.link.tidy()
        self.connector.trim()
        self.membership.tidy()
        self.mailboxes.boxes.trim()
        self.outboxes.boxes.trim()
        self.waits.report()
