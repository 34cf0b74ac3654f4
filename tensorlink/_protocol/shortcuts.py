"""The fast path: a message that expects no gradient, on a key that is in steady use, with nothing else going on.

Each method does what a step of `Core` would, in a third of the time, or declines and changes nothing. It is not run
through `Core.step`, so it keeps the old values itself, and restores them if an exception cuts it short. The simulation
takes both paths at random.
"""

from collections.abc import Callable
from typing import Any

from tensorlink_server.wire.protocol import SOLE

from .frames import MESSAGE, NO_ANSWER, Frame
from .mailboxes import Mailbox, Mailboxes, Message, Receive
from .outboxes import Outboxes
from .peer import MAX_UNSENT_RECEIPTS, Peer
from .recent import Traffic, size_on_wire
from .sends import OVERHEAD_BYTES
from .step import Step


class Shortcuts:
    def __init__(
        self,
        step: Step,
        outboxes: Outboxes,
        mailboxes: Mailboxes,
        traffic: Traffic,
        parse_layout: Callable[[bytes, Any], Any],
    ) -> None:
        self._step = step
        self._outboxes = outboxes
        self._credit = outboxes.credit
        self._mailboxes = mailboxes
        self._counts = traffic.by_key
        self._parse_layout = parse_layout

    def steady_peer(self, key: str) -> Peer | None:
        """The key's receiver, if a message could leave for it now."""
        box, credit = self._outboxes.boxes.get(key), self._credit
        if not box or box.blocked or box.failure or box.needs_lookup or box.unread_bytes > credit.limit:
            return None
        return box.peer if key in self._counts and credit.total <= credit.threshold else None

    def frame_for(self, peer: Peer, key: str, layout: bytes) -> Frame:
        """The caller sends it, and only then calls `sent`, so that the receiver does not wait for the books."""
        return MESSAGE, (*peer.receipts,), key, self._step.next_number(), NO_ANSWER, layout

    def sent(self, peer: Peer, frame: Frame, size: int, nbytes: int, device: Any = None) -> None:
        _, receipts, key, number, _, layout = frame
        size += device.size if device else 0
        boxes, counts, cost = self._outboxes.boxes, self._counts[key], size + len(layout) + OVERHEAD_BYTES
        box, credit = boxes[key], self._credit
        boxes.move_to_end(key)
        self._counts.move_to_end(key)
        before = peer.sent, box.unread, box.unread_bytes, credit.total
        counted = counts.route, counts.messages, counts.bytes, counts.wire_bytes
        try:
            peer.sent += 1
            peer.unread[number] = box, cost, peer.sent
            peer.receipts.clear()
            box.unread += 1
            box.unread_bytes += cost
            credit.total += cost
            counts.route = peer.link.device_route if device else peer.link.route
            counts.messages += 1
            counts.bytes += nbytes
            counts.wire_bytes += size
        except BaseException:
            peer.sent, box.unread, box.unread_bytes, credit.total = before
            counts.route, counts.messages, counts.bytes, counts.wire_bytes = counted
            peer.receipts[:] = receipts
            peer.unread.pop(number, None)
            raise

    def deliver(self, peer: Peer, frame: Any, payload: Any) -> Message | None:
        """Queue a message from the key's usual sender, with one receipt at most, while no receive is in line."""
        if type(frame) is not tuple or len(frame) != 6:
            return None
        kind, receipts, key, message_id, wants, layout = frame
        if kind is not MESSAGE or wants is not NO_ANSWER or type(message_id) is not int or type(layout) is not bytes:
            return None
        box = self._mailboxes.boxes.get(key) if type(key) is str else None
        if not box or not box.is_steady():
            return None
        if peer.leaving or peer.info.id not in box.senders or type(receipts) is not tuple or len(receipts) > 1:
            return None
        read = peer.unread.get(receipts[0]) if receipts and type(receipts[0]) is int else None
        outbox, cost, _ = read or (None, 0, 0)
        if receipts and (not outbox or self._outboxes.starved):
            return None
        parsed = self._parse_layout(layout, payload)
        message = Message(self._step.next_number(), peer, message_id, NO_ANSWER, parsed, payload, True)
        before = peer.received, self._mailboxes.last_sender, self._credit.total
        credit = outbox and (outbox.unread, outbox.unread_bytes)
        try:
            if outbox:
                del peer.unread[receipts[0]]
                outbox.unread -= 1
                outbox.unread_bytes -= cost
                self._credit.total -= cost
            peer.received += 1
            self._mailboxes.last_sender = peer
            box.messages.append(message)
            return message
        except BaseException:
            peer.received, self._mailboxes.last_sender, self._credit.total = before
            if read and outbox and credit:
                peer.unread[receipts[0]] = read
                outbox.unread, outbox.unread_bytes = credit
            if message in box.messages:
                box.messages.pop()
            raise

    def steady_mailbox(self, receive: Receive) -> Mailbox | None:
        """The mailbox in which a receive may look for a moment, before it takes its place in line."""
        box = self._mailboxes.boxes.get(receive.key)
        receive.since = self._step.next_number()
        is_steady = box and box.senders and box.asked and not box.receives and box.kind is receive.kind is SOLE
        return box if is_steady else None

    def take(self, receive: Receive) -> Message | None:
        """Consume the next message, if its receipt can join a batch. For a large one, follow with `Core.hurry`."""
        key, boxes = receive.key, self._mailboxes.boxes
        box, counts = boxes.get(key), self._counts.get(key)
        message = box.messages[0] if box and box.messages and not box.receives else None
        if not box or not counts or type(message) is not Message or message.wants or not message.receipt_due:
            return None
        peer = message.peer
        receipts = len(peer.receipts)
        if not peer.batching or peer.is_short_of_credit or receipts + 1 >= MAX_UNSENT_RECEIPTS:
            return None
        if peer.is_self:
            return None
        boxes.move_to_end(key)
        self._counts.move_to_end(key)
        receive.number, receive.box, receive.done = self._step.next_number(), box, True
        before = counts.route, counts.messages, counts.bytes, counts.wire_bytes
        try:
            receive.taken = message
            box.messages.popleft()
            message.receipt_due = False
            peer.receipts.append(message.id)
            counts.route = peer.link.device_route if message.layout.has_cuda else peer.link.route
            counts.messages += 1
            counts.bytes += message.layout.nbytes
            counts.wire_bytes += size_on_wire(message.payload) if message.layout.has_cuda else message.payload.size
            return message
        except BaseException:
            counts.route, counts.messages, counts.bytes, counts.wire_bytes = before
            del peer.receipts[receipts:]
            message.receipt_due, receive.taken = True, None
            if not box.messages or box.messages[0] is not message:
                box.messages.appendleft(message)
            raise
