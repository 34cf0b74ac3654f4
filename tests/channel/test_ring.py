"""Two streams of bytes in shared memory, and their bells."""

import errno
import random
import sys
import weakref

import pytest

from ..support.helpers import eventually, in_background
from .parts import End, capacity, packet, read_all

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
    sender, receiver, room = End(rings.first), End(rings.second), capacity()
    payload = bytes(range(1, 21))
    sender.send(payload)
    size = len(read_all(rings.second))
    for number in range(size + 2):  # each lap ends one byte earlier
        assert rings.first.write(bytes(room - size - 1)) == len(read_all(rings.second)) == room - size - 1
        assert sender.send(payload, id=number)
        assert receiver.take(len(payload)) == (True, payload)
    assert receiver.receipts == list(range(size + 2))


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
    rings.first.write(packet(b"data").ljust(POSITION, b"\0"))
    rings.forge(POSITION, {"the start": -1, "the room": capacity() + 1, "half of all numbers": 1 << 63}[beyond])
    assert End(rings.second).take(4, patience=0.001) == (False, bytes(4))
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
    end = End(rings.second)
    rings.first.write(packet(b"data"))
    before = bytes(rings.memory)
    rings.second.close()
    assert not (rings.second.has_data() or rings.second.arm() or read_all(rings.second) or end.permit.holds)
    assert end.take(4, patience=0.001) == (False, bytes(4))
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
    spinning = in_background(end.take, 4, patience=30)
    eventually(lambda: sys.getrefcount(owner()) > 2)  # the argument's, the ring's and the spinner's
    end.ring.close()
    assert owner() is not None
    rings.first.write(packet(b"data"))
    assert spinning.result() == (False, bytes(4))
    assert owner() is None


@pytest.mark.parametrize("offset", [None, 8])
def test_a_ring_needs_an_aligned_address(rings, offset):
    with pytest.raises(OSError):
        _channel.native.Ring(rings.memory, rings.address + offset if offset else 0, True, -1)
