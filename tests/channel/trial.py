"""The steps of random programs, which the C channel and its twin take side by side.

The C form has a real ring. Where it does something without the lock, the twin does the same with its locked namesake.
Where it declines, the twin does nothing, so that any change shows.
"""

import itertools
import random
from collections import deque
from functools import partial

from tensorlink._base.limits import MAX_RING_BYTES
from tensorlink._channel import twin
from tensorlink._channel.twin import HEADER, LONGEST_NUMBERED, MAX_ACKS, TABLE_SIZE, UNNUMBERED
from tensorlink._memory.payload import Payload
from tensorlink_server.wire.protocol import ProtocolError

from .parts import End, Record, capacity, captured, contents, flattened, packed, read_all, unpacked

KEYS = ["k", "k", "k", "l", "\u00fc\udc80"]
TAGS = [b""] * 8 + [b"cuda", bytes(LONGEST_NUMBERED - 2), bytes(LONGEST_NUMBERED)]
SIZES = [(4,)] * 12 + [(), (1, 70, 3), (1, 70, 3), (3000,), (MAX_RING_BYTES,), (MAX_RING_BYTES + 1,)]
FIELDS = {
    "Ledger": "total starved repaid owing owed",
    "Channel": "sent received held last_data acks unread awaited inlets _keys _layouts _key_numbers _layout_numbers",
    "Outlet": "admitted unread unread_bytes used counts",
    "Inlet": "used messages receives counts",
    "Record": "number box in_line done taken owed peer message is_settled counts",
    "Counts": "route messages bytes wire_bytes used",
    "Message": "number peer id wants layout is_ack_due",
}
NAMED_BY = {"Outlet": "key", "Inlet": "key", "Record": "name", "Layout": "data", "Channel": "route"}


def fields(thing):
    return {name: shown(getattr(thing, name)) for name in FIELDS[type(thing).__name__].split()}


def shown(thing):
    """Plain data, which is the same for both forms."""
    kind = type(thing).__name__
    if kind in ("list", "tuple", "deque"):
        return [each if each is None else shown(each) for each in thing]
    if kind == "dict":
        return shown(list(thing.items()))
    if kind in NAMED_BY:
        return kind, getattr(thing, NAMED_BY[kind])
    if kind == "Message":
        return fields(thing), thing.layout and contents(thing)
    if isinstance(thing, Payload):
        return thing.size, thing.inline, thing.device
    return fields(thing) if kind == "Counts" else thing


def state(end):
    things = [end.ledger, end.channel, *end.outlets.values(), *end.inlets.values(), *end.records[-12:]]
    return end.times_owing, [fields(each) for each in things]


def outcome(call, *arguments):
    try:
        return shown(call(*arguments))
    except ProtocolError as error:
        return "refused", str(error)


def record(end, **values):
    end.records.append(Record(len(end.records), **values))
    return end.records[-1]


def slot(end, choice):
    """None for half of all choices from 0 to 11."""
    counts = end.form.Counts() if choice % 2 else None
    return record(end, wants=1 + choice % 3, is_plain=choice != 5, counts=counts) if choice < 6 else None


def receive_for(end, inlet):
    return inlet.receives[0] if inlet.receives else record(end)


def owed_for(end, message):
    return record(end, id=message.id, counts=end.form.Counts()) if message.wants else None


def take(end, key, place=0):
    inlet = end.inlet(key)
    if place < len(inlet.messages):
        receive = inlet.receives[place] if place < len(inlet.receives) else record(end)
        return inlet.take(receive, message := inlet.messages[place], owed_for(end, message))
    return None


def send(end, key, value, choice=11, **how):
    return end.outlet(key).send(value.layout, captured(value, **how), value.nbytes, slot(end, choice))


def reply(end, owed, value):
    if value is None:
        return end.channel.reply(owed, None, None, 0)
    return end.channel.reply(owed, value.layout, captured(value), value.nbytes)


def mutated(frame, rng):
    way = rng.choice([0, 1, 2, 3, 3, 3, 4, 4, 5])
    if way == 0:
        return frame[: rng.randrange(len(frame))]
    if way == 1:
        at = rng.randrange(len(frame))
        return frame[:at] + bytes([frame[at] ^ 1 << rng.randrange(8)]) + frame[at + 1 :]
    header, rest = list(HEADER.unpack_from(frame)), frame[HEADER.size :]
    if way == 2:  # another ack, perhaps a repeated one
        header[2], rest = header[2] + 1, (rest[:8] if header[2] else rng.randrange(20).to_bytes(8, "little")) + rest
    elif way == 3:
        header[rng.choice([3, 3, 4])] = rng.choice([0, 1, TABLE_SIZE - 1, TABLE_SIZE, UNNUMBERED])
    elif way == 4:
        header[0], header[9] = rng.choice([0, 1, 1, 1, 1, 2, 3, 4]), header[9] + rng.randrange(2)  # the kind and the id
    else:
        at = rng.choice([1, 7, 8])
        header[at] = abs(header[at] + rng.choice([-1, 1, 2, 3]))
    return HEADER.pack(*header) + rest


class Trial:
    """Both forms in the same place, and a far end that gives them the same frames. A step takes a `Random`."""

    def __init__(self, rings, tally):
        self.c, self.py, self.far = End(rings.second), End(form=twin), End(form=twin)
        for end in (self.c, self.py, self.far):
            end.records = []
        self.c.ledger.patience = 1e-6
        self.rings, self.tally, self.room = rings, tally, capacity()
        self.keys, self.tags = KEYS, TAGS
        self.coming = deque()  # frames and payloads from the far end that have not been read
        self.in_ring = 0  # how many of them
        self.last = None

    def both(self, call, *arguments):
        result = outcome(call, self.c, *arguments)
        assert result == outcome(call, self.py, *arguments)
        return result

    def settle(self):
        """Compare the frames that have left, and carry on those of both directions."""
        written = unpacked(read_all(self.rings.first)) if self.rings.first.has_data() else []
        assert shown([*written, *self.c.link.sent]) == shown(self.py.link.sent)
        self.c.link.sent.clear()
        while self.py.link.sent:
            outcome(self.far.feed, *self.py.link.sent.popleft())
        while self.far.link.sent:
            self.coming.append(self.far.link.sent.popleft())

    def run(self, name, seed):
        getattr(self, name)(random.Random(seed))
        self.settle()
        assert state(self.c) == state(self.py)

    def value(self, rng):
        buffers = [rng.choice([bytes, bytearray])(rng.randbytes(size)) for size in rng.choice(SIZES)]
        return flattened(*buffers, tag=rng.choice(self.tags))

    def key(self, rng):
        key = rng.choice(self.keys)
        self.both(lambda end: (end.outlet(key), end.inlet(key)))
        return key

    # With the lock.

    def send(self, rng):
        value = self.value(rng)
        how = rng.choice([{}, {}, {"is_lent": True}, {"on_device": value.host_size // 2}])
        self.both(partial(send, **how), self.key(rng), value, rng.randrange(12))

    def transmit(self, rng):
        def transmit(end):
            end.outlet(key).charge(1, cost)
            number = end.ledger.next_number()
            return end.channel.transmit(end.outlet(key), number, 7, cost, layout, captured(value), slot(end, choice))

        key, value, cost, choice = self.key(rng), self.value(rng), rng.randrange(1000), rng.randrange(12)
        layout = value.layout if rng.random() < 0.95 else b""
        self.both(transmit)

    def post(self, rng):
        key, callbacks = self.key(rng), rng.choice([(), (), (print,)])
        self.both(lambda end: end.inlet(key).post(record(end, callbacks=callbacks)))

    def take(self, rng):
        self.both(take, self.key(rng), rng.choice([0, 0, 1]))

    def reply(self, rng):
        if (name := self.owed(rng)) is not None:
            value = rng.choice([None, self.value(rng)])
            self.both(lambda end: reply(end, end.records[name], value))

    def owed(self, rng):
        """Perhaps one that has been given."""
        given = [each for each in self.py.records[-12:] if each.id]
        choices = list(self.py.ledger.owed) * 3 + given[-1:]
        return rng.choice(choices).name if choices else None

    def ack(self, rng):
        key = self.key(rng)
        self.both(lambda end: [end.channel.ack(message) for message in end.inlet(key).messages])

    def control(self, rng):
        body, payload = rng.randbytes(rng.randrange(9)), rng.choice([None, captured(self.value(rng))])
        self.both(lambda end: end.channel.control(body, payload))

    def send_acks(self, _):
        self.both(lambda end: (end.channel.send_acks(), end.ledger.owing.clear(), end.ledger.repaid.clear()))

    def feed(self, rng):
        for _ in range(min(len(self.coming), rng.choice([1, 9]))):
            frame, payload = self.last = self.coming.popleft()
            if self.in_ring:  # it must still be there, whole
                self.in_ring -= 1
                self.c.wire.readinto(buffer := memoryview(bytearray(len(data := packed(frame, payload.inline)))))
                assert buffer == data
            result = self.both(End.feed, frame, payload)
            self.tally[result[1] if result and result[0] == "refused" else "fed"] += 1

    # Without it.

    def attempt(self, name, rng, call):
        """The result of a call of the C form, perhaps while something stands in its way."""
        ledger, ring = self.c.ledger, self.c.wire
        writes, reads = name in ("try_send", "try_reply"), name in ("peek", "wait")
        obstacle = rng.choice([None] * 8 + ["locked", "urgent", "link", "driven", "full"])
        queue = ring.before_writing if writes else ring.before_reading
        ledger.locked, ledger.driven, before = obstacle == "locked", obstacle == "driven", self.c.channel.received
        ledger.urgent.extend([print] * (obstacle == "urgent"))
        queue.extend([[print]] * (obstacle == "link"))
        filled = ring.write(bytes(self.room - rng.randrange(HEADER.size))) if obstacle == "full" and writes else 0
        result = call()
        if obstacle in ("locked", "urgent") or (writes and obstacle in ("link", "full")):
            assert not result
        if obstacle in ("locked", "urgent", "link", "driven") or not reads:
            assert self.c.channel.received == before
        if filled:
            assert len(read_all(self.rings.first)) == filled
        assert not self.c.link.sent
        ledger.locked = ledger.driven = False
        ledger.urgent.clear()
        queue.clear()
        self.tally[name, bool(result) or self.c.channel.received > before] += 1
        return result

    def try_send(self, rng):
        key, value, choice = self.key(rng), self.value(rng), rng.randrange(12)
        ours, theirs = slot(self.c, choice), slot(self.py, choice)
        if self.attempt("try_send", rng, lambda: self.c.outlet(key).try_send(value, ours)):
            assert self.py.outlet(key).send(value.layout, captured(value), value.nbytes, theirs)

    def try_reply(self, rng):
        if (name := self.owed(rng)) is not None:
            value = rng.choice([None, self.value(rng)])
            if self.attempt("try_reply", rng, lambda: self.c.channel.try_reply(self.c.records[name], value)):
                assert reply(self.py, self.py.records[name], value)

    def try_post(self, rng):
        key, ours, theirs = self.key(rng), record(self.c), record(self.py)
        if self.attempt("try_post", rng, lambda: self.c.inlet(key).try_post(ours)):
            assert self.py.inlet(key).is_open
            self.py.inlet(key).post(theirs)

    def try_take(self, rng):
        key = self.key(rng)
        inlet, other = self.c.inlet(key), self.py.inlet(key)
        if inlet.messages:
            at, is_new = rng.choice([0, 0, 0, -1]), rng.random() < 0.2
            ours, theirs = [
                (record(end) if is_new else receive_for(end, box), box.messages[at], owed_for(end, box.messages[at]))
                for end, box in ((self.c, inlet), (self.py, other))
            ]
            if self.attempt("try_take", rng, lambda: inlet.try_take(*ours)):
                assert other.is_open and theirs[1] is other.messages[0] and theirs[1].payload.inline is not None
                assert not self.py.channel.is_hurried and (not other.receives or theirs[0] is other.receives[0])
                other.take(*theirs)

    def peek(self, rng):
        key = self.key(rng)
        ours, _ = receive_for(self.c, self.c.inlet(key)), receive_for(self.py, self.py.inlet(key))
        message = self.read("peek", rng, lambda: self.c.inlet(key).peek(ours, 1.0))
        if message is not None:
            assert shown(message) == shown(self.py.inlet(key).messages[0])

    def wait(self, rng):
        if slots := list(self.c.channel.awaited.values()):
            assert self.read("wait", rng, partial(self.c.channel.wait, rng.choice(slots), 1.0)) is None

    def read(self, name, rng, call):
        """Each frame that it reads must be one that leaves nothing for the core."""
        for frame, payload in itertools.islice(self.coming, self.in_ring, None):
            if payload.inline is None or payload.device or len(data := packed(frame, payload.inline)) > self.room // 2:
                break
            if not self.rings.first.write(data):
                break
            self.in_ring += 1
        result = self.attempt(name, rng, call)
        for _ in range(self.c.channel.received - self.py.channel.received):
            self.last, self.in_ring = self.coming.popleft(), self.in_ring - 1
            assert self.py.channel.feed(*self.last) is None
            assert not (self.py.ledger.starved and HEADER.unpack_from(self.last[0])[2])  # the core hands credit on
        return result

    # The far end, the way from there, and the core.

    def far_send(self, rng):
        for _ in range(rng.choice([1, 3])):
            value = self.value(rng)
            how = rng.choice([{}] * 10 + [{"is_lent": True}, {"on_device": value.host_size // 2}])
            send(self.far, rng.choice(self.keys), value, rng.randrange(12), **how)

    def far_answer(self, rng):
        for key, inlet in self.far.inlets.items():
            while inlet.messages:
                take(self.far, key)
        for owed in list(self.far.ledger.owed):
            reply(self.far, owed, rng.choice([None, self.value(rng), self.value(rng)]))
        if rng.random() < 0.4:
            rng.choice([self.far.channel.send_acks] * 2 + [partial(self.far.channel.control, b"body", None)])()

    def tamper(self, rng):
        rng.choice([self.far_send, self.far_answer])(rng)
        self.settle()
        if (rest := len(self.coming) - self.in_ring) and len(self.coming[-1][0]) >= HEADER.size:
            frame, payload = self.coming[-1]
            forgeries = [(mutated(frame, rng), payload)] * 6 + [(frame, captured(self.value(rng)))]
            self.coming.insert(len(self.coming) - rng.choice([1, 1, 1, rest]), rng.choice(forgeries))
        if self.last and rng.random() < 0.3:
            self.coming.append(self.last)

    def change(self, rng):
        def change(end):
            outlet, ledger = end.outlet(key), end.ledger
            for each in end.outlets.values():
                each.peer, each.failure = end.channel, None
                each.blocked.clear()
            ledger.starved.clear()
            if what == "blocked":
                outlet.blocked.append(None)
                ledger.starved[outlet] = None
            outlet.peer, outlet.failure = None if what == "unrouted" else end.channel, what == "failed" or None
            ledger.limit = outlet.unread_bytes - slack if what == "limit" else float("inf")
            ledger.threshold = ledger.total - slack if what == "threshold" else float("inf")
            end.inlet(key).is_open, end.channel.is_hurried = what != "shut", what == "hurried"
            end.channel.is_open, end.channel.is_self = what != "closed", what == "self"
            for each in end.channel.awaited.values():
                each.callbacks = (print,) * (what == "asleep")

        ways = ["blocked", "unrouted", "failed", "limit", "threshold", "shut", "hurried", "closed", "self", "asleep"]
        key, what, slack = self.key(rng), rng.choice(ways), rng.randrange(2)
        self.both(change)
        for step in rng.choices(STEPS[2:], k=3):
            self.run(step, rng.random())
        what = None
        self.both(change)

    def crowd(self, count):
        """Each with a key and a layout of its own."""
        self.keys = [f"key {number}" for number in (0, 1, TABLE_SIZE - 1, TABLE_SIZE, count - 1, count, count + 1)]
        self.tags = [key.encode() for key in self.keys]
        rng = random.Random(count)
        for number in range(count):
            key, value = f"key {number}", flattened(b"data", tag=b"key %d" % number)
            if number % 2:
                self.both(send, key, value)
            else:
                assert self.c.outlet(key).try_send(value, None) and send(self.py, key, value)
            send(self.far, key, value)
            self.settle()
            self.feed(rng)
        for key in list(self.py.inlets):  # more acks than a frame holds
            if not self.c.inlet(key).try_take(record(self.c), self.c.inlet(key).messages[0], None):
                assert len(self.c.channel.acks) == MAX_ACKS - 1
                self.c.records.pop()
                take(self.c, key)
            take(self.py, key)
        self.run("far_answer", count)


STEPS = ["change", "change", "transmit", "post", "ack", "control", "send_acks", "try_post", "reply", "take", "send"]
STEPS += ["try_reply", "wait", "tamper", "far_answer", "far_send"] * 2 + ["try_send", "try_take", "peek"] * 3
STEPS += ["feed"] * 5
