"""A ZeroMQ connection as a wire, and what its socket holds for the link."""

import os
import sys
import warnings

import pytest

from tensorlink._channel import CONTROL
from tensorlink._channel.twin import HEADER
from tensorlink._links.zmq import stream

from ..support.helpers import eventually, in_background
from .lines import DATA, LARGE, Lines, owed_for
from .parts import Record, contents, flattened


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


@pytest.mark.parametrize("size", [256 << 10, stream.CHUNK_BYTES])
def test_a_payload_of_up_to_a_chunk_is_one_record(connect, size):
    end, peer = connect(bytes(size))
    assert end.send(data := os.urandom(size))
    assert (peer.take(), peer.plug.read()) == (data, [])


def test_what_is_too_large_or_has_a_queue_before_it_is_declined(connect):
    end, peer = connect()
    assert not end.send(bytes(stream.CHUNK_BYTES + 1))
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
    other.write(other.packet(4, b"more"))
    assert from_one.peek() is None
    from_one.wire.close()
    assert from_other.take() == b"more"


FOR_THE_LINK = {
    "empty": lambda peer: b"",
    "half of the sizes": lambda peer: peer.packet(4)[:6],
    "half of a header": lambda peer: peer.packet(0, frame_size=8)[:20],
    "a frame beyond the packet": lambda peer: peer.packet(4, DATA, frame_size=(1 << 32) - 1),
    "a payload too short": lambda peer: peer.packet(4, b"dat"),
    "a payload too long": lambda peer: peer.packet(4, b"datum"),
    "a size that is right in its lower half": lambda peer: peer.packet(4 + (1 << 32), DATA),
    "sizes that add up by overflowing": lambda peer: peer.packet((1 << 64) - 1, frame_size=HEADER.size + 1),
    "a payload that is to follow": lambda peer: peer.packet(4),
    "a payload that was not announced": lambda peer: peer.packet(0, DATA),
    "a payload for another layout": lambda peer: peer.packet(5, b"datum"),
    "a control frame": lambda peer: peer.packet(0, kind=CONTROL),
}


@pytest.mark.parametrize("case", FOR_THE_LINK)
def test_the_link_gets_whole_what_the_channel_has_left(connect, case):
    end, peer = connect()
    peer.write(packet := FOR_THE_LINK[case](peer))
    peer.write(sound := peer.packet(4, DATA))
    assert (end.peek(), end.peek(), end.plug.reports) == (None, None, 1)
    assert end.left() == [packet, sound]


def changed(record, at, byte):
    return record[:at] + bytes([byte]) + record[at + 1 :]


# The parts of a message, given a sound record.
NO_PACKETS = {
    "nothing": lambda record: [b""],
    "half of a head": lambda record: [record[:5]],
    "only a head": lambda record: [record[: stream.HEAD.size]],
    "a record cut short": lambda record: [record[:-1]],
    "a chunk": lambda record: [changed(record, 0, stream.CHUNK)],
    "an ack": lambda record: [changed(record, 0, stream.ACK)],
    "an end": lambda record: [changed(record, 0, stream.END)],
    "an unknown kind": lambda record: [changed(record, 0, 200)],
    "word of a record that was not sent": lambda record: [changed(record, 1, 3)],
    "a count that would be negative": lambda record: [changed(record, 8, 255)],
    "an empty part after it": lambda record: [record, b""],
    "further parts": lambda record: [record, DATA, record],
    "a record in two parts": lambda record: [record[:-4], record[-4:]],
}


@pytest.mark.parametrize("case", NO_PACKETS)
def test_what_is_not_one_packet_reaches_the_link_as_it_came(connect, case):
    end, peer = connect()
    sound, before = peer.record(peer.packet(4, DATA)), (end.stream.received, len(end.stream.kept))
    peer.write_parts(*(parts := NO_PACKETS[case](sound)))
    peer.write_parts(sound)
    assert (end.peek(), end.peek(), end.plug.reports) == (None, None, 1)
    assert end.plug.read() == [(end.identity, parts), (end.identity, [sound])]
    assert (end.stream.received, len(end.stream.kept)) == before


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
        assert end.left()[-1] == b"for the link"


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
    assert (end.peek(), end.send(DATA), end.plug.is_signalled(), peer.plug.read()) == (None, False, True, [])


@pytest.mark.parametrize("data", [DATA, LARGE], ids=len)
def test_a_message_outlives_its_socket_and_its_context(secret, data):
    with Lines(secret) as lines:
        peer, end = lines.connect(data)
        peer.write(peer.packet(len(data), data))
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
    assert (contents(message), end.left()) == (LARGE, [b"held" * 100])


ENDINGS = {
    "its message is dropped": lambda end: end.take(),
    "its message moves out": lambda end: end.peek().payload,
    "the link reads it": lambda end: end.plug.read(),
    "the socket closes": lambda end: end.plug.direct.close(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_part_is_given_back_to_zeromq(connect, secret, ending):
    """In memory, a part is the very buffer that was sent. A message that was sealed lies in another."""
    end, peer = connect(LARGE)
    size = len(LARGE) if "message" in ending else 1
    returned = peer.lend(peer.packet(size, LARGE))
    end.peek()
    assert bool(returned) == bool(secret and "message" in ending)
    ENDINGS[ending](end)
    assert returned
