"""Passes each control frame of a peer, and each notice of the server, to the part of the core that it concerns."""

from dataclasses import dataclass
from typing import Any

from tensorlink_server.wire.protocol import ControlMessage, ProtocolError

from .departures import Departure, Departures
from .effects import CloseLink
from .endings import Endings
from .frames import ABORT, CLAIM, DROPPED, FAILED, GOODBYE, PUT_OUT, REFUSED, SYNC
from .links import Links
from .lookups import Lookups
from .mailboxes import Mailboxes
from .many import OneToMany
from .outboxes import Outboxes
from .peer import Peer
from .replies import Replies
from .server import Server
from .services import Services
from .step import Step
from .watcher import Watcher


@dataclass(eq=False)
class News:
    step: Step
    server: Server
    departures: Departures
    links: Links
    endings: Endings
    watcher: Watcher
    outboxes: Outboxes
    mailboxes: Mailboxes
    replies: Replies
    many: OneToMany
    services: Services
    lookups: Lookups

    def on_server_found(self) -> None:
        """It may be a new one, so it is told everything that it must know."""
        self.services.on_server_found()
        self.mailboxes.claim_again()
        self.many.on_server_found()
        for key, box in self.outboxes.boxes.items():
            if not box.is_refused:  # or it might take the key from its publisher
                self.lookups.ask(key)
        self.server.ask_again()

    def on_notice(self, notice: ControlMessage) -> None:
        try:
            self._pass_on(notice)
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(repr(error)) from error

    def on_control(self, peer: Peer, kind: int, fields: tuple[Any, ...], payload: Any) -> None:
        if kind == GOODBYE:
            self.step.emit(CloseLink(peer.link))
            departure = Departure(peer.info.id, peer.info.name, fields[0], self.step.next_number(), final=True)
            self.links.on_lost(peer, departure)
        elif not peer.is_open:
            pass
        elif kind == SYNC:
            self.services.on_sync(peer)
            peer.on_sync()
        elif kind == CLAIM:
            self._on_announcement(peer, *fields)
        elif kind == FAILED:
            self.many.dispatch.on_answered(peer, self.replies.on_no_reply(peer, *fields))
        elif kind == DROPPED:
            self.replies.on_no_reply(peer, fields[0], None)
        elif kind == REFUSED:
            self.services.on_refused(peer, *fields)
        elif kind == PUT_OUT:
            self.endings.on_put_out()
        elif kind == ABORT:
            self.endings.on_abort(*fields)
        else:
            self.many.on_frame(peer, kind, fields, payload)

    def _pass_on(self, notice: ControlMessage) -> None:
        match notice:
            case "conflict", key, "want", reason:
                self.links.on_refused(key, reason)
            case "conflict", key, kind, reason if kind != "publish":
                self.mailboxes.on_conflict(key, kind, reason)
            case "served", key, owner:
                self.services.on_served(key, owner)
            case "parked", number:
                self.server.on_parked(number)
                self.watcher.judge_all()
            case "reply", number, answer:
                self.server.on_answer(number, answer)
            case "replaced", name, newcomer:
                self.departures.on_replaced(name, newcomer)
            case "admitted", stamp:
                self.server.stamp = stamp
            case "put_out", member, _ if member == self.server.own_id:
                self.endings.on_put_out()
            case "aborted", name, reason:
                self.endings.on_abort(name, reason)
            case _:
                self.links.on_notice(notice)

    def _on_announcement(self, peer: Peer, key: str, granted: bool) -> None:
        if granted:
            self.outboxes.on_route(key, peer.info, peer)
        self.lookups.on_announcement(peer, key, granted, in_use=key in self.outboxes.boxes)
