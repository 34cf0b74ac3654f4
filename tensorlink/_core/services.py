"""The group's served keys. They take only requests, so any other message on one is refused at its sender."""

from tensorlink_server.wire.protocol import SOLE

from .._base.errors import KeyConflict
from .._base.ranges import Ranges
from .departures import Refusal
from .frames import FOR_REQUEST, REFUSED
from .losses import Loss
from .mailboxes import Mailboxes
from .outboxes import Outboxes
from .peer import Peer
from .replies import Replies
from .server import Server
from .step import Step


class Services:
    def __init__(self, step: Step, server: Server, outboxes: Outboxes, mailboxes: Mailboxes, replies: Replies) -> None:
        self.served: dict[str, str] = {}  # each with the name of its owner
        self._own: dict[str, None] = {}
        self._step = step
        self._server = server
        self._outboxes = outboxes
        self._mailboxes = mailboxes
        self._replies = replies

    def serve(self, key: str, is_served: bool) -> None:
        """Before the key is claimed, so that its senders hear of this before they have a route."""
        self._own.pop(key, None)
        if is_served:
            self._own[key] = None
        self._server.tell("serve", key, is_served)

    def conflict(self, key: str) -> KeyConflict:
        return KeyConflict(f"cannot send on {key!r}: {self._refusal(key, self.served[key])}")

    def on_server_found(self) -> None:
        self.served.clear()
        for key in self._own:
            self._server.tell("serve", key, True)

    def on_served(self, key: str, owner: str | None) -> None:
        if owner is None:
            self.served.pop(key, None)
            return
        self.served[key] = owner
        if box := self._outboxes.boxes.get(key):
            refusal = self._refusal(key, owner)
            self._replies.on_departure(refusal, self._outboxes.refuse_messages(box, refusal))

    def on_sync(self, peer: Peer) -> None:
        """A sender that is closing would take our answer to mean that its messages are delivered."""
        for box in filter(None, map(self._mailboxes.boxes.get, self._own)):
            for message in box.mail() if box.kind is SOLE else ():
                if message.peer is peer and message.wants != FOR_REQUEST:
                    self._mailboxes.withdraw(box, message)
                    peer.say(REFUSED, message.id)
                    peer.ack(message)

    def on_refused(self, peer: Peer, message_id: int) -> None:
        """The message had left before the news came."""
        if message_id in peer.unread:
            box, _, _, position = peer.unread[message_id]
            refusal = self._refusal(box.key, peer.info.name)
            self._outboxes.losses.add(Loss(box.key, refusal, Ranges([position])))
            if slot := peer.awaited.pop(message_id, None):
                self._replies.settle(slot, None, refusal)

    def _refusal(self, key: str, owner: str) -> Refusal:
        reason = f"{owner!r} serves {key!r}, and a served key takes only calls. Use RemoteModule({key!r}, client)"
        return Refusal(b"", owner, reason, self._step.next_number())
