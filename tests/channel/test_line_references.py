"""No call on a line keeps a reference, an allocation or the lock."""

import contextlib
import gc
import sys
import tracemalloc
import weakref

import pytest

from tensorlink import _channel
from tensorlink._links.zmq.stream import ACK

from .lines import DATA, LARGE, owed_for
from .parts import Record, flattened


def round_trip(end, peer):
    slot = Record()
    assert end.send(DATA, slot) and peer.take() == DATA
    assert peer.channel.try_reply(owed_for(peer, slot.number), flattened(DATA))
    end.channel.wait(slot, 0.0)
    assert slot.message.payload.inline == DATA


def left_and_spoilt(end, peer):
    record = peer.record(peer.packet(4, b"x"))
    for parts in ([record, b"x"], [record[:-1]], [record]):
        peer.write_parts(*parts)
        assert end.peek(1.0) is None and (end.left() if parts == [record] else end.plug.read())
    acknowledge(end, peer)


def records(end, peer):
    end.plug.direct.send(end.identity, end.stream.write(ACK, [LARGE]))
    assert peer.left() == [LARGE]
    acknowledge(peer, end)


def acknowledge(end, peer):
    end.write(b"", ACK)
    peer.read()


def refusals(end, _):
    native, direct = _channel.native, end.plug.direct
    for call, *arguments in [
        (direct.send, "identity", native.Record(1)),
        (direct.send, DATA, LARGE),
        (native.Record, -1),
        (native.Record, DATA),
        (end.outlet().try_send, flattened(DATA), DATA),
        (end.wire.attach, direct, DATA),
        (native.Line(end.stream, *end.gate).attach, direct, bytes(256)),
        (native.Line(end.stream, *end.gate).attach, direct, "identity"),
        (native.Line(end.stream, *end.gate).attach, end, DATA),
        (native.Line, DATA, *end.gate),
        (native.Line, end.stream, DATA, DATA, DATA),
        (native.Socket, 0, -1, end),
    ]:
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # `pytest.raises` keeps memory of its own
            call(*arguments)
            pytest.fail(f"{call} has not refused")


def made_and_dropped(end, _):
    line = _channel.native.Line(end.stream, *end.gate)
    line.attach(end.plug.direct, DATA)
    line.close()
    line.attach(_channel.native.Socket(end.plug.socket.underlying, -1, end), DATA)


def nothing_comes(end, _):
    end.ledger.patience = 1e-6
    assert end.peek(1.0) is None


@pytest.mark.parametrize("calls", [round_trip, left_and_spoilt, records, refusals, made_and_dropped, nothing_comes])
def test_calls_leak_nothing(connect, calls):
    def references():
        gc.collect(0)
        types = _channel.native.Line, _channel.native.Socket, _channel.native.Message, _channel.native.Record
        parts = [each for it in ends for each in (it, it.wire, it.channel, it.plug, it.plug.direct)]
        parts += [each for it in ends for each in (it.stream, it.stream.kept, *it.gate)]
        return [sys.getrefcount(each) for each in (DATA, LARGE, *types, *parts)]

    def repeat():
        for _ in range(rounds):
            calls(*ends)

    ends, rounds = connect(), 100
    gc.disable()  # so that all garbage stays young, and the garbage of other tests stays as it is
    try:
        repeat()
        before = references()
        tracemalloc.start()
        repeat()
        after = references()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert after == before
    assert not any(end.lock.locked() or end.ledger.locked for end in ends)
    assert kept < rounds * sys.getsizeof(object())


@pytest.mark.parametrize("through", ["socket", "stream", "lock"])
def test_a_cycle_through_a_line_is_collected(lines, through):
    holder, native = Record(secret=None), _channel.native
    held = {"socket": None, "stream": Record(secret=None), "lock": None} | {through: holder}
    holder.line = native.Line(held["stream"], native.Ledger(), held["lock"], held["lock"])
    holder.line.attach(native.Socket(lines.router.socket.underlying, -1, held["socket"]), b"")
    holder = weakref.ref(holder)
    del held
    gc.collect()
    assert holder() is None
