"""One member's protocol: calls, frames and notices go in, and effects come out.

Every method that changes anything is run through `Core.step`, as in `core.step(now, Core.abort, (reason,))`, and the
caller then carries out `core.effects`. The one exception is the fast path, in `core.shortcuts`. Layouts, payloads and
links pass through, and only their sizes and routes are read.
"""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlink_server.wire.protocol import SHARED, SOLE, VERSION, MemberInfo, Wait, printable
from tensorlink_server.wire.protocol import Message as Notice

from .._base.errors import KeyConflict, TensorlinkError
from .._base.stats import KeyStats
from .closing import Farewell, Flush
from .credit import Credit
from .departures import Departure, Departures
from .effects import Abort, CloseLink
from .frames import ABORT, ANSWER, CLAIM, GOODBYE, MESSAGE, NO_ANSWER, RECEIPTS, SYNC, Frame, parse_frame
from .gradients import Gradient, Gradients, OwedGradient
from .links import Links
from .lookups import Lookups
from .mailboxes import Mailboxes, Message, Receive
from .many import OneToMany
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer, Routes
from .permits import Journal, Permits
from .recent import Traffic
from .sends import Send
from .server import Request, Server
from .shortcuts import Shortcuts
from .step import Step
from .watcher import Watcher

if TYPE_CHECKING:
    from .._base.settings import Settings

R = TypeVar("R")


class Core:
    aborted = False
    _closing: Flush | Farewell | None = None

    def __init__(self, settings: "Settings", server_address: str, parse_layout: Callable[[bytes, Any], Any]) -> None:
        """`parse_layout` checks a message's layout against its payload, and may raise `ProtocolError`."""
        self._step = step = Step()
        self.effects, self.next_number = step.effects, step.next_number
        self.joined = Operation()  # completes when the server has first admitted or refused us
        self._settings = settings
        self._parse_layout = parse_layout
        self._traffic = Traffic(step)
        self._departures = Departures(step, settings.elastic)
        self._server = Server(step, server_address, self._departures)
        self._lookups = Lookups(step, self._server)
        self._outboxes = Outboxes(step, Credit(step, settings), self._traffic, self._departures, self._lookups)
        self._mailboxes = Mailboxes(step, self._server, self._departures)
        self._gradients = Gradients(step, self._mailboxes, self._traffic)
        self._watcher = Watcher(step, self._server, self._outboxes, self._mailboxes, self._gradients)
        boxes = self._outboxes, self._mailboxes
        self._many = many = OneToMany(step, self._server, self._lookups, *boxes, self._traffic, parse_layout)
        self._links = Links(step, settings.name, self._departures, *boxes, self._gradients, many, self._watcher)
        self.peers = self._links.peers
        self.shortcuts = Shortcuts(step, self._outboxes, self._mailboxes, self._traffic, parse_layout)
        self.permits = Permits(step, self.shortcuts, *boxes, self._traffic)

    def step(self, now: float, action: Callable[..., R], arguments: tuple[Any, ...] = ()) -> R:
        """Run one of the methods below, completely or not at all."""
        step = self._step
        step.now, step.log, effects_before = now, [], len(step.effects)
        try:
            result = action(self, *arguments)
            if self._closing is not None and not self._closing.done:
                self._closing.advance(step)
        except BaseException:
            step.roll_back(effects_before)
            raise
        step.log.clear()
        return result

    # The program's calls.

    def send(self, key: str, wants: int, layout: bytes, payload: Any, nbytes: int) -> tuple[Send, Gradient | None]:
        if self._many.is_published(key):
            raise KeyConflict(f"cannot send on {key!r}, because it is published: a key is never also a mailbox")
        send = self._outboxes.submit(key, wants, layout, payload, nbytes)
        return send, self._gradients.expect(send) if wants and send.error is None else None

    def cancel_send(self, send: Send) -> None:
        if self._outboxes.cancel(send):
            self._gradients.stop_expecting(send)

    def discard(self, key: str) -> int:
        sends = self._outboxes.discard(key)
        for send in sends:
            self._gradients.on_discarded(send)
        return len(sends)

    def publish(self, key: str, layout: bytes, payload: Any, nbytes: int) -> Operation | None:
        return self._many.publications.publish(key, layout, payload, nbytes)

    def receive(self, receive: Receive) -> None:
        self._mailboxes.post(receive)
        if receive.kind is not SOLE and receive.in_line:
            self._many.taker(receive.box).on_receive(receive)

    def settle(self, receive: Receive) -> None:
        """Let a reader whose time is up have a version that has come, even if there may be a newer one."""
        self._many.subscriptions.settle(receive.box)

    def abandon(self, receive: Receive) -> None:
        """End a receive at any point, so that it has consumed nothing."""
        self.put_back(receive)
        if receive.in_line:
            self._mailboxes.fail(receive, TensorlinkError(f"the receive on {receive.key!r} was cancelled"))
            if receive.kind is not SOLE:
                self._many.taker(receive.box).on_given_up(receive)

    def take(self, receive: Receive, owner: Hashable) -> OwedGradient | None:
        """Consume the message that `receive.peek()` shows. `owner` is to answer it, if it expects a gradient."""
        message = self._mailboxes.take(receive)
        if message.receipt_due:
            self._step.save(message)
            message.receipt_due = False
            message.peer.acknowledge(message.id, is_large=message.payload.inline is None)
        self._watcher.unwatch(receive)  # now, since it holds the payload
        self._traffic.count_received(receive.key, message, 1)
        if receive.kind is not SOLE:
            self._many.taker(receive.box).on_taken(receive, message)
        receive.owed = owed = self._gradients.owe(receive.key, message, owner) if message.wants else None
        return owed

    def book(self, journal: Journal) -> None:
        """Enter what the accelerator has moved. No other step may run while its journal has entries."""
        for peer in self.permits.book(journal):
            self._step.emit(CloseLink(peer.link))
            self.on_link_broken(peer, "sent a malformed frame (a receipt for a message that was not sent)")

    def hurry(self, peer: Peer) -> None:
        """Send a peer its receipts without waiting for their batch."""
        peer.send_receipts()

    def put_back(self, receive: Receive) -> None:
        """Undo `take`, for a value that did not reach the program."""
        message, owed = receive.taken, receive.owed
        if message is None:
            return
        self._mailboxes.put_back(receive, message)
        self._traffic.count_received(receive.key, message, -1)
        if receive.kind is not SOLE:
            self._many.taker(receive.box).on_given_up(receive)
        receive.owed = None
        if owed is not None and owed.is_open:
            self._gradients.drop(owed)
        elif owed is not None:
            self._step.save(message)
            message.wants = NO_ANSWER

    def put_back_error(self, receive: Receive) -> None:
        """Leave to the key's next receive a `PeerLost` that was collected, but did not reach the program."""
        self._mailboxes.put_back_error(receive)

    def answer(self, owed: OwedGradient, layout: bytes, payload: Any, nbytes: int) -> None:
        self._gradients.answer(owed, layout, payload, nbytes, None)

    def decline(self, owed: OwedGradient, failure: str | None = None) -> None:
        """Answer that there is no gradient, or with an error, unless there has been an answer."""
        if owed.is_open:
            self._gradients.answer(owed, None, None, 0, failure)

    def ask(self, question: Notice, patient: bool = True, blocked: Blocked | None = None) -> Request:
        self._lookups.tell_batch()  # so that a barrier does not overtake it
        return self._server.ask(question, patient, blocked)

    def withdraw(self, request: Request) -> None:
        self._server.withdraw(request)

    def forget(self, request: Request) -> None:
        self._server.forget(request)

    def abort(self, reason: str) -> Request:
        request = self.ask(("abort", reason), patient=False)
        self._on_abort(self._settings.name, reason)
        return request

    def flush(self) -> Flush:
        self._outboxes.lift_limit()
        self._step.save(self)
        self._closing = flush = Flush(self._settings.name, self._step.now, self._outboxes, self._many, self.peers)
        return flush

    def leave(self, cause: str | None) -> Farewell:
        request = self.ask(("leave", cause), patient=False)
        if self.aborted:  # the server has forgotten us, and will not answer
            self._server.on_reply(request.number, None)
        self._links.leave(cause)
        self._step.save(self)
        self._closing = farewell = Farewell(request, self.peers)
        return farewell

    def watch(self, *operations: Operation) -> None:
        """Somebody is waiting for these, and goes on doing so for as long as they have callbacks."""
        for operation in operations:
            self._watcher.watch(operation)

    def collect_error(self, operation: Operation) -> TensorlinkError:
        """The error of an operation that has failed. The program counts as told from now on."""
        return self._watcher.collect_error(operation)

    def mark_reported(self, departure: Departure) -> None:
        departure.mark_reported(self._step)

    def report(self, waits: list[tuple[Wait, float]]) -> None:
        """Bring the server's view of our backlogs, and of these waits that began at these times, up to date."""
        self._server.report(waits, self._outboxes.backlogs())

    # News from the links, the server and the clock.

    def on_link(self, peer: Peer) -> None:
        self._links.on_link(peer)

    def on_frame(self, peer: Peer, frame: Frame, payload: Any) -> None:
        """Raises `ProtocolError` for a frame that breaks the rules."""
        kind, receipts, fields = parse_frame(frame)
        if peer.leaving and kind != GOODBYE:
            return
        step = self._step
        step.save(peer)
        if receipts:
            self._outboxes.on_receipts(peer, receipts)
        if kind == MESSAGE:
            key, message_id, wants, layout = fields
            layout = self._parse_layout(layout, payload)
            message = Message(step.next_number(), peer, message_id, wants, layout, payload, True)
            peer.received += 1
            if (box := self._mailboxes.deliver(key, message)).kind is SHARED:
                self._many.workers.on_message(peer, box)
        elif kind == ANSWER:
            self._on_answer(peer, payload, *fields)
            peer.received += 1
        elif kind == RECEIPTS:
            peer.held = fields[0]
        elif kind == CLAIM:
            self._on_announcement(peer, *fields)
        elif kind == SYNC:
            peer.on_sync()
        elif kind == ABORT:
            self._on_abort(*fields)
        elif kind != GOODBYE:
            self._many.on_frame(peer, kind, fields, payload)
        else:
            peer.held = fields[0]
            step.emit(CloseLink(peer.link))
            self._links.on_lost(
                peer, Departure(peer.info.id, peer.info.name, fields[1], step.next_number(), final=True)
            )

    def on_link_broken(self, peer: Peer, cause: str) -> None:
        if peer.departure is None:
            self._links.on_lost(peer, Departure(peer.info.id, peer.info.name, cause, self._step.next_number()))

    def on_unreachable(self, other: MemberInfo, cause: str) -> None:
        self._links.on_unreachable(other, cause)

    def on_server_found(self, own: MemberInfo) -> None:
        """Join, and tell a server that may be a new one everything that it must know."""
        self._server.on_found(own.id)
        self._server.tell("join", VERSION, self._settings.group, tuple(own), self._settings.peer_timeout)
        self._mailboxes.claim_again()
        self._many.on_server_found()
        for key, box in self._outboxes.boxes.items():
            if not box.is_refused:  # or it might take the key from its publisher
                self._lookups.ask(key)
        self._server.ask_again()

    def on_join_answered(self) -> None:
        self.joined.complete(self._step)

    def on_server_lost(self) -> None:
        self._server.on_lost()
        self._watcher.judge_all()

    def on_notice(self, notice: Notice) -> None:
        match notice:
            case "conflict", key, "want", reason:
                self._links.on_refused(key, reason)
            case "conflict", key, kind, reason if kind != "publish":
                self._mailboxes.on_conflict(key, kind, reason)
            case "parked", number:
                self._server.on_parked(number)
                self._watcher.judge_all()
            case "reply", number, answer:
                self._server.on_reply(number, answer)
            case "replaced", name:
                self._departures.on_replaced(name)
            case "aborted", name, reason:
                self._on_abort(name, reason)
            case _:
                self._links.on_notice(notice)

    def on_timer(self, action: Callable[[], None]) -> None:
        action()

    def on_tick(self) -> None:
        """Is to be called a few times a second."""
        self._mailboxes.boxes.trim()
        self._outboxes.boxes.trim()
        self._outboxes.ask_for_missing_links()
        if not self._links.leaving:
            self._many.on_tick()
        self._watcher.judge_all()

    def release(self) -> None:
        """Let go of all messages, after the member has left."""
        self._many.release()
        for boxes in (self._mailboxes.boxes, self._outboxes.boxes):
            for key in list(boxes):
                self._step.pop(boxes, key)  # type: ignore[misc]

    # Questions, which change nothing and need no step.

    def new_peer(self, other: MemberInfo, link: Routes) -> Peer:
        """For `on_link`."""
        return Peer(self._step, other, link, other.id == self._server.own_id, self.peers)

    def is_online(self) -> bool:
        return self._server.online

    def is_linked(self, member: bytes) -> bool:
        return member in self._links.peer_of

    def link_to(self, member: bytes) -> Any:
        peer = self._links.peer_of.get(member)
        return peer and peer.link

    def way_out(self, key: str) -> tuple[Any, bool]:
        """The key's link or None, and whether a message sent now would be handed to it at once."""
        box = self._outboxes.boxes.get(key)
        return (None, False) if box is None or box.peer is None else (box.peer.link, self._outboxes.has_credit(box))

    def is_new(self, key: str) -> bool:
        return key not in self._outboxes.boxes

    def is_matching(self, operation: Operation, now: float) -> bool:
        if not isinstance(operation, Receive) or not operation.in_line:
            return False
        is_asking = operation.kind is not SOLE and self._many.taker(operation.box).is_asking(operation.box, now)
        return is_asking or self._mailboxes.is_matching(operation, now)

    def owed_by(self, owner: Hashable) -> list[OwedGradient]:
        return list(self._gradients.owed_by(owner))

    def oldest_owed_by(self, owner: Hashable) -> OwedGradient | None:
        return next(iter(self._gradients.owed_by(owner)), None)

    def unread(self) -> list[tuple[str, int]]:
        return list(self._mailboxes.unread())

    def stats(self) -> dict[str, KeyStats]:
        return self._traffic.snapshot()

    def describe(self, operation: Operation) -> Blocked:
        return self._watcher.describe(operation)

    def _on_answer(self, peer: Peer, payload: Any, message_id: int, layout: bytes | None, failure: str | None) -> None:
        number, answer, departure = self._step.next_number(), None, None
        if failure is not None:
            departure = Departure(peer.info.id, peer.info.name, failure, number)
        elif layout is not None:
            answer = Message(number, peer, message_id, NO_ANSWER, self._parse_layout(layout, payload), payload)
        self._gradients.on_answer(peer, message_id, answer, departure)
        if answer or departure:  # "no gradient" may be said before the work has begun
            self._many.dispatch.on_finished(peer, message_id)

    def _on_announcement(self, peer: Peer, key: str, granted: bool) -> None:
        if granted:
            self._outboxes.on_route(key, peer.info, peer)
        self._lookups.on_announcement(peer, key, granted, in_use=key in self._outboxes.boxes)

    def _on_abort(self, name: str, reason: str) -> None:
        if not self.aborted and not self._links.leaving:
            self._step.save(self)
            self.aborted = True
            # Passed on, so that the news spreads without a server, and arrives before our own goodbye.
            for peer in self.peers:
                peer.say(ABORT, name, reason)
            self._step.emit(Abort(f"{name!r} aborted group {self._settings.group!r}: {printable(reason)}"))
