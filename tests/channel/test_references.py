"""No outcome of any method keeps a reference or an allocation, or lets go of one too many."""

import contextlib
import gc
import sys
import tracemalloc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tensorlink import _channel
from tensorlink._channel import ACK, CONTROL, MESSAGE, REPLY
from tensorlink._channel.twin import HEADER, UNNUMBERED
from tensorlink._memory.payload import EMPTY, Inline
from tensorlink_server.wire.protocol import ProtocolError

from .parts import KEY, End, Record, address_of, captured, flattened, packed

ROUNDS = 200
SIZE, BIG = 1000, 1 << 40  # numbers of which Python keeps no shared copy


@pytest.fixture
def it(rings):
    """Everything that the calls below are given, so that the references to each can be counted."""
    end, buffer = End(rings.second), bytearray(SIZE)
    value = flattened(buffer)
    it = SimpleNamespace(
        end=end, buffer=buffer, address=address_of(buffer), number=BIG, data=bytes(SIZE), proof=object()
    )
    it.ring, it.peer, it.rings, it.memory = end.wire, rings.first, rings, rings.memory
    it.ledger, it.channel, it.link, it.outlet, it.inlet = end.ledger, end.channel, end.link, end.outlet(), end.inlet()
    it.value, it.parts, it.layout, it.payload = value, value.parts, value.layout, captured(value)
    it.counts, it.empty, it.Inline, it.on_owing = _channel.native.Counts(), EMPTY, Inline, end.ledger.on_owing
    vars(it).update({name: each for name, each in vars(_channel.native).items() if isinstance(each, type)})
    it.scratch = memoryview(bytearray(_channel.native.MAPPING_BYTES))
    it.ledger.patience = 1e-6
    end.feed(frame(it, key=KEY.encode(), layout=it.layout), it.payload)
    it.parsed = it.inlet.messages.pop().layout
    return it


def frame(it, kind=MESSAGE, *, key=b"", layout=b"", numbers=(0, 0), acks=(), id=BIG, skipped=0):
    header = HEADER.pack(kind, 0, len(acks), *numbers, len(key), len(layout), it.channel.received + 1 + skipped, 0, id)
    return header + b"".join(each.to_bytes(8, "little") for each in acks) + key + layout


def feed(it, *kind, **fields):
    return it.channel.feed(frame(it, *kind, **fields), it.payload)


def send(it, reply=None):
    return it.outlet.send(it.layout, it.payload, it.number, reply)


def try_send(it, reply=None, **changes):
    return it.outlet.try_send(replace(it.value, **changes), reply)


def transmit(it, outlet, id):
    return it.channel.transmit(outlet, id, it.number, it.number, it.layout, it.payload, Record())


def awaited(it, **fields):
    send(it, slot := Record(counts=it.counts, **fields))
    return slot


def owed(it, **fields):
    it.ledger.owed[record := Record(**{"id": it.number, "counts": it.counts} | fields)] = None
    return record


def peek(it, *kind, **fields):
    it.peer.write(packed(frame(it, *kind, **fields), it.data))
    return it.inlet.peek(Record(), 1.0)


def wait(it, **fields):
    slot = awaited(it, **fields)
    it.peer.write(packed(frame(it, REPLY, id=slot.number, acks=[slot.number]), it.data))
    it.channel.wait(slot, 1.0)
    return slot.done


def fed(it):
    feed(it)
    return it.inlet.messages[0]


def posted(it, **fields):
    it.inlet.post(receive := Record(**fields))
    return receive


def new_key_and_layout(it):
    outlet = it.Outlet(it.ledger, KEY)
    outlet.peer = it.Channel(it.ledger, it.link)
    outlet.peer.wire = it.ring
    has_left = outlet.try_send(it.value, None)
    outlet.peer = None
    return has_left


def redefine(it):
    rest = feed(it, key=KEY.encode(), layout=it.layout, numbers=(1, 1))
    return rest[0] == MESSAGE


def after(preparation, call):
    def prepared(it):
        preparation(it)
        return call(it)

    return prepared


def close(it):
    it.ring.close()


def fill(it):
    it.ring.write(it.scratch)


def forge_the_writer(it):
    if not it.ring.has_data():
        it.peer.write(bytes(12345))
        it.rings.forge(12345, -1)


def be_urgent(it):
    it.ledger.urgent.append(it.proof)


def break_the_link(it):
    it.link.send = divmod


# Each call, and the type of what it returns or raises. True, False and None stand for themselves.
CALLS = {
    "Ring": (lambda it: it.Ring(it.memory, it.rings.address, True, -1).has_data(), False),
    "Ring, unaligned": (lambda it: it.Ring(it.memory, 1, True, -1), OSError),
    "Ring, bad argument": (lambda it: it.Ring(it.memory, it.proof, True, -1), TypeError),
    "write": (lambda it: it.ring.write(it.buffer), int),
    "write, full": (after(fill, lambda it: it.ring.write(it.buffer)), int),
    "write, closed": (after(close, lambda it: it.ring.write(it.buffer)), OSError),
    "write, no buffer": (lambda it: it.ring.write(it.proof), TypeError),
    "readinto": (after(lambda it: it.peer.write(it.data), lambda it: it.ring.readinto(it.buffer)), int),
    "readinto, empty": (lambda it: it.ring.readinto(it.buffer), None),
    "readinto, forged": (after(forge_the_writer, lambda it: it.ring.readinto(it.buffer)), OSError),
    "readinto, read-only": (lambda it: it.ring.readinto(it.data), BufferError),
    "arm": (lambda it: it.ring.arm(), False),
    "has_data": (after(lambda it: it.peer.write(it.data), lambda it: it.ring.has_data()), True),
    "taken": (lambda it: it.ring.taken, int),
    "close": (lambda it: it.Ring(it.memory, it.rings.address, True, -1).close(), None),
    "Ledger": (lambda it: it.Ledger().next_number(), int),
    "Ledger, twice": (lambda it: it.ledger.__init__(), TypeError),
    "Counts": (lambda it: it.Counts().add(1, it.proof, 1, it.number, it.number), None),
    "Outlet": (lambda it: it.Outlet(it.ledger, KEY).charge(1, it.number), None),
    "Outlet, bad key": (lambda it: it.Outlet(it.ledger, it.proof), TypeError),
    "Inlet": (lambda it: it.Inlet(it.ledger, KEY).is_open, False),
    "Channel": (lambda it: it.Channel(it.ledger, it.link).is_open, True),
    "Channel, bad link": (lambda it: it.Channel(it.ledger, it.proof), AttributeError),
    "Message": (lambda it: it.Message(1, it.channel, 1, 0, it.parsed, it.payload).payload, Inline),
    "Message, bad peer": (lambda it: it.Message(1, it.proof, 1, 0, it.parsed, it.payload), TypeError),
    "payload, resident": (lambda it: peek(it).payload, Inline),
    "copy_to": (lambda it: fed(it).copy_to(it.address, 0, SIZE), True),
    "copy_to, resident": (lambda it: peek(it).copy_to(it.address, 0, SIZE), True),
    "copy_to, too far": (lambda it: peek(it).copy_to(it.address, 1, SIZE + 1), ValueError),
    "copy_to, backwards": (lambda it: peek(it).copy_to(it.address, 2, 1), ValueError),
    "copy_to, before the start": (lambda it: peek(it).copy_to(it.address, -1, 1), OverflowError),
    "tail": (lambda it: fed(it).tail(SIZE), bytes),
    "tail, resident": (lambda it: peek(it).tail(it.number), bytes),
    "tail, bad size": (lambda it: fed(it).tail(it.proof), TypeError),
    "is_inline": (lambda it: fed(it).is_inline, True),
    "copy_to, no address": (lambda it: fed(it).copy_to(0, 0, SIZE), ValueError),
    "copy_to, bad address": (lambda it: fed(it).copy_to(it.proof, 0, SIZE), TypeError),
    "send": (lambda it: send(it, Record()), True),
    "send, blocked": (after(lambda it: it.outlet.blocked.append(it.proof), send), False),
    "send, broken link": (after(break_the_link, send), TypeError),
    "send, bad layout": (lambda it: it.outlet.send(it.proof, it.payload, 1, None), TypeError),
    "send, bad payload": (lambda it: it.outlet.send(it.layout, it.proof, 1, None), AttributeError),
    "send, bad size": (lambda it: it.outlet.send(it.layout, it.payload, it.proof, None), TypeError),
    "send, bad slot": (lambda it: send(it, it.proof), AttributeError),
    "send, too few arguments": (lambda it: it.outlet.send(it.layout), TypeError),
    "try_send": (after(lambda it: it.channel.acks.append(it.number), lambda it: try_send(it, Record())), True),
    "try_send, new key and layout": (new_key_and_layout, True),
    "try_send, urgent task": (after(be_urgent, try_send), False),
    "try_send, full": (after(fill, try_send), False),
    "try_send, too large": (lambda it: try_send(it, host_size=it.number), False),
    "try_send, no address": (lambda it: try_send(it, parts=[(it.proof, 0, 0, SIZE, False)]), False),
    "try_send, negative size": (lambda it: try_send(it, parts=[(it.proof, it.address, 0, -SIZE, False)]), False),
    "try_send, bad address": (lambda it: try_send(it, parts=[(it.data, it.proof, 0, SIZE, False)]), TypeError),
    "try_send, bad parts": (lambda it: try_send(it, parts=it.proof), TypeError),
    "try_send, bad layout": (lambda it: try_send(it, layout=it.proof), TypeError),
    "try_send, bad value": (lambda it: it.outlet.try_send(it.proof, None), AttributeError),
    "try_send, bad slot": (lambda it: try_send(it, it.proof), AttributeError),
    "transmit": (lambda it: transmit(it, it.outlet, it.number), None),
    "transmit, bad id": (lambda it: transmit(it, it.outlet, it.proof), TypeError),
    "transmit, bad outlet": (lambda it: transmit(it, it.proof, it.number), TypeError),
    "reply": (lambda it: it.channel.reply(owed(it), it.layout, it.payload, it.number), True),
    "reply, nothing": (lambda it: it.channel.reply(owed(it), None, None, 0), True),
    "reply, again": (lambda it: it.channel.reply(it.proof, it.layout, it.payload, 1), False),
    "reply, bad id": (lambda it: it.channel.reply(owed(it, id=it.proof), None, None, 0), TypeError),
    "reply, bad counts": (lambda it: it.channel.reply(owed(it, counts=it.proof), None, None, 0), TypeError),
    "try_reply": (lambda it: it.channel.try_reply(owed(it), it.value), True),
    "try_reply, nothing": (lambda it: it.channel.try_reply(owed(it), None), True),
    "try_reply, full": (after(fill, lambda it: it.channel.try_reply(owed(it), it.value)), False),
    "control": (lambda it: it.channel.control(it.data, it.payload), None),
    "control, bad body": (lambda it: it.channel.control(it.proof, None), TypeError),
    "send_acks": (lambda it: it.channel.send_acks(), None),
    "ack": (lambda it: it.channel.ack(fed(it)), None),
    "ack, no message": (lambda it: it.channel.ack(it.proof), TypeError),
    "post": (lambda it: it.inlet.post(Record()), None),
    "post, bad receive": (lambda it: it.inlet.post(it.proof), AttributeError),
    "try_post": (lambda it: it.inlet.try_post(Record()), True),
    "try_post, urgent task": (after(be_urgent, lambda it: it.inlet.try_post(Record())), False),
    "peek": (lambda it: peek(it) is not None, True),
    "peek, acks": (lambda it: peek(it, ACK, acks=[awaited(it).number]), None),
    "peek, nothing comes": (lambda it: it.inlet.peek(Record(), 1.0), None),
    "peek, out of sequence": (lambda it: peek(it, skipped=1), None),
    "peek, unknown ack": (lambda it: peek(it, acks=[it.number]), None),
    "peek, bad timeout": (lambda it: it.inlet.peek(Record(), it.proof), TypeError),
    "peek, bad receive": (lambda it: it.inlet.peek(it.proof, 1.0), AttributeError),
    "wait": (wait, True),
    "wait, not plain": (lambda it: wait(it, is_plain=False), False),
    "wait, bad slot": (lambda it: it.channel.wait(it.proof, 1.0), AttributeError),
    "take": (lambda it: it.inlet.take(posted(it), fed(it), Record()), None),
    "take, no message": (lambda it: it.inlet.take(Record(), it.proof, None), TypeError),
    "take, not in line": (lambda it: it.inlet.take(Record(in_line=True), fed(it), None), ValueError),
    "try_take": (lambda it: it.inlet.try_take(Record(), peek(it), Record()), True),
    "try_take, out of turn": (after(posted, lambda it: it.inlet.try_take(Record(), fed(it), None)), False),
    "feed": (after(posted, feed), None),
    "feed, for a sleeper": (after(lambda it: posted(it, callbacks=[print]), feed), tuple),
    "feed, definitions": (redefine, True),
    "feed, reply": (lambda it: feed(it, REPLY, id=awaited(it).number), None),
    "feed, reply for the core": (lambda it: feed(it, REPLY, id=awaited(it, is_plain=False).number), tuple),
    "feed, empty reply": (lambda it: feed(it, REPLY, id=awaited(it).number, numbers=(0, UNNUMBERED)), None),
    "feed, acks": (lambda it: feed(it, ACK, acks=[awaited(it).number] * 2), None),
    "feed, control": (lambda it: feed(it, CONTROL, layout=it.data), tuple),
    "feed, replayed": (lambda it: feed(it, skipped=-1), None),
    "feed, out of sequence": (lambda it: feed(it, skipped=1), ProtocolError),
    "feed, unknown ack": (lambda it: feed(it, acks=[it.number]), ProtocolError),
    "feed, unexpected reply": (lambda it: feed(it, REPLY), ProtocolError),
    "feed, bad key": (lambda it: feed(it, key=b"\xff"), ProtocolError),
    "feed, bad layout": (lambda it: feed(it, layout=it.data), ProtocolError),
    "feed, another size": (lambda it: it.channel.feed(frame(it), it.empty), ProtocolError),
    "feed, bad payload": (lambda it: it.channel.feed(frame(it), it.proof), AttributeError),
    "feed, no frame": (lambda it: it.channel.feed(it.proof, it.payload), TypeError),
}


def repeat(call, it):
    outcomes, channel, ledger = set(), it.channel, it.ledger
    holders = [channel.acks, channel.unread, channel.awaited, ledger.urgent, ledger.owing, ledger.owed, it.link.sent]
    for _ in range(ROUNDS):
        try:
            result = call(it)
        except Exception as error:
            outcomes.add(type(error))
        else:
            outcomes.add(result if result is None or type(result) is bool else type(result))
        result = None
        for each in [*holders, it.inlet.messages, it.inlet.receives, it.outlet.blocked]:
            each.clear()
        it.peer.readinto(it.scratch)
        with contextlib.suppress(OSError):
            it.ring.readinto(it.scratch)
    return outcomes


def references(*objects):
    return [sys.getrefcount(each) for each in objects]


@pytest.mark.parametrize("name", CALLS)
def test_a_call_leaks_nothing(it, name):
    call, outcome = CALLS[name]
    repeat(call, it)
    given, shared = references(*vars(it).values()), references(None, True, False)
    tracemalloc.start()
    try:
        outcomes = repeat(call, it)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert outcomes == {outcome}
    del outcomes
    assert gc.isenabled()
    assert kept < ROUNDS * sys.getsizeof(object())
    assert references(*vars(it).values()) == given
    if sys.version_info < (3, 12):  # they are immortal from then on, and their counts mean nothing
        assert references(None, True, False) == pytest.approx(shared, abs=ROUNDS // 2)


def test_cycles_through_the_objects_are_collected(rings):
    class Holder:
        def __len__(self):
            return 0

    holder, native = Holder(), _channel.native
    holder.ring = native.Ring(holder, rings.address, True, -1)
    holder.ring.before_writing.append(holder)
    holder.route = holder.device_route = holder
    holder.ledger = ledger = native.Ledger()
    holder.channel = channel = native.Channel(ledger, holder)
    holder.ends = native.Outlet(ledger, KEY), native.Inlet(ledger, KEY)
    holder.message = native.Message(1, channel, 1, 0, holder, holder)
    ledger.on_owing, channel.wire = holder, holder.ring
    for end in holder.ends:
        end.peer = channel
        end.counts.add(1, holder, 1, 1, 1)
    del ledger, channel, end
    holder = weakref.ref(holder)
    gc.collect()
    assert holder() is None
