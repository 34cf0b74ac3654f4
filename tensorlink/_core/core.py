"""One member's core: calls, frames and notices go in, and effects come out.

Every method that changes anything is run through `Core.step`, as in `core.step(now, Core.abort, (reason,))`, and the
caller then carries out `core.effects`. What changes with every message is the channel's, and the core sees only the
messages that have to wait or that somebody is asleep on. Layouts and payloads pass through, and only sizes are read.
"""

from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from tensorlink_server.wire.protocol import SHARED, SOLE, ControlMessage, MemberInfo, Wait

from .._base.errors import KeyConflict, TensorlinkError
from .._base.stats import KeyStats
from .._channel import MESSAGE, REPLY, Ledger, Message
from .closing import Farewell, Flush
from .credit import Credit
from .departures import Departure, Departures
from .endings import Endings
from .frames import FOR_HAND, FOR_REQUEST, NO_REPLY, REFUSED, parse_control
from .links import Links
from .lookups import Lookups
from .mailboxes import Mailboxes, Receive
from .many import OneToMany
from .many.publications import Value
from .many.teams import Round, Team
from .news import News
from .operation import Blocked, Operation
from .outboxes import Outboxes
from .peer import Peer
from .replies import Owed, Replies
from .reporting import Reporting
from .sends import Send, Slot
from .server import Question, Server
from .services import Services
from .step import Step
from .watcher import Watcher

if TYPE_CHECKING:
    from .._base.settings import Settings

R = TypeVar("R")


class Core:
    _closing: Flush | Farewell | None = None

    def __init__(self, settings: "Settings", server_address: str, ledger: Ledger) -> None:
        self._step = step = Step(ledger)
        self.effects = step.effects
        self.joined = Operation()  # completes when the server has first admitted or refused us
        self._settings = settings
        self._ledger = ledger
        self._departures = Departures(step, settings.elastic)
        self._server = Server(step, server_address, self._departures)
        self._lookups = Lookups(step, self._server)
        self._outboxes = Outboxes(step, Credit(step, settings), self._departures, self._lookups)
        self._mailboxes = Mailboxes(step, self._server, self._departures)
        boxes = self._outboxes, self._mailboxes
        self._replies = Replies(step, *boxes)
        self._watcher = Watcher(step, self._server, *boxes, self._replies)
        self._many = OneToMany(step, self._server, self._lookups, *boxes, self._replies)
        self._services = Services(step, self._server, *boxes, self._replies)
        self.served = self._services.served
        self._links = Links(step, settings.name, self._departures, *boxes, self._replies, self._many, self._watcher)
        self.peers, self.outboxes, self.mailboxes = self._links.peers, self._outboxes.boxes, self._mailboxes.boxes
        self._endings = Endings(step, settings.group, settings.name, self._links, self._new_flush)
        keys = *boxes, self._replies, self._many, self._services, self._lookups
        self._news = News(step, self._server, self._departures, self._links, self._endings, self._watcher, *keys)
        self._reporting = Reporting(self._server, *boxes, self._many, self.peers)

    def step(self, now: float, action: Callable[..., R], arguments: tuple[Any, ...] = ()) -> R:
        """Run one of the methods below. After any error but `ProtocolError` and `KeyConflict`, the core is unusable."""
        self._step.now = now
        result = action(self, *arguments)
        if self._closing is not None and not self._closing.done:
            self._closing.advance(self._step)
        return result

    # The program's calls.

    def send(self, key: str, wants: int, layout: bytes, payload: Any, nbytes: int) -> tuple[Send | None, Slot | None]:
        """The send, unless the message has left at once, and the slot for its reply."""
        if key in self.served and wants != FOR_REQUEST:
            raise self._services.conflict(key)
        box = self.outboxes.get(key)
        if box is None or box.peer is None:
            if self._many.is_published(key):
                raise KeyConflict(f"cannot send on {key!r}, because it is published: a key is never also a mailbox")
            box = self._outboxes.open(key)
        slot = Slot(box, wants) if wants else None
        has_left = box.send(layout, payload, nbytes, slot)
        send = None if has_left else self._outboxes.submit(box, layout, payload, nbytes, slot)
        if slot is not None and wants == FOR_HAND and (send is None or send.error is None):
            self._replies.expect_by_hand(slot)
        return send, slot

    def cancel_send(self, send: Send) -> None:
        if not send.outlived and self._outboxes.cancel(send):
            self._replies.stop_expecting(send)

    def discard(self, key: str) -> int:
        sends = self._outboxes.discard(key)
        for send in sends:
            self._replies.on_discarded(send)
        return len(sends)

    def claim(self, key: str) -> Operation | None:
        return self._many.publications.claim(key)

    def publish(self, key: str, value: Value) -> Operation | None:
        return self._many.publications.publish(key, value)

    def join_team(self, label: str, key: str, ranks: tuple[int, ...], place: int) -> Team:
        return self._many.teams.join(label, key, ranks, place)

    def vote(self, team: Team, vote: bytes, value: Value | None = None) -> Round:
        """With a value, the round is to publish it."""
        if value is not None:
            return self._many.publications.propose(team, vote, value)
        self._many.teams.arrive(round := Round(team, self._step.next_number(), vote))
        return round

    def withdraw_vote(self, round: Round) -> None:
        self._many.teams.withdraw(round)

    def make_expendable(self, keys: tuple[str, ...]) -> None:
        self._outboxes.losses.expendable.update(keys)

    def receive(self, receive: Receive) -> None:
        self._mailboxes.post(receive)
        if receive.kind is not SOLE and receive.in_line:
            self._many.taker(receive.box).on_receive(receive)

    def settle(self, receive: Receive) -> None:
        """Let a reader whose time is up have a version that has come, even if there may be a newer one."""
        self._many.subscriptions.settle(receive.box)

    def reconsider(self, receive: Receive, rejected: Message | None = None) -> None:
        if receive.in_line:
            self._many.subscriptions.reconsider(receive, rejected)

    def abandon(self, receive: Receive) -> None:
        """End a receive at any point, so that it has consumed nothing."""
        self.put_back(receive)
        if receive.in_line:
            self._mailboxes.fail(receive, TensorlinkError(f"the receive on {receive.key!r} was cancelled"))
            if receive.kind is not SOLE:
                self._many.taker(receive.box).on_given_up(receive)

    def take(self, receive: Receive, message: Message, owed: Owed | None) -> None:
        """Consume the message that `receive.peek()` shows."""
        peer = message.peer
        if receive.will_ack:
            self._many.acks.hold(receive, message, owed)
        receive.box.take(receive, message, owed)
        # A large message's ack does not wait for a batch, because the frame that carries it also returns lent blocks.
        if peer.acks and (peer.is_hurried or not message.is_inline):
            peer.is_hurried = False
            self._step.later(0, peer.flush_acks)
        self._watcher.unwatch(receive)  # now, since it holds the payload
        if receive.kind is not SOLE:
            self._many.taker(receive.box).on_taken(receive, message)

    def put_back(self, receive: Receive) -> None:
        """Undo `take`, for a value that did not reach the program."""
        message, owed, receive.owed = receive.taken, receive.owed, None
        if message is None:
            return
        if receive.will_ack:
            self._many.acks.put_back(receive, message)
        self._mailboxes.put_back(receive, message)
        if receive.kind is not SOLE:
            self._many.taker(receive.box).on_given_up(receive)
        if owed in self._ledger.owed:
            del self._ledger.owed[owed]
        elif owed is not None:
            message.wants = NO_REPLY  # it has had its reply

    def put_back_error(self, receive: Receive) -> None:
        """Leave to the key's next receive a `PeerLost` that was collected, but did not reach the program."""
        self._mailboxes.put_back_error(receive)

    def ack(self, owner: Hashable, key: str) -> int:
        return self._many.acks.ack(owner, key)

    def serve(self, key: str, is_served: bool) -> None:
        self._services.serve(key, is_served)

    def refuse(self, receive: Receive, message: Message) -> None:
        """Drop a message that came to a served key, and is no request. The refusal stands for its reply."""
        if message.peer.is_open:
            message.peer.say(REFUSED, message.id)  # ahead of its ack
        self.take(receive, message, None)

    def reply(self, owed: Owed, layout: bytes | None, payload: Any, nbytes: int) -> bool:
        """False if there has been a reply before."""
        return owed.peer.reply(owed, layout, payload, nbytes)

    def decline(self, owed: Owed, failure: str | None = None) -> None:
        self._replies.decline(owed, failure)

    def on_value_dropped(self, owed: Owed) -> None:
        self._replies.on_value_dropped(owed)

    def on_token_dropped(self, slot: Slot) -> None:
        self._replies.on_token_dropped(slot)

    def ask(self, message: ControlMessage, patient: bool = True, blocked: Blocked | None = None) -> Question:
        self._lookups.tell_batch()  # so that a barrier does not overtake it
        return self._server.ask(message, patient, blocked)

    def withdraw(self, question: Question) -> None:
        self._server.withdraw(question)

    def forget(self, question: Question) -> None:
        self._server.forget(question)

    def abort(self, reason: str) -> Question:
        question = self.ask(("abort", reason), patient=False)
        self._endings.on_abort(self._settings.name, reason)
        return question

    def flush(self, is_failing: bool = False) -> Flush:
        if not is_failing:  # else the senders of dropped values had better hear of the failure
            self._replies.decline_dropped()
        self._outboxes.lift_limit()
        self._closing = flush = self._new_flush()
        flush.begin(self._step)
        return flush

    def leave(self, cause: str | None) -> Farewell:
        question = self.ask(("leave", cause), patient=False)
        if self._endings.has_ended:  # the server has forgotten us, and will not answer
            self._server.on_answer(question.number, None)
        self._links.leave(cause)
        self._closing = farewell = Farewell(question, self.peers)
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
        """Bring the server's view of us up to date. These are our long waits, with the times at which they began."""
        self._reporting.report(self._step.now, waits)

    # News from the links, the server and the clock.

    def on_link(self, peer: Peer) -> None:
        self._links.on_link(peer)

    def on_frame(self, peer: Peer, frame: bytes, payload: Any) -> None:
        """Raises `ProtocolError` for a frame that breaks the rules."""
        rest = peer.feed(frame, payload)
        if self._ledger.starved and peer.is_open:
            self._outboxes.feed_starved()
        if rest is None:
            return
        if rest[0] == MESSAGE:
            if (box := self._mailboxes.deliver(*rest[1:])).kind is SHARED:
                self._many.workers.on_message(peer, box)
        elif rest[0] == REPLY:
            _, slot, message = rest
            self._replies.settle(slot, message, None)
            if message.layout is not None:  # "no gradient" may be said before the work has begun
                self._many.dispatch.on_answered(peer, slot)
        else:
            self._news.on_control(peer, *parse_control(rest[1]), payload)

    def on_link_broken(self, peer: Peer, cause: str) -> None:
        if peer.departure is None:
            self._links.on_lost(peer, Departure(peer.info.id, peer.info.name, cause, self._step.next_number()))

    def on_unreachable(self, other: MemberInfo, cause: str) -> None:
        self._links.on_unreachable(other, cause)

    def on_server_found(self, own: MemberInfo) -> None:
        self._server.join(own, self._settings)
        self._news.on_server_found()

    def on_join_answered(self) -> None:
        self.joined.complete(self._step)

    def on_server_lost(self) -> None:
        self._server.on_lost()
        self._watcher.judge_all()

    def on_notice(self, notice: ControlMessage) -> None:
        """Raises `ProtocolError` for one that makes no sense."""
        self._news.on_notice(notice)

    def on_put_out(self) -> None:
        self._endings.on_put_out()

    def on_timer(self, action: Callable[[], None]) -> None:
        action()

    def send_acks(self) -> None:
        """Is to be called soon after the ledger's `on_owing`."""
        for peer in self._ledger.owing:
            peer.flush_acks()
        self._ledger.owing.clear()

    def on_tick(self) -> None:
        """Is to be called a few times a second."""
        self.send_acks()  # a signal may have cut `on_owing` short
        self._mailboxes.boxes.trim()
        self._outboxes.boxes.trim()
        self._outboxes.ask_for_missing_links()
        if not self._links.leaving:
            self._many.on_tick()
        self._watcher.judge_all()
        if isinstance(self._closing, Flush) and not self._closing.done:
            self._closing.review(self._step)

    def release(self) -> None:
        """Let go of all messages, after the member has left."""
        self._reporting.freeze()
        self._many.release()
        for box in self.mailboxes.values():  # the channels' tables hold them too
            box.messages.clear()
        self.mailboxes.clear()
        self.outboxes.clear()

    # Queries, which change nothing and need no step.

    def new_peer(self, other: MemberInfo, link: Any) -> Peer:
        """For `on_link`."""
        return Peer(self._ledger, link, other, other.id == self._server.own_id)

    def is_online(self) -> bool:
        return self._server.online

    def is_linked(self, member: bytes) -> bool:
        return member in self._links.peer_of

    def link_to(self, member: bytes) -> Any:
        peer = self._links.peer_of.get(member)
        return peer and peer.link

    def has_key(self, key: str) -> bool:
        """Whether we receive on it or publish it. Needs no lock."""
        return key in self.mailboxes or key in self._many.publications.by_key

    def newest_part(self, key: str) -> tuple[int, Any] | None:
        """The last that we have published on the key, and its ticket."""
        return self._many.holdings.newest(key)

    def departures(self) -> Collection[Departure]:
        """A live view of every death in the group, and of the clean exits of our counterparts."""
        return self._departures.all()

    def stamp(self) -> int:
        return self._server.stamp or 0

    def way_out(self, key: str) -> tuple[Any, bool]:
        """The key's link or None, and whether a message sent now would be handed to it at once."""
        box = self._outboxes.boxes.get(key)
        return (None, False) if box is None or box.peer is None else (box.peer.link, self._outboxes.has_credit(box))

    def is_matching(self, operation: Operation, now: float) -> bool:
        if not isinstance(operation, Receive) or not operation.in_line:
            return False
        is_asking = operation.kind is not SOLE and self._many.taker(operation.box).is_asking(operation.box, now)
        return is_asking or self._mailboxes.is_matching(operation, now)

    def oldest_owed_by(self, owner: Hashable) -> Owed | None:
        return next(self._replies.owed_by(owner), None)

    def unread(self) -> list[tuple[str, int]]:
        return [each for each in self._mailboxes.unread() if each[0] not in self._outboxes.losses.expendable]

    def stats(self) -> dict[str, KeyStats]:
        return self._reporting.stats()

    def describe(self, operation: Operation) -> Blocked:
        return self._watcher.describe(operation)

    def _new_flush(self) -> Flush:
        for box in [each for each in self._outboxes.unrouted if each.key in self._outboxes.losses.expendable]:
            self.discard(box.key)
        return Flush(self._settings.name, self._step.now, self._outboxes, self._many, self.peers)
