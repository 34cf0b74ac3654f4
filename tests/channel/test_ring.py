"""Two streams of bytes in shared memory, and their bells."""

import contextlib
import errno
import os
import random
import sys
import warnings
import weakref

import pytest

from tensorlink import _channel
from tensorlink._channel.twin import HEADER

from ..support.helpers import eventually, in_background
from .parts import End, Record, Rings, acquainted, capacity, contents, flattened, packed, read_all, unpacked

POSITION = 12345  # a value that nothing else in the memory has


def test_each_direction_keeps_its_bytes_in_order_over_many_laps(rings):
    rng, room = random.Random(0), capacity()
    streams = [(rings.first, rings.second, bytearray()), (rings.second, rings.first, bytearray())]
    moved = 0
    while moved < 40 * room:
        writer, reader, unread = rng.choice(streams)
        size = rng.randint(1, rng.choice([9, 5000, room + 9]))
        if rng.random() < 0.5:
            data = rng.randbytes(size)
            unread += data[: writer.write(data)]
            assert len(unread) <= room
        else:
            buffer = bytearray(size)
            count = reader.readinto(memoryview(buffer)) or 0
            assert buffer[:count] == unread[:size]
            del unread[:count]
            moved += count
        assert reader.has_data() == bool(unread)


def test_a_packet_may_lie_across_the_end_at_any_of_its_bytes(rings):
    payload, room = bytes(range(1, 21)), capacity()
    sender, receiver = acquainted(rings, payload)
    size = len(packed(bytes(HEADER.size), payload))
    for _ in range(2 * size):  # each lap ends one byte earlier, and the first a little after the end
        assert rings.first.write(bytes(room - size - 1)) == len(read_all(rings.second)) == room - size - 1
        assert sender.send(payload)
        assert receiver.take() == payload
    assert receiver.channel.acks == list(sender.channel.unread)


def test_the_padding_between_buffers_is_zeros(rings):
    rings.first.write(b"\xff" * capacity())
    read_all(rings.second)
    value = flattened(bytearray(b"a"), b"bc", bytearray(b"d"), alignment=200)
    assert End(rings.first).outlet().try_send(value, None)
    [(_, payload)] = unpacked(read_all(rings.second))
    assert payload.inline == b"a".ljust(200, b"\0") + b"bc".ljust(200, b"\0") + b"d"


def test_a_packet_is_left_alone_until_all_of_it_has_come(rings):
    sender, receiver = acquainted(rings)
    sender.send(b"more")
    for byte in read_all(rings.second):
        assert receiver.peek() is None
        rings.first.write(bytes([byte]))
    assert receiver.take() == b"more"


def test_a_packet_with_a_note_is_left_to_the_link(rings):
    sender, receiver = acquainted(rings)
    sender.send(b"more")
    [(frame, payload)] = unpacked(read_all(rings.second))
    rings.first.write(data := packed(frame, payload.inline, b"note"))
    assert receiver.peek() is None
    assert read_all(rings.second) == data


EVICTIONS = {
    "its payload is asked for": lambda end, message: message.payload,
    "the link reads": lambda end, _: read_all(end.wire),
    "the channel reads": lambda end, _: end.peek(),
    "the ring closes": lambda end, _: end.wire.close(),
}


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_resident_keeps_its_room_until_it_moves_out(rings, eviction):
    sender, receiver = acquainted(rings)
    sender.send(b"more")
    message = receiver.peek()
    assert receiver.inlet().try_take(Record(), message, None)
    assert rings.first.write(bytes(capacity())) < capacity()
    assert contents(message) == b"more"
    EVICTIONS[eviction](receiver, message)
    rings.memory[:] = bytes(len(rings.memory))
    assert contents(message) == message.payload.inline == b"more"


def test_a_resident_that_is_dropped_gives_its_room_to_a_writer_that_waits(rings):
    sender, receiver = acquainted(rings)
    sender.send(b"more")
    message = receiver.peek()
    assert receiver.inlet().try_take(Record(), message, None)
    rings.first.write(bytes(capacity()))
    assert (rings.first.write(b"a"), rings.rung_by(rings.second)) == (0, 0)
    del message
    assert (rings.first.write(b"a"), rings.rung_by(rings.second)) == (1, 1)


def test_a_forked_child_does_not_give_up_the_room_of_its_parents_resident():
    with contextlib.closing(Rings(is_shared=True)) as rings, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        sender, receiver = acquainted(rings)
        sender.send(b"more")
        message = receiver.peek()
        if not (pid := os.fork()):
            try:
                receiver.inlet().messages.clear()
                del message
            finally:
                os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
        rings.first.write(bytes(capacity()))
        assert contents(message) == b"more"


def test_a_small_write_goes_whole_or_not_at_all(rings):
    rings.first.write(bytes(capacity() - 10))
    assert [rings.first.write(bytes(size)) for size in (11, 10, 1)] == [0, 10, 0]


def test_a_reader_is_rung_once_and_only_if_it_has_asked(rings):
    rings.first.write(b"a")
    assert rings.rung_by(rings.first) == 0
    read_all(rings.second)
    assert rings.second.arm() is False
    rings.first.write(b"b")
    rings.first.write(b"c")
    assert rings.rung_by(rings.first) == 1
    assert rings.second.arm() is True


def test_a_writer_is_rung_when_there_is_room_again(rings):
    rings.first.write(b"a")
    read_all(rings.second)
    assert rings.rung_by(rings.second) == 0
    assert rings.first.write(bytes(capacity() + 1)) == capacity()
    read_all(rings.second)
    assert rings.rung_by(rings.second) == 1


@pytest.mark.parametrize("beyond", ["the start", "the room", "half of all numbers"])
def test_an_impossible_position_of_the_writer_is_refused(rings, beyond):
    sender, receiver = acquainted(rings)
    sender.send(b"more")
    written = 2 * len(packed(bytes(HEADER.size), b"more")) + len(b"key4:")
    rings.first.write(bytes(POSITION - written))
    rings.forge(POSITION, {"the start": -1, "the room": capacity() + written, "half of all numbers": 1 << 63}[beyond])
    assert receiver.peek(0.001) is None
    assert rings.second.has_data()  # so that the loop reads, and breaks the link
    with pytest.raises(OSError) as caught:
        read_all(rings.second)
    assert caught.value.errno == errno.EPROTO


@pytest.mark.parametrize("beyond", ["the writer", "the room", "half of all numbers"])
def test_an_impossible_position_of_the_reader_is_refused(rings, beyond):
    room = capacity()
    rings.first.write(bytes(room))
    rings.second.readinto(memoryview(bytearray(POSITION)))
    rings.forge(POSITION, {"the writer": room + 1, "the room": -1, "half of all numbers": 1 << 63}[beyond])
    before = bytes(rings.memory)
    assert End(rings.first).send(b"data") is False
    with pytest.raises(OSError) as caught:
        rings.first.write(b"data")
    assert caught.value.errno == errno.EPROTO
    assert rings.memory == before


def test_a_closed_ring_touches_nothing(rings):
    sender, end = acquainted(rings)
    sender.send(b"more")
    before = bytes(rings.memory)
    rings.second.close()
    assert not (rings.second.has_data() or rings.second.arm() or read_all(rings.second))
    assert end.peek(0.001) is None
    assert end.send(b"data") is False
    with pytest.raises(OSError) as caught:
        rings.second.write(b"data")
    assert caught.value.errno == errno.EBADF
    assert rings.memory == before


def test_the_memory_outlives_a_ring_that_is_closed_while_a_thread_spins_on_it(rings):
    class Owner:
        pass

    owner = Owner()
    end = End(_channel.native.Ring(owner, rings.address, False, -1))
    owner = weakref.ref(owner)
    end.ledger.patience = 30
    spinning = in_background(end.peek, 30)
    eventually(lambda: sys.getrefcount(owner()) > 2)  # the argument's, the ring's and the spinner's
    end.wire.close()
    assert owner() is not None
    rings.first.write(b"data")
    assert spinning.result() is None
    assert owner() is None


@pytest.mark.parametrize("offset", [None, 8])
def test_a_ring_needs_an_aligned_address(rings, offset):
    with pytest.raises(OSError):
        _channel.native.Ring(rings.memory, rings.address + offset if offset else 0, True, -1)
