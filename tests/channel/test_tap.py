"""Taps and lines on sockets of the test's own, without a client around them."""

import gc
import sys
import tracemalloc
import weakref
from types import SimpleNamespace

import msgpack
import pytest
import zmq

from .parts import End, message

ROUNDS = 200


@pytest.fixture
def it():
    """A tapped ROUTER socket with a permit for the connection "peer", and two sockets that have dialled it."""
    with zmq.Context() as context:
        router, peer, stranger = (context.socket(kind) for kind in (zmq.ROUTER, zmq.DEALER, zmq.DEALER))
        router.bind("inproc://tap")
        for socket, identity in [(peer, b"peer"), (stranger, b"stranger")]:
            socket.identity = identity
            socket.connect("inproc://tap")
            socket.send(b"")
            router.recv_multipart()
        it = SimpleNamespace(router=router, peer=peer, stranger=stranger, reports=[], chunk=bytearray(1000))
        it.tap = _channel.native.Tap(router.underlying, router.fileno(), lambda: it.reports.append(None))
        it.line = _channel.native.Line(it.tap, b"peer", -1, 0)
        it.end = End(it.line)
        yield it
        it.tap.close()
        context.destroy(linger=0)


def packed(*fields, **named):
    return msgpack.packb(message(*fields, **named))


def test_a_payload_may_be_inside_the_packet_or_attached(it):
    it.peer.send(packed(b"data"))
    it.peer.send_multipart([packed(1000), b"x" * 1000])
    assert [it.end.take(4), it.end.take(1000)] == [(True, b"data"), (True, b"x" * 1000)]
    assert it.tap.held() is None


def test_a_declined_message_is_held_for_python_and_reported_once(it):
    it.peer.send(data := packed(b"data", key="another"))
    assert [it.end.take(4)[0] for _ in range(3)] == [False] * 3
    assert (len(it.reports), it.tap.held(), it.tap.pop(), it.tap.held()) == (1, b"peer", data, None)


def test_the_body_of_another_connections_message_stays_in_the_socket(it):
    it.stranger.send(data := packed(b"data"))
    assert it.end.take(4)[0] is False
    assert (it.tap.held(), it.tap.pop(), it.router.recv()) == (b"stranger", None, data)


def test_input_whose_signal_a_send_may_have_swallowed_is_reported(it):
    it.peer.send(b"waiting")
    assert it.end.send(b"data")
    assert len(it.reports) == 1
    assert msgpack.unpackb(it.peer.recv(), use_list=False) == message(b"data")


def test_a_bad_attachment_does_not_cost_the_next_message(it):
    it.peer.send_multipart([packed(1000), b"short"])
    assert it.end.take(1000)[0] is False
    it.stranger.send(b"next")
    assert it.end.take(1000)[0] is False
    assert it.tap.pop() == packed(1000)
    assert not it.router.rcvmore
    assert it.router.recv_multipart() == [b"stranger", b"next"]


def test_a_closed_tap_moves_nothing(it):
    it.peer.send(packed(b"data"))
    it.tap.close()
    assert (it.end.take(4)[0], it.end.send(b"data"), it.end.journal) == (False, False, [])


def use_everything(it):
    it.peer.send_multipart([packed(1000), it.chunk])
    it.peer.send(packed(b"data", key="another"))
    assert it.end.take(1000, patience=1e-6)[0] and not it.end.take(4)[0] and it.tap.held() and it.tap.pop()
    assert it.end.send(it.chunk)
    it.line.send_chunks(b"header", memoryview(it.chunk), True)
    assert it.line.await_loans(0)
    it.peer.recv()
    assert it.peer.recv_multipart() == [b"header", it.chunk]
    _channel.native.Line(it.tap, b"other", -1, 0).close()
    _channel.native.Tap(it.router.underlying, -1, it.reports).close()
    it.end.forget()
    it.reports.clear()


def test_the_calls_leak_nothing(it):
    def references():
        return [sys.getrefcount(each) for each in (*vars(it).values(), it.end.terms)]

    use_everything(it)
    before = references()
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            use_everything(it)
        gc.collect()
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < ROUNDS * sys.getsizeof(object())
    assert references() == before


def test_a_cycle_through_a_line_is_collected(it):
    def holder():
        pass

    holder.line = _channel.native.Line(_channel.native.Tap(it.router.underlying, -1, holder), b"", -1, 0)
    holder = weakref.ref(holder)
    gc.collect()
    assert holder() is None
