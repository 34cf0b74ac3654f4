"""Peers that are killed, or write nonsense, while the accelerator is at work."""

import itertools

import pytest

import tensorlink as tl
from tensorlink._values.encode import lone_layout
from tensorlink_server.wire.protocol import pack

from ..support.helpers import eventually
from ..support.insides import core, locked, peers, raw_writer
from .parts import message
from .traffic import echo, number_of, numbered, receive_numbers, send_numbers, takes, until, warm_up


def play(client):
    """With `echo`, until the accelerator has taken some of the answers."""
    before = takes(client)
    for number in until(lambda: takes(client) > before + 20):
        client.send("ping", numbered(number))
        assert number_of(client.recv("pong")) == number


def echo_then_send(client, numbers):
    echo(client)
    send_numbers(client, "pong", numbers)


@pytest.mark.parametrize("route", ["shm"])
def test_what_a_killed_sender_has_left_in_the_ring_arrives_before_the_error(a, spawn):
    remote = spawn("sender")
    remote.start(echo_then_send, range(100))
    play(a)
    a.send("ping", None)
    remote.result()
    remote.kill()
    assert receive_numbers(a, "pong", 100) == list(range(100))
    with pytest.raises(tl.PeerLost, match="sender"):
        a.recv("pong")


def test_a_sender_that_is_killed_in_mid_stream_leaves_no_gap_and_no_torn_message(a, spawn):
    remote = spawn("sender", max_pending_bytes=100_000)
    remote.start(send_numbers, "k", range(1 << 60), 1000)
    expected = itertools.count()
    for _ in until(lambda: takes(a) > 200):
        assert number_of(a.recv("k")) == next(expected)
    remote.kill()
    with pytest.raises(tl.PeerLost, match="sender"):
        for number in expected:
            assert number_of(a.recv("k")) == number


def test_a_loop_of_sends_ends_when_the_receiver_is_killed(a, spawn, sends):
    remote = spawn("receiver")
    remote.start(echo)
    play(a)
    remote.freeze()
    before = sends.count
    send_numbers(a, "ping", range(10))
    assert sends.count > before
    remote.kill()
    with pytest.raises(tl.PeerLost, match="may never have been read"):
        for number in until(lambda: False):
            a.send("ping", numbered(number))
    with pytest.raises(tl.PeerLost, match="no sender"):
        a.recv("pong")
    successor = spawn("successor")
    successor.start(echo)
    play(a)


def test_a_busy_link_hides_neither_another_peers_messages_nor_its_death(a, spawn):
    busy, other = spawn("busy"), spawn("other")
    busy.start(echo)
    play(a)
    first, second = a.irecv("other"), a.irecv("other")
    other.start(send_numbers, "other", [7])
    for _ in until(lambda: first._operation.done):  # `done()` would read the sockets itself
        play(a)
    other.kill()
    for _ in until(lambda: len(core(a).peers) == 1):
        play(a)
    assert number_of(first.wait()) == 7
    with pytest.raises(tl.PeerLost, match="other"):
        second.wait()


def forged(**changes):
    tensor = numbered(5)
    fields = {"payload": tensor.numpy().tobytes(), "key": "k", "layout": lone_layout(tensor)[0]}
    return pack(message(**fields | changes))


NONSENSE = {
    "a receipt for no message": lambda: [forged(receipts=[1 << 40])],
    "two such messages": lambda: [forged(receipts=[1 << 40])] * 2,
    "a layout that is none": lambda: [forged(layout=b"\xc1")],
    "an empty layout": lambda: [forged(layout=b"")],
    "a payload too short": lambda: [forged(payload=b"x")],
    "a payload too long": lambda: [forged(payload=bytes(1000))],
    "a payload that never comes": lambda: [forged(payload=numbered(5).nbytes)],
    "no packet": lambda: [b"\x01"],
}


@pytest.mark.parametrize("case", NONSENSE)
def test_nonsense_breaks_only_its_link(a, b, join, case):
    bystander = join("bystander")
    warm_up(bystander, b, "aside")
    packets = NONSENSE[case]()
    warm_up(a, b)
    with locked(a):
        for packet in packets:
            raw_writer(peers(a)[0].link)(packet)
    with pytest.raises(tl.PeerLost, match="malformed"):
        for _ in range(3):  # the accelerator hands a message out before its receipts are checked
            assert number_of(b.recv("k")) == 5
    eventually(lambda: len(peers(b)) == 1)
    warm_up(bystander, b, "aside")


@pytest.mark.parametrize("route", ["shm"])
def test_an_endless_packet_breaks_the_link(a, b):
    warm_up(a, b)
    peers(a)[0].link._pipes._ring.write(b"\xff" * 8)
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")


@pytest.mark.parametrize("route", ["zmq"])
@pytest.mark.parametrize("error", [-1, 1])
def test_an_attachment_of_the_wrong_size_is_never_handed_out(a, b, join, error):
    size, bystander = numbered(5).nbytes, join("bystander")
    warm_up(bystander, b, "aside")
    warm_up(a, b)
    with locked(a):
        connection = peers(a)[0].link._connection
        connection.send(forged(payload=size), memoryview(bytes(size + error)))
        connection.send(b"\xc1" * 8)
    bystander.send("aside", numbered(7))
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")
    assert number_of(b.recv("aside")) == 7
