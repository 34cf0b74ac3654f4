"""Clients whose ZeroMQ links are written and read without the lock, from either kind of socket."""

import pytest
import torch

import tensorlink as tl
from tensorlink._calls import replies, send
from tensorlink._links.zmq.connections import Accepted, Dialled
from tensorlink._links.zmq.stream import CHUNK, PACKET

from ..support.helpers import eventually, in_background
from ..support.insides import locked, packet, peers
from .parts import Record
from .test_faults import DATA, by_number
from .test_unlocked import count_calls, until_steady
from .traffic import (
    assert_settled,
    be_patient,
    number_of,
    numbered,
    receive_numbers,
    send_numbers,
    takes,
    until,
    warm_up,
)

KIB = (1 << 10) // numbered(0, 1).nbytes  # in elements


@pytest.fixture
def route():
    return "zmq"


@pytest.fixture(params=[False, True], ids=["plain", "sealed"])
def a(request, join):
    return join("a", transport="zmq", encrypt=request.param)


@pytest.fixture(params=[Dialled, Accepted], ids=["b dials", "b listens"])
def linked(request, a, b):
    """Whoever sends first dials. `a` has defined nothing but the key "k" and the layout of `numbered`."""
    if request.param is Dialled:
        warm_up(b, a, "back")
    warm_up(a, b)
    be_patient(b)
    assert type(peers(b)[0].link._tether.connection) is request.param


pytestmark = pytest.mark.usefixtures("linked")


@pytest.mark.parametrize("size", [1, 255 * KIB, 256 * KIB, 1024 * KIB])
def test_a_message_and_its_gradient_are_read_without_the_lock(a, b, size):
    def is_unlocked(number):
        before, x = takes(a) + takes(b), torch.ones(size, dtype=torch.float64, requires_grad=True)
        token = a.send("k", x)
        (b.recv("k") * number).sum().backward()
        token.backward()
        assert x.grad.min() == x.grad.max() == number
        return takes(a) + takes(b) == before + 2

    be_patient(a)
    until_steady(is_unlocked, in_a_row=1)
    assert_settled(a, b)


@pytest.mark.parametrize("size", [1, 255 * KIB, 256 * KIB])
def test_a_message_and_its_gradient_are_written_without_the_lock(a, b, monkeypatch, size):
    def is_unlocked(_):
        before, x = len(locks), torch.ones(size, dtype=torch.float64, requires_grad=True)
        token = a.send("k", x)
        b.recv("k").backward(x.detach())
        token.backward()
        return len(locks) == before

    locks = count_calls(monkeypatch, (send, "submit"), (replies, "_submit_reply"))
    until_steady(is_unlocked, in_a_row=1)


@pytest.mark.parametrize("sizes", [(200, 200), (300, 600), (500, 0), (1000, 40)], ids=str)
def test_a_payload_in_several_pieces_arrives(a, b, sizes):
    before = takes(b)
    rounds = until(lambda: takes(b) > before + 5) if sum(sizes) < 1024 else range(5)  # beyond that, only the link reads
    for number in rounds:
        a.send("k", sent := [numbered(number + index, size * KIB + 1) for index, size in enumerate(sizes)])
        assert all(map(torch.equal, b.recv("k"), sent))


def test_peers_that_share_a_socket_each_keep_their_order(a, b, join):
    senders = {key: join(key, transport="zmq") for key in ("one", "other")} | {"k": a}
    for key, sender in senders.items():
        warm_up(sender, b, key)
    before = takes(b)
    for _ in until(lambda: takes(b) > before + 50):
        sending = [in_background(send_numbers, sender, key, range(20)) for key, sender in senders.items()]
        received = [[receive_numbers(b, key, 1)[0] for key in senders] for _ in range(20)]
        assert received == [[number] * 3 for number in range(20)]
        assert [each.result() for each in sending] == [None] * 3
    assert_settled(*senders.values())


SIZE = len(DATA)

# The size that is announced, what follows the frame in its record, and the chunks. A sound packet comes after each.
FORGERIES = {
    "no chunk": (SIZE, b"", []),
    "an empty chunk": (SIZE, b"", [b""]),
    "a long chunk": (SIZE, b"", [DATA + b"x"]),
    "a short chunk, and a whole one": (SIZE, b"", [DATA[1:], DATA]),
    "a long chunk, and a whole one": (SIZE, b"", [DATA + b"x", DATA]),
    "half of a payload, and the rest in a chunk": (SIZE, DATA[:64], [DATA[64:]]),
    "a payload of another size": (SIZE + 1, b"", [DATA + b"x"]),
    "an endless payload": (SIZE + (1 << 63), b"", [DATA]),
}
SURPLUS = {"after a payload": (SIZE, DATA, [b"x"]), "after the last chunk": (SIZE, b"", [DATA, b"x"])}


def forge(a, b, size, payload, chunks):
    """The channel has looked at the packet before the link does."""
    with locked(a), locked(b):
        [peer], [theirs] = peers(a), [each for each in peers(b) if each.info.name == "a"]
        tether, ledger = peer.link._tether, b._member.ledger
        tether.write(PACKET, [packet(peer.link, by_number(peer), payload, size)])
        for chunk in chunks:
            tether.write(CHUNK, [chunk])
        tether.write(PACKET, [packet(peer.link, by_number(peer, skipped=1), DATA)])
        direct = theirs.link._tether.connection.direct
        ledger.locked = False  # while the lock itself keeps the background thread out
        eventually(lambda: theirs.wait(Record(), 0.0) or direct.held() is not None)
        ledger.locked = True


@pytest.mark.parametrize("case", FORGERIES | SURPLUS)
def test_a_forged_packet_breaks_only_its_link(a, b, join, case):
    bystander = join("bystander", transport="zmq")
    warm_up(bystander, b, "aside")
    forge(a, b, *(FORGERIES | SURPLUS)[case])
    send_numbers(bystander, "aside", range(3))
    with pytest.raises(tl.PeerLost, match="malformed" if case in FORGERIES else None):
        for _ in range(2 if case in SURPLUS else 1):  # the frame before a surplus chunk is sound
            assert number_of(b.recv("k")) == 5
    assert receive_numbers(b, "aside", 3) == [0, 1, 2]
    eventually(lambda: len(peers(b)) == 1)
    warm_up(bystander, b, "aside")
