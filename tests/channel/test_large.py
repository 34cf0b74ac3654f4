"""Over ZeroMQ a large tensor is copied into records as it is sent, and `send` never waits for the network."""

import pytest
import torch

import tensorlink as tl

from ..support.helpers import in_background
from .traffic import echo, number_of, numbered, receive_numbers, takes, until, warm_up

MIB = (1 << 20) // numbered(0, 1).nbytes  # in elements
SIZES = {"in one chunk": MIB, "in chunks": 9 * MIB + 1}
MOSTLY_ONE_CHUNK = ["in one chunk", pytest.param("in chunks", marks=pytest.mark.slow)]


@pytest.fixture
def route():
    return "zmq"


@pytest.fixture(params=["dials", "listens"])
def reader(request, a, spawn):
    """Linked to `a`, which has the one kind of socket or the other."""
    remote = spawn("reader")
    if request.param == "listens":
        remote.call("send", "hello", None)
        a.recv("hello")
    a.send("k", None)
    remote.call("recv", "k")
    return remote


def read_numbers(client, count):
    """Each is -1 if the tensor is not the same throughout."""
    tensors = (client.recv("k") for _ in range(count))
    return [int(tensor[0]) if tensor.min() == tensor.max() else -1 for tensor in tensors]


def send_and_overwrite(client, source, numbers):
    for number in numbers:
        client.send("k", source.fill_(number))
        source.fill_(-2)


def send_once(client, reader, source):
    """So that its layout is known, and the link has records to fill again."""
    reader.start(read_numbers, 1)
    send_and_overwrite(client, source, [7])
    assert reader.result() == [7]


@pytest.mark.parametrize("size", SIZES)
def test_a_tensor_may_be_overwritten_as_soon_as_send_returns(a, reader, size):
    source = numbered(0, SIZES[size])
    send_once(a, reader, source)
    reader.start(read_numbers, 20)
    send_and_overwrite(a, source, range(20))
    assert reader.result() == list(range(20))


@pytest.mark.parametrize("size", MOSTLY_ONE_CHUNK)
def test_send_does_not_wait_for_a_frozen_peer(a, reader, size):
    source = numbered(0, SIZES[size])
    send_once(a, reader, source)
    count = 80 * MIB // len(source)  # more than the system's buffers hold
    reader.freeze()
    send_and_overwrite(a, source, range(count))
    reader.thaw()
    assert reader.call(read_numbers, count) == list(range(count))
    send_once(a, reader, source)


def test_nor_behind_a_queue_of_small_messages(a, reader):
    source = numbered(0, MIB)
    send_once(a, reader, source)
    reader.freeze()
    send_and_overwrite(a, numbered(0, MIB // 8), range(640))
    send_and_overwrite(a, source, [640])
    reader.thaw()
    assert reader.call(read_numbers, 641) == list(range(641))


def test_nor_behind_a_long_layout(a, reader):
    source, texts = numbered(0, MIB), [f"{number:0200}" for number in range(30_000)]
    send_once(a, reader, source)
    reader.freeze()
    a.send("k", [source.fill_(3), texts])
    source.fill_(-2)
    reader.thaw()
    tensor, its_texts = reader.call("recv", "k")
    assert (number_of(tensor), its_texts) == (3, texts)


@pytest.mark.parametrize("size", SIZES)
def test_a_sealed_tensor_may_be_overwritten_too(join, size):
    a, b = (join(transport="zmq", encrypt=True) for _ in range(2))
    for number in range(5):
        for sender, receiver, key in [(a, b, "there"), (b, a, "back")]:
            sender.send(key, source := numbered(number, SIZES[size]))
            source.fill_(-2)
            assert torch.equal(receiver.recv(key), source.fill_(number))


@pytest.mark.parametrize("size", MOSTLY_ONE_CHUNK)
def test_a_peer_that_is_killed_among_the_sends_ends_them(a, reader, size):
    source = numbered(0, SIZES[size])
    send_once(a, reader, source)
    reader.start(read_numbers, 5)
    sending = in_background(send_and_overwrite, a, source, range(1 << 60))
    reader.result()
    reader.kill()
    with pytest.raises(tl.PeerLost, match="reader"):
        sending.result()


def test_a_whole_chunk_may_follow_a_small_message(a, spawn):
    spawn("echo").start(echo)
    for sent in [numbered(0), torch.randint(100, (MIB,))] * 5:
        a.send("ping", sent)
        assert torch.equal(a.recv("pong"), sent)


def test_messages_that_are_read_on_the_way_to_another_are_not_forgotten(b, join):
    """All who have dialled a client share its socket."""
    one, other = join("one"), join("other")
    warm_up(other, b, "aside")
    for number in until(lambda: takes(b) > 200):
        warm_up(one, b)
        other.send("aside", numbered(number))
        one.send("second key", numbered(number))
        one.send("k", numbered(number))
        assert [number_of(b.recv(key)) for key in ("k", "aside", "second key")] == [number] * 3
    one.send("k", numbered(7))
    assert receive_numbers(b, "k", 1) == [7]
