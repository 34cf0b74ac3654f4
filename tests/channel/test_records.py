"""A line and its stream write and read the same records, and the line takes none that the stream would refuse."""

import copy
import random

import pytest

from tensorlink._links.zmq.stream import ACK, PACKET, RECORDS_FOR_A_KEY, Garbled
from tensorlink._links.zmq.tether import NO_ROOM

from ..links.test_stream import mutated
from .lines import DATA

sealed = pytest.mark.parametrize("secret", [b"a link's secret"], ids=["sealed"])


def twin_of(stream):
    twin = copy.copy(stream)
    twin.kept = stream.kept.copy()
    return twin


def books(stream):
    return stream.sent, stream.received, stream.owed, [*map(bytes, stream.kept)]


def test_a_line_writes_and_keeps_what_its_stream_would(connect):
    end, peer = connect()
    twin = twin_of(end.stream)
    assert end.send(DATA)
    [(_, [record])] = peer.plug.read()
    assert bytes(twin.write(PACKET, [peer.stream.read(record, NO_ROOM)[1]])) == record
    assert books(end.stream) == books(twin)


def test_a_line_reads_no_altered_record_that_its_stream_would_not(connect, secret):
    (end, peer), rng, taken = connect(), random.Random(0), 0
    for _ in range(600):
        assert end.send(DATA) and peer.take() == DATA  # so that there is a record to acknowledge
        twin, data = twin_of(end.stream), rng.randbytes(4)
        assert peer.send(data)
        [(_, [sound])] = end.plug.read()
        # The frame's own fields are the channel's affair, and test_twin.py has those.
        altered = mutated(sound, rng) if secret else mutated(sound[:21], rng) + sound[21:]
        for record in (altered, sound):
            peer.write_parts(record)
            if (got := end.take()) is not None:
                break
            assert end.plug.read() == [(end.identity, [altered])]
            assert books(end.stream) == books(twin)
        assert got == data and twin.read(record, NO_ROOM)[0] == PACKET
        assert books(end.stream) == books(twin)
        taken += record is altered
    assert bool(taken) == (not secret)  # a plain record may have been given a lower count


@sealed
def test_a_line_takes_no_record_twice_and_none_of_its_own(connect):
    end, peer = connect()
    peer.write_parts(record := peer.record(peer.packet(4, DATA)))
    assert end.take() == DATA
    for wrong in (record, end.record(end.packet(4, DATA))):
        peer.write_parts(wrong)
        assert end.peek() is None
        with pytest.raises(Garbled):
            end.left()


@sealed
def test_a_new_key_is_left_to_the_stream(connect):
    end, peer = connect()
    end.stream.kept.clear()
    end.stream.sent = peer.stream.received = RECORDS_FOR_A_KEY - 1
    assert end.send(b"last") and peer.take() == b"last"
    assert not end.send(DATA)
    end.write(b"", ACK)
    assert peer.peek() is None
    peer.read()
    assert end.send(b"next")
    assert peer.take() == b"next"


@sealed
def test_the_cipher_runs_under_the_lock_or_not_at_all(connect):
    def watched(cipher):
        return lambda *arguments: (seen.append((end.lock.locked(), end.ledger.locked)), cipher(*arguments))

    (end, peer), seen = connect(), []
    end.stream.seal, end.stream.open = watched(end.stream.seal), watched(end.stream.open)
    peer.send(b"more")
    with end.lock:  # as by a thread that has yet to tell the ledger
        assert (end.send(DATA), end.peek(), seen) == (False, None, [])
    assert (end.send(DATA), end.take(), peer.take()) == (True, b"more", DATA)
    assert (seen, end.lock.locked(), end.ledger.locked) == ([(True, True)] * 2, False, False)


@sealed
def test_a_line_that_has_failed_to_seal_a_frame_stays_closed(connect):
    def fail(*_):
        raise MemoryError

    end, peer = connect()
    end.stream.seal, before = fail, books(end.stream)
    with pytest.raises(MemoryError):
        end.send(DATA)
    end.wire.attach(end.plug.direct, end.identity)
    assert (end.wire.has_failed, end.send(DATA), peer.plug.read()) == (True, False, [])
    assert (books(end.stream), end.lock.locked(), end.ledger.locked) == (before, False, False)
