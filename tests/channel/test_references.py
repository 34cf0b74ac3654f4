"""No outcome of any method keeps a reference or an allocation, or lets go of one too many."""

import contextlib
import gc
import sys
import tracemalloc
import weakref
from types import SimpleNamespace

import pytest

from .parts import LAYOUT, End, address_of, packet

ROUNDS = 200
SIZE, BIG = 1000, 1 << 40  # numbers of which Python keeps no shared copy


@pytest.fixture
def it(rings):
    """Everything that the calls below are given, so that the references to each can be counted."""
    end, buffer, native = End(rings.second), bytearray(SIZE), _channel.native
    it = SimpleNamespace(**vars(end), buffer=buffer, address=address_of(buffer), size=SIZE, number=BIG, layout=LAYOUT)
    it.end, it.peer, it.rings, it.memory = end, rings.first, rings, rings.memory
    it.Ring, it.Gate, it.Permit = native.Ring, native.Gate, native.Permit
    it.data, it.proof = packet(bytes(SIZE), BIG, [BIG, BIG + 1]), object()
    it.scratch = memoryview(bytearray(native.MAPPING_BYTES))
    return it


def send(it, **changes):
    given = {"id": it.number, "cost": it.number, "layout": it.layout, "address": it.address, "size": it.size}
    return it.permit.send(*(given | changes).values())


def take(it, data=None, **changes):
    it.peer.write(it.data if data is None else data)
    given = {"layout": it.layout, "address": it.address, "size": it.size, "patience": 1e-6, "taken": it.taken}
    return it.permit.take(*(given | changes).values(), it.proof)


def new_permit(it, **changes):
    given = {"gate": it.gate, "era": 0, "ring": it.ring, "key": it.packed_key, "receipts": it.receipts}
    return it.Permit(*(given | changes).values(), it.terms, 0.0)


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


def end_the_permit(it):
    it.urgent.append(it.proof)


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
    "Gate": (lambda it: it.Gate(it.proof, it.terms, it.urgent, it.journal).era, int),
    "Gate, bad argument": (lambda it: it.Gate(it.proof, it.terms, it.urgent, it.proof), TypeError),
    "acquire": (lambda it: it.gate.acquire(timeout=it.size), True),
    "acquire, refused": (lambda it: it.Gate(bool, bool, it.urgent, it.journal).acquire(it.taken), False),
    "acquire, bad argument": (lambda it: it.gate.acquire(timeout=it.proof), TypeError),
    "release": (after(lambda it: it.gate.acquire(), lambda it: it.gate.release()), None),
    "release, not held": (lambda it: it.gate.release(), RuntimeError),
    "Permit": (lambda it: new_permit(it).terms, object),
    "Permit, bad key": (lambda it: new_permit(it, key=it.proof), TypeError),
    "Permit, bad ring": (lambda it: new_permit(it, ring=it.proof), TypeError),
    "holds": (lambda it: it.permit.holds, True),
    "send": (after(lambda it: it.receipts.append(it.number), send), True),
    "send, ended": (after(end_the_permit, send), False),
    "send, full": (after(fill, send), False),
    "send, too large": (lambda it: send(it, size=it.number), False),
    "send, bad receipt": (after(lambda it: it.receipts.append(it.proof), send), False),
    "send, bad id": (lambda it: send(it, id=-it.number), OverflowError),
    "send, bad cost": (lambda it: send(it, cost=it.proof), TypeError),
    "send, bad layout": (lambda it: send(it, layout=it.proof), TypeError),
    "send, bad address": (lambda it: send(it, address=it.proof), TypeError),
    "send, no address": (lambda it: send(it, address=0), ValueError),
    "send, negative size": (lambda it: send(it, size=-it.size), ValueError),
    "send, too few arguments": (lambda it: it.permit.send(it.number), TypeError),
    "take": (take, True),
    "take, nothing comes": (lambda it: take(it, data=b""), False),
    "take, ended": (after(end_the_permit, take), False),
    "take, damaged": (lambda it: take(it, data=it.data[:4] + b"?" + it.data[5:]), False),
    "take, another layout": (lambda it: take(it, layout=it.packed_key), bytes),
    "take, another size": (lambda it: take(it, size=it.size - 1), False),
    "take, no list": (lambda it: take(it, taken=it.proof), SystemError),
    "take, bad patience": (lambda it: take(it, patience=it.proof), TypeError),
    "take, no size": (lambda it: take(it, size=0), ValueError),
    "take, too few arguments": (lambda it: it.permit.take(it.layout), TypeError),
}


def repeat(call, it):
    outcomes = set()
    for _ in range(ROUNDS):
        try:
            result = call(it)
        except Exception as error:
            outcomes.add(type(error))
        else:
            outcomes.add(result if result is None or type(result) is bool else type(result))
        it.end.forget()
        it.urgent.clear()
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
    assert kept < ROUNDS * sys.getsizeof(object())
    assert references(*vars(it).values()) == given
    assert references(None, True, False) == pytest.approx(shared, abs=ROUNDS // 2)


def test_cycles_through_the_objects_are_collected(rings):
    class Holder:
        def __len__(self):
            return 0

    holder, native = Holder(), _channel.native
    holder.ring = native.Ring(holder, rings.address, True, -1)
    holder.gate = native.Gate(holder, holder, holder, [holder])
    holder.permit = native.Permit(holder.gate, 0, holder.ring, b"key", [holder], holder, 0.0)
    holder = weakref.ref(holder)
    gc.collect()
    assert holder() is None
