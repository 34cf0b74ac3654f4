"""The channel in Python: the fallback where there is no C compiler, and the oracle that the C form is tested against.

    Outlet ──> Channel ══ frames ══> Channel ──> Inlet         a key has an outlet at its sender
    (credit)      ^                     │        (queue)       and an inlet at its receiver,
                  └── acks and replies ─┘                      and a link has a channel at each end

The methods need the client's lock. The exceptions are those that begin with `try_`, and `peek` and `wait`. In C each
of them does the work of its locked namesake in one piece, while nobody holds the lock, or declines and changes nothing.
Python cannot do anything in one piece, so here they always decline.
"""

import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .._memory.mapping import MEMORY
from .._memory.payload import EMPTY

# All of these are also in native.h.
MESSAGE, REPLY, ACK, CONTROL = range(4)
MAX_ACKS = 256  # in one frame
OVERHEAD_BYTES = 256  # charged for each message, so that empty ones cannot pile up without bound
TABLE_SIZE = 256  # of the keys, and of the layouts, that both ends know by number
LONGEST_NUMBERED = 4096  # a longer layout crosses with each message, so that the tables stay small
UNNUMBERED = 0xFFFF
MAX_WANTS = 3

# Kind, wants, acks, key number, layout number, key length, layout length, sequence, received, id. See docs/protocol.md.
HEADER = struct.Struct("<BBHHHIIQQQ")


class Ledger:
    """What all the channels of one member share."""

    # The runtime's word on whether a call without the lock may go ahead.
    locked = False
    driven = False  # a thread is polling the links, and would miss a frame that another had read
    patience = 0.0  # how long it may spin for a frame, in seconds

    limit = 0.0  # a message may leave while no more than this is unread on its key
    threshold = 0.0  # and no more than this on all keys together
    total = 0
    reads = 0  # the messages and replies that were read without the lock
    waits = 0  # a measure of that work, for the background thread to keep away by

    # A parsed layout has a `size`, `nbytes` and `has_cuda`. Both functions may raise `ProtocolError`.
    parse_layout: Callable[[bytes], Any]
    check_payload: Callable[[Any, Any], object]  # for one that has a device part, or not the layout's size
    on_owing: Callable[[], object]  # called when `owing` gets its first entry

    def __init__(self) -> None:
        self._number = 0
        self.urgent: deque[Callable[[], object]] = deque()  # tasks that must come before any call
        self.starved: dict[Any, None] = {}  # outlets that hold blocked messages, in the order of their turns
        self.repaid: dict[Any, None] = {}  # those of them to which credit has returned
        self.owing: dict[Any, None] = {}  # channels that may have acks to send
        self.owed: dict[Any, None] = {}  # the replies that this member has yet to give, oldest first

    def next_number(self) -> int:
        """Orders events, which may share a time. A message's number is also its id."""
        self._number += 1
        return self._number


class Counts:
    """The traffic of one key in one direction."""

    route: Any = None
    messages = bytes = wire_bytes = 0
    used = 0  # the moment of the last change

    def add(self, moment: int, route: Any, messages: int, nbytes: int, wire_bytes: int) -> None:
        self.used, self.route = moment, route or self.route
        self.messages += messages
        self.bytes += nbytes
        self.wire_bytes += wire_bytes


class Message:
    """One that has arrived. A reply that holds nothing has no layout."""

    __slots__ = ("number", "peer", "id", "wants", "layout", "payload", "is_ack_due")

    def __init__(self, number: int, peer: Any, id: int, wants: int, layout: Any, payload: Any) -> None:
        self.number = number  # in the order of arrival
        self.peer = peer
        self.id = id
        self.wants = wants  # which kind of reply, or 0
        self.layout = layout
        self.payload = payload
        self.is_ack_due = False

    @property
    def is_inline(self) -> bool:
        """Whether its payload came inside its frame."""
        return self.payload.inline is not None

    def copy_to(self, address: int, start: int, end: int) -> bool:
        """Copy bytes out of the payload, if it is inline. In C they go straight from the wire to there."""
        if (data := self.payload.inline) is None:
            return False
        MEMORY[address : address + end - start] = data[start:end]
        return True

    def tail(self, size: int) -> bytes | None:
        """Its last bytes, likewise."""
        data: bytes | None = self.payload.inline
        return None if data is None else data[max(len(data) - size, 0) :]


class Outlet:
    """The sending end of a key."""

    peer: Any = None  # the channel to its receiver
    failure: Any = None  # for the next send to raise
    admitted = 0  # how many messages have had credit
    unread = unread_bytes = 0
    used = 0

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger = ledger
        self.key = key
        self.blocked: deque[Any] = deque()  # sends that are waiting for credit
        self.counts = Counts()

    def send(self, layout: bytes, payload: Any, nbytes: int, reply: Any) -> bool:
        """Send a message now, if the key has a route and credit. `reply` is the slot for its reply, or None."""
        peer, ledger = self.peer, self.ledger
        if peer is None or self.failure is not None or self.blocked:
            return False
        if self.unread_bytes > ledger.limit or ledger.total > ledger.threshold:
            return False
        size = payload.size + (payload.device.size if payload.device else 0)
        cost = size + len(layout) + OVERHEAD_BYTES
        self.used = number = ledger.next_number()
        self.admitted += 1
        self.charge(1, cost)
        self.counts.add(number, peer.device_route if payload.device else peer.route, 1, nbytes, size)
        peer.transmit(self, number, self.admitted, cost, layout, payload, reply)
        return True

    def try_send(self, value: Any, reply: Any) -> bool:
        """`send`, for a flattened value that can go from where it lies straight into a wire."""
        return False

    def charge(self, messages: int, cost: int) -> None:
        """Negative numbers return credit."""
        self.unread += messages
        self.unread_bytes += cost
        self.ledger.total += cost


class Inlet:
    """The receiving end of a key. The n-th receive in line is entitled to the n-th message."""

    is_open = False  # its messages concern nobody but its receives
    peer: Any = None  # the channel of its only sender, on which a receive may spin
    used = 0

    def __init__(self, ledger: Ledger, key: str) -> None:
        self.ledger = ledger
        self.key = key
        self.messages: deque[Any] = deque()
        self.receives: deque[Any] = deque()
        self.counts = Counts()

    def post(self, receive: Any) -> None:
        """Put a receive at the end of the line."""
        self.used = receive.number = self.ledger.next_number()
        receive.box, receive.in_line, receive.done = self, True, len(self.receives) < len(self.messages)
        self.receives.append(receive)

    def try_post(self, receive: Any) -> bool:
        return False

    def peek(self, receive: Any, timeout: float) -> Message | None:
        """The message of a receive that is first in line, or that would be. It spins on the sender's wire for one."""
        return None

    def take(self, receive: Any, message: Message, owed: Any) -> None:
        """Consume a message. `owed` stands for the reply that it wants, if any."""
        peer, layout = message.peer, message.layout
        self.messages.remove(message)
        if receive.in_line:
            self.receives.remove(receive)
        receive.in_line, receive.done, receive.taken, receive.owed = False, True, message, owed
        if owed is not None:
            self.ledger.owed[owed] = None
        self.used = self.ledger.next_number()
        if not peer.is_self:  # else it was counted as it was sent
            route = peer.device_route if layout and layout.has_cuda else peer.route
            self.counts.add(self.used, route, 1, layout.nbytes if layout else 0, layout.size if layout else 0)
        peer.ack(message)

    def try_take(self, receive: Any, message: Message, owed: Any) -> bool:
        """`take`, for what `peek` has shown, if its ack can wait for a batch."""
        return False


class Channel:
    """One end of a link. It numbers the frames, and knows what the other end holds, has read and has to reply to."""

    is_open = True  # else it takes no notice of anything but control frames
    is_self = False
    is_hurried = False  # the other end is out of credit, and has asked for the next ack at once
    wire: Any = None  # the part of the link that C can write and read by itself, if there is one

    sent = received = 0  # the sequence numbers of the last frame each way
    held = 0  # that of the last frame which the other end is known to have
    last_data = 0  # that of the last message or reply

    def __init__(self, ledger: Ledger, link: Any) -> None:
        self.ledger = ledger
        self.link = link
        self.route, self.device_route = link.route, link.device_route
        self.acks: list[int] = []  # the ids of the messages that the program has taken since the last frame
        self.unread: dict[int, tuple[Any, int, int, int]] = {}  # ours, by id: outlet, cost, sequence and position
        self.awaited: dict[int, Any] = {}  # by id: the slots for their replies
        self.inlets: list[Any] = [None] * TABLE_SIZE  # by key number: those that have had a message from here
        self._key_numbers: dict[Any, int] = {}
        self._layout_numbers: dict[Any, int] = {}
        self._keys: list[Any] = [None] * TABLE_SIZE
        self._layouts: list[Any] = [None] * TABLE_SIZE

    def transmit(self, outlet: Any, id: int, position: int, cost: int, layout: bytes, payload: Any, reply: Any) -> None:
        """Send a message that has been charged for. Its position is among its outlet's messages, from 1."""
        self.last_data = self.sent + 1
        self.unread[id] = outlet, cost, self.last_data, position
        if reply is not None:
            reply.number, reply.peer = id, self
            self.awaited[id] = reply
        self._write(MESSAGE, 0 if reply is None else reply.wants, id, outlet.key, layout, payload)

    def reply(self, owed: Any, layout: bytes | None, payload: Any, nbytes: int) -> bool:
        """False if the message has had its reply. Without a layout it says that there is nothing to give."""
        if owed not in self.ledger.owed:
            return False
        del self.ledger.owed[owed]
        if self.is_open:
            self.last_data = self.sent + 1
            self._write(REPLY, 0, owed.id, None, layout, EMPTY if layout is None else payload)
            if layout is not None:
                route, size = (self.device_route, payload.device.size) if payload.device else (self.route, 0)
                owed.counts.add(self.ledger.next_number(), route, 1, nbytes, payload.size + size)
        return True

    def try_reply(self, owed: Any, value: Any) -> bool:
        """`reply`, as `try_send` is `send`. The value may be None."""
        return False

    def wait(self, reply: Any, timeout: float) -> None:
        """Spin on the wire until the reply has come, or until it is better to sleep."""

    def control(self, body: bytes, payload: Any) -> None:
        """Send a frame that only the core understands."""
        self._write(CONTROL, 0, 0, None, body, EMPTY if payload is None else payload)

    def ack(self, message: Message) -> None:
        """Return a message's credit, with the next frame."""
        is_due, message.is_ack_due = message.is_ack_due, False  # first, since a signal may strike in `on_owing`
        if is_due and self.is_open:
            self.acks.append(message.id)
            if len(self.acks) >= MAX_ACKS:
                self.send_acks()
            is_first = not self.ledger.owing
            self.ledger.owing[self] = None
            if is_first:
                self.ledger.on_owing()

    def send_acks(self) -> None:
        """Send a frame that is all header, for the sake of what every frame says."""
        self._write(ACK, 0, 0, None, None, EMPTY)

    def feed(self, frame: bytes, payload: Any) -> tuple[Any, ...] | None:
        """Take in a frame. Raises `ProtocolError` if it breaks the rules. Returns what is left for the core to do:

        - `(MESSAGE, key, key number, message)`, unless its inlet is open and nobody is asleep on its receive
        - `(REPLY, slot, message)`, unless the slot is plain and nobody is asleep on it
        - `(CONTROL, body)`
        """
        if len(frame) < HEADER.size:
            raise ProtocolError("a frame without a header")
        kind, wants, count, key_number, layout_number, key_size, size, sequence, held, id = HEADER.unpack_from(frame)
        key_at = HEADER.size + 8 * count
        if kind > CONTROL or wants > MAX_WANTS or count > MAX_ACKS or len(frame) != key_at + key_size + size:
            raise ProtocolError("an unknown frame")
        body = frame[key_at + key_size :]
        if not self.is_open:
            return (CONTROL, body) if kind == CONTROL else None
        if sequence <= self.received:  # it has been replayed
            return None
        if sequence != self.received + 1 or held > self.sent:
            raise ProtocolError("a frame out of sequence")
        if count:
            self._on_acks(struct.unpack_from(f"<{count}Q", frame, HEADER.size))
        self.received, self.held = sequence, max(held, self.held)
        if kind >= ACK:
            return (CONTROL, body) if kind == CONTROL else None
        layout = self._layout(layout_number, body, payload)
        message = Message(self.ledger.next_number(), self, id, wants, layout, payload)
        if kind == REPLY:
            return self._on_reply(message)
        return self._on_message(key_number, frame[key_at : key_at + key_size], message)

    def _write(self, kind: int, wants: int, id: int, key: str | None, body: bytes | None, payload: Any) -> None:
        key_number = layout_number = UNNUMBERED
        name = b""
        if key is not None and (key_number := self._key_numbers.get(key, UNNUMBERED)) == UNNUMBERED:
            key_number, name = _assign(self._key_numbers, key), key.encode(errors="surrogatepass")
        if kind != CONTROL and body and len(body) <= LONGEST_NUMBERED:
            if (layout_number := self._layout_numbers.get(body, UNNUMBERED)) == UNNUMBERED:
                layout_number = _assign(self._layout_numbers, body)
            else:
                body = None
        acks, body = self.acks, body or b""
        self.sent += 1
        sizes = len(acks), key_number, layout_number, len(name), len(body)
        frame = HEADER.pack(kind, wants, *sizes, self.sent, self.received, id) + struct.pack(f"<{len(acks)}Q", *acks)
        acks.clear()
        self.link.send(frame + name + body, payload)

    def _on_acks(self, ids: tuple[int, ...]) -> None:
        if not all(map(self.unread.__contains__, ids)):
            raise ProtocolError("an ack for a message that was not sent")
        for id in dict.fromkeys(ids):
            outlet, cost, _, _ = self.unread.pop(id)
            outlet.charge(-1, -cost)
            if outlet.blocked:
                self.ledger.repaid[outlet] = None

    def _layout(self, number: int, data: bytes, payload: Any) -> Any:
        if number >= TABLE_SIZE and number != UNNUMBERED:
            raise ProtocolError("an unknown layout")
        if number == UNNUMBERED:
            if not data:
                return None
            layout = self.ledger.parse_layout(data)
        elif data:
            layout = self._layouts[number] = self.ledger.parse_layout(data)
        elif (layout := self._layouts[number]) is None:
            raise ProtocolError("an unknown layout")
        if payload.device is not None or payload.size != layout.size:
            self.ledger.check_payload(layout, payload)
        return layout

    def _on_message(self, number: int, name: bytes, message: Message) -> tuple[Any, ...] | None:
        if number >= TABLE_SIZE or message.layout is None:
            raise ProtocolError("a message without a key or a layout")
        if name:
            try:
                self._keys[number], self.inlets[number] = name.decode(errors="surrogatepass"), None
            except UnicodeDecodeError:
                raise ProtocolError("a message without a key or a layout") from None
        elif self._keys[number] is None:
            raise ProtocolError("a message without a key or a layout")
        message.is_ack_due = True
        inlet = self.inlets[number]
        if inlet is not None and inlet.is_open:
            place = len(inlet.messages)
            receive = inlet.receives[place] if place < len(inlet.receives) else None
            if receive is None or not receive.callbacks:
                inlet.messages.append(message)
                if receive is not None:
                    receive.done = True
                return None
        return MESSAGE, self._keys[number], number, message

    def _on_reply(self, message: Message) -> tuple[Any, ...] | None:
        slot, layout = self.awaited.pop(message.id, None), message.layout
        if slot is None:
            raise ProtocolError("a reply that nobody expects")
        if layout is not None and slot.counts is not None:
            route = self.device_route if layout.has_cuda else self.route
            slot.counts.add(message.number, route, 1, layout.nbytes, layout.size)
        if not slot.is_plain or slot.done or slot.callbacks:
            return REPLY, slot, message
        slot.message, slot.is_settled, slot.done = message, True, True
        return None


def _assign(numbers: dict[Any, int], name: str | bytes) -> int:
    """A full table starts afresh. The other end needs no word of that, since it overwrites what a frame defines."""
    if len(numbers) == TABLE_SIZE:
        numbers.clear()
    numbers[name] = len(numbers)
    return len(numbers) - 1
