"""A ZeroMQ connection as a wire, and what its socket holds for the link."""

import contextlib
import gc
import os
import sys
import tracemalloc
import warnings
import weakref

import pytest

from tensorlink import _channel
from tensorlink._channel import CONTROL
from tensorlink._channel.twin import HEADER

from ..support.helpers import eventually, in_background
from .lines import Lines
from .parts import Record, contents, flattened

DATA = b"data"
LARGE = bytes(range(256)) * 400


@pytest.fixture(params=["dialled", "accepted"])
def connect(request, lines):
    """Makes an end of that kind, and its peer."""
    return lambda data=DATA: lines.connect(data)[:: 1 if request.param == "dialled" else -1]


def owed_for(end, id):
    end.ledger.owed[owed := Record(id=id, counts=_channel.native.Counts())] = None
    return owed


def spinning(end):
    """A thread that has begun to wait on the line."""
    before, end.ledger.patience = sys.getrefcount(end.plug.direct), 30
    future = in_background(end.peek, 30)
    eventually(lambda: sys.getrefcount(end.plug.direct) > before)
    return future


@pytest.mark.parametrize("data", [b"", DATA, LARGE], ids=len)
def test_a_message_its_reply_and_its_ack_need_no_link(connect, data):
    end, peer = connect(data)
    slot = Record()
    assert end.send(data, slot)
    message = peer.peek()
    assert contents(message) == data
    assert peer.inlet().try_take(Record(), message, None)
    assert peer.channel.try_reply(owed_for(peer, message.id), flattened(data))
    end.channel.wait(slot, 0.0)
    assert contents(slot.message) == data
    assert not (end.channel.unread or end.channel.awaited or end.ledger.total)
    assert not (end.link.sent or peer.link.sent or end.plug.reports or peer.plug.reports)


def test_a_frame_of_acks_is_read_on_the_way(connect):
    end, peer = connect()
    end.send(DATA)
    assert peer.take() == DATA
    peer.channel.send_acks()
    [(frame, _)] = peer.link.sent
    peer.write(peer.packet(0, frame_size=len(frame))[: -HEADER.size] + frame)
    assert end.peek() is None
    assert not (end.channel.unread or end.ledger.total or end.plug.read())


def test_an_attachment_is_the_payload(connect):
    end, peer = connect()
    peer.write(peer.packet(4), b"more")
    assert (end.take(), end.plug.read()) == (b"more", [])


def test_what_is_too_large_or_has_a_queue_before_it_is_declined(connect):
    end, peer = connect()
    assert not end.send(bytes(256 << 10))  # it would have to be lent
    assert not end.send(bytes((1 << 20) + 1))
    peer.send(DATA)
    end.wire.before_writing.append(queue := [None])
    end.wire.before_reading.append(queue)
    assert (end.send(DATA), end.peek(), peer.plug.read()) == (False, None, [])
    queue.clear()
    assert (end.send(b"more"), end.take(), peer.take()) == (True, DATA, b"more")


@pytest.mark.parametrize("reader", ["its channel", "the loop"])
def test_a_message_of_another_connection_is_held_in_its_place(lines, reader):
    (one, from_one), (other, from_other) = lines.connect(), lines.connect()
    for data in (b"1111", b"2222"):
        other.send(data)
    for _ in range(2):
        assert (from_one.peek(), lines.router.reports) == (None, 1)
    assert from_one.send(DATA) and one.take() == DATA
    if reader == "the loop":
        from_other.read()
    assert [from_other.take() for _ in range(3)] == [b"1111", b"2222", None]
    one.send(b"3333")
    assert from_one.take() == b"3333"


def test_a_held_message_outlives_the_line_that_has_looked_at_it(lines):
    (_, from_one), (other, from_other) = lines.connect(), lines.connect()
    other.write(other.packet(4), b"more")
    assert from_one.peek() is None
    from_one.wire.close()
    assert from_other.take() == b"more"


FOR_THE_LINK = {
    "empty": lambda peer: [b""],
    "half of the sizes": lambda peer: [peer.packet(4)[:6]],
    "half of a header": lambda peer: [peer.packet(0, frame_size=8)[:20]],
    "a frame beyond the packet": lambda peer: [peer.packet(4, DATA, frame_size=(1 << 32) - 1)],
    "a payload too short": lambda peer: [peer.packet(4, b"dat")],
    "a payload too long": lambda peer: [peer.packet(4, b"datum")],
    "a size that is right in its lower half": lambda peer: [peer.packet(4 + (1 << 32)), DATA],
    "sizes that add up by overflowing": lambda peer: [peer.packet((1 << 64) - 1, frame_size=HEADER.size + 1)],
    "no attachment": lambda peer: [peer.packet(4)],
    "an attachment beside a payload": lambda peer: [peer.packet(4, DATA), DATA],
    "an attachment for no payload": lambda peer: [peer.packet(0), DATA],
    "an attachment for another layout": lambda peer: [peer.packet(5), b"datum"],
    "a control frame": lambda peer: [peer.packet(0, kind=CONTROL)],
}


@pytest.mark.parametrize("case", FOR_THE_LINK)
def test_the_link_gets_whole_what_the_channel_has_left(connect, case):
    end, peer = connect()
    peer.write(*(parts := FOR_THE_LINK[case](peer)))
    peer.write(sound := peer.packet(4, DATA))
    assert (end.peek(), end.peek(), end.plug.reports) == (None, None, 1)
    assert end.plug.read() == [(end.identity, parts), (end.identity, [sound])]


@pytest.mark.parametrize("attachments", [[b""], [b"dat"], [b"datum"], [DATA, b""], [DATA, DATA], [b"x", DATA, DATA]])
def test_a_packet_with_wrong_attachments_reaches_the_link_without_any(connect, attachments):
    """Else the link would take a later one for the first."""
    end, peer = connect()
    peer.write(packet := peer.packet(4), *attachments)
    peer.write(sound := peer.packet(4, DATA))
    assert (end.peek(), end.peek(), end.plug.reports) == (None, None, 1)
    assert end.plug.read() == [(end.identity, [packet]), (end.identity, [sound])]


CALLS = {
    "try_send": lambda end: end.send(DATA),
    "try_reply": lambda end: end.channel.try_reply(owed_for(end, 1), None),
    "peek": lambda end: end.peek(),
    "wait": lambda end: end.channel.wait(Record(), 0.0),
}


@pytest.mark.parametrize("call", CALLS)
def test_input_is_reported_by_the_call_that_swallows_its_signal(connect, call):
    end, peer = connect()
    for reports in (1, 2):
        if reports == 1:  # one that the channel takes, before the one that it leaves
            peer.send(DATA)
        peer.write(b"for the link")
        assert end.plug.is_signalled()
        CALLS[call](end)
        assert (end.plug.is_signalled(), end.plug.reports) == (False, reports)
        end.inlet().messages.clear()
        assert end.plug.read()[-1] == (end.identity, [b"for the link"])


def test_a_report_that_is_interrupted_is_made_again(lines):
    def on_input():
        calls.append(None)
        if len(calls) == 1:
            raise KeyboardInterrupt

    end, peer, calls = *lines.connect(), []
    end.replug(end.plug.socket.fileno(), on_input)
    peer.write(b"for the link")
    with pytest.raises(KeyboardInterrupt):
        end.peek()
    assert (end.peek(), end.peek(), len(calls)) == (None, None, 2)


def test_a_spinning_thread_gets_a_message_whose_signal_another_has_swallowed(connect):
    end, peer = connect()
    end.replug(-1, list)  # so that it cannot be the first to see the signal
    waiting = spinning(end)
    peer.send(b"more")
    assert end.send(DATA)
    assert contents(waiting.result()) == b"more"


def test_a_wait_counts_though_another_thread_reads_its_message(connect):
    """The count is what makes the background thread step aside."""
    end, peer = connect()
    end.replug(-1, list)
    waiting, before = spinning(end), end.ledger.waits
    end.ledger.locked = True
    peer.send(b"more")
    end.read()
    assert (waiting.result(), end.ledger.waits) == (None, before + 1)


def test_a_thread_whose_line_is_closed_under_it_leaves_the_signal_of_another_connection(lines):
    (_, from_one), (other, from_other) = lines.connect(), lines.connect()
    waiting = spinning(from_one)
    from_one.wire.close()
    other.send(b"more")
    assert waiting.result() is None
    assert lines.router.is_signalled() or lines.router.reports
    assert from_other.take() == b"more"


def test_a_socket_may_be_closed_while_a_thread_spins_on_it(connect):
    end, _ = connect()
    waiting = spinning(end)
    end.wire.close()
    end.plug.close()
    assert waiting.result() is None


def test_a_closed_line_touches_nothing(connect):
    end, peer = connect()
    peer.send(b"more")
    end.wire.close()
    end.wire.send_chunks(b"header", memoryview(DATA), True)
    assert (end.peek(), end.send(DATA), end.plug.is_signalled(), peer.plug.read()) == (None, False, True, [])


@pytest.mark.parametrize("data", [DATA, LARGE], ids=len)
@pytest.mark.parametrize("is_attached", [False, True])
def test_a_message_outlives_its_socket_and_its_context(data, is_attached):
    with Lines() as lines:
        peer, end = lines.connect(data)
        peer.write(*([peer.packet(len(data)), data] if is_attached else [peer.packet(len(data), data)]))
        peer.write(b"held when the socket closes" * 100)
        message = end.peek()
        end.channel.wait(Record(), 0.0)
        end.wire.close()
    assert (end.plug.direct.held(), end.plug.direct.pop(), end.plug.direct.readable()) == (None, None, False)
    assert contents(message) == message.payload.inline == contents(message) == data


def test_a_forked_child_may_read_and_drop_what_lies_in_its_parents_parts(connect):
    end, peer = connect(LARGE)
    peer.send(LARGE)
    peer.write(b"held" * 100)
    message = end.peek()
    end.channel.wait(Record(), 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if not pid:
        status = 1
        try:
            end.wire.close()
            is_whole = contents(message) == LARGE
            end.inlet().messages.clear()
            del message
            end.plug.direct.close()
            status = int(not is_whole)
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0
    assert (contents(message), end.plug.read()) == (LARGE, [(end.identity, [b"held" * 100])])


ENDINGS = {
    "its message is dropped": lambda end: end.take(),
    "its message moves out": lambda end: end.peek().payload,
    "the link reads it": lambda end: end.plug.read(),
    "the socket closes": lambda end: end.plug.direct.close(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_part_is_given_back_to_zeromq(connect, ending):
    """In memory, a part is the very buffer that was sent."""
    end, peer = connect(LARGE)
    size = len(LARGE) if "message" in ending else 1
    returned = peer.lend(peer.packet(size, LARGE))
    end.peek()
    assert not returned
    ENDINGS[ending](end)
    assert returned


def round_trip(end, peer):
    slot = Record()
    assert end.send(DATA, slot) and peer.take() == DATA
    assert peer.channel.try_reply(owed_for(peer, slot.number), flattened(DATA))
    end.channel.wait(slot, 0.0)
    assert slot.message.payload.inline == DATA


def left_and_spoilt(end, peer):
    for parts in ([b"for the link"], [peer.packet(4), b"x"]):
        peer.write(*parts)
        assert end.peek(1.0) is None and end.plug.read()


def chunks(end, peer):
    end.wire.send_chunks(DATA, memoryview(LARGE), True)
    end.wire.send_chunks(None, memoryview(LARGE), False)
    assert end.wire.await_loans(0.0) and len(peer.plug.read()) == 2


def refusals(end, _):
    native, direct = _channel.native, end.plug.direct
    for call, *arguments in [
        (end.wire.send_chunks, "header", LARGE, False),
        (end.wire.await_loans, DATA),
        (end.outlet().try_send, flattened(DATA), DATA),
        (native.Line, direct, bytes(256), -1, 0),
        (native.Line, direct, "identity", -1, 0),
        (native.Line, end, DATA, -1, 0),
        (native.Socket, 0, -1, end),
    ]:
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # `pytest.raises` keeps memory of its own
            call(*arguments)
            pytest.fail(f"{call} has not refused")


def made_and_dropped(end, _):
    _channel.native.Line(_channel.native.Socket(end.plug.socket.underlying, -1, end), DATA, -1, 0)
    _channel.native.Line(end.plug.direct, DATA, -1, 0).close()


def nothing_comes(end, _):
    end.ledger.patience = 1e-6
    assert end.peek(1.0) is None


@pytest.mark.parametrize("calls", [round_trip, left_and_spoilt, chunks, refusals, made_and_dropped, nothing_comes])
def test_calls_leak_nothing(connect, calls):
    def references():
        gc.collect(0)
        types = _channel.native.Line, _channel.native.Socket, _channel.native.Message
        parts = [each for it in ends for each in (it, it.wire, it.channel, it.plug, it.plug.direct)]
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
    assert kept < rounds * sys.getsizeof(object())


def test_a_cycle_through_a_line_and_its_socket_is_collected(lines):
    holder = Record()
    holder.line = _channel.native.Line(_channel.native.Socket(lines.router.socket.underlying, -1, holder), b"", -1, 0)
    holder = weakref.ref(holder)
    gc.collect()
    assert holder() is None
