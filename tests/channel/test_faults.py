"""Peers that are killed, or write nonsense, while messages go without the lock."""

import itertools

import pytest

import tensorlink as tl
from tensorlink._channel import MESSAGE, REPLY
from tensorlink._channel.twin import HEADER, TABLE_SIZE, UNNUMBERED
from tensorlink._links.zmq.stream import CHUNK
from tensorlink._values.encode import flatten

from ..support.helpers import eventually
from ..support.insides import core, frame, locked, packet, peers, raw_writer
from .traffic import be_patient, echo, number_of, numbered, receive_numbers, send_numbers, takes, until, warm_up


def play(client):
    """With `echo`, until some of the answers have come without the lock."""
    be_patient(client)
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


DATA, LAYOUT = numbered(5).numpy().tobytes(), flatten(numbered(5)).layout


def spelled_out(peer, **changes):
    return frame(MESSAGE, peer.sent + 1, **{"id": 1 << 30, "key": b"k", "layout": LAYOUT} | changes)


def by_number(peer, kind=MESSAGE, key=0, layout=0, skipped=0, received=0, acks=()):
    """One that could be read without the lock, since it names the link's first key and layout by their numbers."""
    header = HEADER.pack(kind, 0, len(acks), key, layout, 0, 0, peer.sent + 1 + skipped, received, 1 << 30)
    return header + b"".join(id.to_bytes(8, "little") for id in acks)


# The arguments of `packet`.
NONSENSE = {
    "an ack for no message": lambda peer: (by_number(peer, acks=[1 << 40]), DATA),
    "a reply to no message": lambda peer: (by_number(peer, kind=REPLY), DATA),
    "an unknown kind": lambda peer: (by_number(peer, kind=9), DATA),
    "an unknown key": lambda peer: (by_number(peer, key=9), DATA),
    "a key beyond the table": lambda peer: (by_number(peer, key=TABLE_SIZE), DATA),
    "an unknown layout": lambda peer: (by_number(peer, layout=9), DATA),
    "a layout beyond the table": lambda peer: (by_number(peer, layout=TABLE_SIZE), DATA),
    "no layout": lambda peer: (by_number(peer, layout=UNNUMBERED), b""),
    "a frame skipped": lambda peer: (by_number(peer, skipped=1), DATA),
    "word of a frame that was not sent": lambda peer: (by_number(peer, received=1 << 40), DATA),
    "a payload too short": lambda peer: (by_number(peer), b"x"),
    "a payload too long": lambda peer: (by_number(peer), bytes(1000)),
    "a key that is no text": lambda peer: (spelled_out(peer, key=b"\xff"), DATA),
    "a layout that is none": lambda peer: (spelled_out(peer, layout=b"\xc1"), DATA),
    "no header": lambda peer: (b"\x01",),
}


@pytest.mark.parametrize("forge", [by_number, spelled_out])
def test_a_forged_frame_that_keeps_the_rules_is_read_once(a, b, forge):
    warm_up(a, b)
    with locked(a):
        [peer] = peers(a)
        for _ in range(2):
            raw_writer(peer.link)(packet(peer.link, forge(peer), DATA))
        assert number_of(b.recv("k")) == 5
        with pytest.raises(tl.LinkTimeout):
            b.recv("k", timeout=0.02)


@pytest.mark.parametrize("case", NONSENSE)
def test_nonsense_breaks_only_its_link(a, b, join, case):
    bystander = join("bystander")
    warm_up(bystander, b, "aside")
    warm_up(a, b)
    with locked(a):
        [peer] = peers(a)
        raw_writer(peer.link)(packet(peer.link, *NONSENSE[case](peer)))
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")
    eventually(lambda: len(peers(b)) == 1)
    warm_up(bystander, b, "aside")


def test_a_payload_that_never_comes_breaks_the_link(a, b, route):
    warm_up(a, b)
    with locked(a):
        [peer] = peers(a)
        raw_writer(peer.link)(packet(peer.link, by_number(peer), size=len(DATA)))
        if route == "zmq":  # where it might follow in chunks, until the next packet shows that it does not
            raw_writer(peer.link)(packet(peer.link, by_number(peer), DATA))
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")


@pytest.mark.parametrize("route", ["shm"])
def test_an_endless_packet_breaks_the_link(a, b):
    warm_up(a, b)
    peers(a)[0].wire.write(b"\xff" * 12)
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")


@pytest.mark.parametrize("route", ["zmq"])
@pytest.mark.parametrize("error", [-1, 1])
def test_a_chunk_of_the_wrong_size_is_never_handed_out(a, b, join, error):
    size, bystander = numbered(5).nbytes, join("bystander")
    warm_up(bystander, b, "aside")
    warm_up(a, b)
    with locked(a):
        [peer] = peers(a)
        raw_writer(peer.link)(packet(peer.link, by_number(peer), size=size))
        peer.link._tether.write(CHUNK, [bytes(size + error)])
        raw_writer(peer.link)(b"\xc1" * 8)
    bystander.send("aside", numbered(7))
    with pytest.raises(tl.PeerLost, match="malformed"):
        b.recv("k")
    assert number_of(b.recv("aside")) == 7
