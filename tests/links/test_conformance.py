"""What every transport must do. Each test runs on all of them, and those with `run` also between processes."""

import functools
import gc
import os
import socket

import pytest
import torch

from tensorlink._base.limits import INLINE_BYTES
from tensorlink._links.zmq.link import CHUNK_BYTES
from tensorlink._memory.copying import BRIEF_BYTES, TWO_CORES_FROM_BYTES
from tensorlink._memory.pool import WORTH_RECLAIMING_BYTES

from ..support.helpers import BETWEEN_PROCESSES, assert_same_bits, eventually, in_background
from ..support.insides import connector, peers

pytestmark = pytest.mark.with_nccl

KIB, MIB = 1 << 10, 1 << 20


def pattern(size, seed=0):
    return torch.arange(251, dtype=torch.uint8).add(seed).repeat(size // 251 + 1)[:size]


def test_the_named_transport_carries_the_message(pair, transport):
    a, b = pair
    a.send("k", torch.ones(10))
    b.recv("k")
    for stats in (a.stats()["k"], b.stats()["k"]):
        assert (stats.transport, stats.messages, stats.bytes) == (transport, 1, 40)


SIZES = [
    0,
    1,
    *(
        edge + step
        for edge in (INLINE_BYTES, 64 * KIB, BRIEF_BYTES, CHUNK_BYTES, WORTH_RECLAIMING_BYTES, TWO_CORES_FROM_BYTES)
        for step in (-1, 0, 1)
    ),
]


def send_sizes(client):
    for size in SIZES:  # before the key is matched, and then after
        client.send("k", pattern(size, size % 7))
    client.recv("matched")
    for size in SIZES:
        client.send("k", pattern(size, size % 7))


def check_sizes(client):
    def check():
        return [torch.equal(client.recv("k"), pattern(size, size % 7)) for size in SIZES]

    first = check()
    client.send("matched", None)
    return first + check()


def test_sizes_either_side_of_every_threshold_arrive_in_order(run):
    assert run(send_sizes, check_sizes)[1] == [True] * len(SIZES) * 2


@pytest.mark.parametrize("size", [100, 63 * KIB, 65 * KIB, 64 * MIB])
def test_a_send_captures_the_value_before_and_after_the_key_is_matched(pair, size):
    a, b = pair
    for _ in range(2):
        w = pattern(size)
        a.send("w", w)
        w.zero_()
        assert torch.equal(b.recv("w"), pattern(size))


@pytest.mark.parametrize("step", [1, 2])
def test_a_send_captures_several_large_tensors_and_the_gaps_between_them(pair, step):
    a, b = pair
    a.send("k", None)
    b.recv("k")

    def value():
        sizes = [2 * MIB + 1, 3, 9 * MIB + 5, 300 * KIB]
        return [pattern(size, size % 7).view(torch.int8)[:: step if size == 3 else 1] for size in sizes]

    a.send("k", sent := value())
    for tensor in sent:
        tensor.zero_()
    assert all(map(torch.equal, b.recv("k"), value()))


def test_a_very_large_snapshot_is_not_held_beside_zeromqs_copy(join, monkeypatch):
    monkeypatch.setattr("tensorlink._memory.blocks._TOO_LARGE_TO_HOLD_TWICE", 4 * MIB)
    a, b = join(transport=["shm", "zmq"]), join(transport="zmq")
    a.send("k", pattern(8 * MIB + 1))
    a.send("k", pattern(MIB, 1))  # unmatched, so they lie side by side
    [segment] = connector(a).default_pool._segments
    assert os.fstat(segment.fd).st_blocks * 512 > 9 * MIB
    assert torch.equal(b.recv("k"), pattern(8 * MIB + 1)) and torch.equal(b.recv("k"), pattern(MIB, 1))
    assert os.fstat(segment.fd).st_blocks * 512 < 5 * MIB


@pytest.mark.parametrize("size", [100, MIB])
def test_a_received_tensor_outlives_later_traffic_and_both_clients(pair, size):
    a, b = pair
    a.send("k", pattern(size))
    view = b.recv("k")[1:]  # only a view keeps the storage alive
    for seed in range(1, 20):
        a.send("k", pattern(size, seed))
        b.recv("k").zero_()
    a.close()
    b.close()
    gc.collect()
    assert torch.equal(view.add_(1), pattern(size, 1)[1:])


def ring_member(size, client):
    me = int(client.name[-1])
    client.send(f"to{(me + 1) % size}", torch.tensor(float(me)).expand(256 * MIB // 4))
    return tuple(map(int, client.recv(f"to{me}").aminmax()))


@pytest.mark.slow
@pytest.mark.both_paths
@pytest.mark.parametrize("size", [2, 3])
def test_everybody_sends_256_mib_first(run, size):
    results = run(*[functools.partial(ring_member, size)] * size)
    assert results == [((me - 1) % size,) * 2 for me in range(size)]


def test_a_send_that_waits_for_credit_has_captured_its_value_too(join, transport):
    a, b = join(transport=transport, max_pending_bytes=0), join(transport=transport)
    a.send("k", None)
    b.recv("k")
    a.send("k", None)
    handle = a.isend("k", pattern(MIB))  # the only reference to it
    scribbled = [torch.zeros(MIB, dtype=torch.uint8) for _ in range(4)]
    assert b.recv("k") is None and torch.equal(b.recv("k"), pattern(MIB)) and handle.wait() == scribbled[0][0]


def test_keys_are_received_in_any_order(pair):
    a, b = pair
    a.send("a", torch.zeros(MIB))
    a.send("b", torch.ones(MIB))
    assert (b.recv("b")[0], b.recv("a")[0]) == (1, 0)


@pytest.mark.parametrize("transport", BETWEEN_PROCESSES)
def test_a_burst_larger_than_any_socket_buffer(spawn, join, transport):
    a, b = join(transport=transport), spawn("b")
    a.send("k", 0)
    b.call("recv", "k")
    b.freeze()
    for seed in range(600):
        a.send("k", pattern(30 * KIB if seed % 100 else MIB, seed % 5))
    b.thaw()
    assert b.call(check_burst)


def test_a_burst_of_more_segments_than_the_socket_holds_descriptors(spawn, join, monkeypatch):
    monkeypatch.setattr("tensorlink._memory.pool.SEGMENT_BYTES", 64 * KIB)
    a, b = join(transport="shm"), spawn("b")
    a.send("k", 0)
    b.call("recv", "k")
    pipes = peers(a)[0].link._pipes
    pipes._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    b.freeze()
    for seed in range(50):
        a.send("k", pattern(64 * KIB, seed))
    assert pipes._backlog
    b.thaw()
    assert all(torch.equal(b.call("recv", "k"), pattern(64 * KIB, seed)) for seed in range(50))


def check_burst(client):
    return all(torch.equal(client.recv("k"), pattern(30 * KIB if n % 100 else MIB, n % 5)) for n in range(600))


def test_first_contact_from_both_sides_at_once(join, transport):
    for attempt in range(8):
        a, b = (join(transport=transport, group=str(attempt)) for _ in range(2))
        to_a, to_b = a.irecv("a"), b.irecv("b")
        in_background(a.send, "b", 1)
        b.send("a", 2)
        assert (to_b.wait(), to_a.wait()) == (1, 2)
        assert len(peers(a)) == len(peers(b)) == 1


def test_odd_dtypes_and_shapes(pair):
    a, b = pair
    dtypes = [torch.int16, torch.bool, torch.float8_e4m3fn, torch.complex64]
    for shape in [(), (0,), (3, 0, 2), (5, 3), (300, 300)]:
        sent = [(torch.rand(shape) * 3).floor().to(dtype) for dtype in dtypes]
        for value in [*sent, sent]:
            a.send("k", value)
        for got, expected in zip([b.recv("k") for _ in sent] + b.recv("k"), sent * 2, strict=True):
            assert_same_bits(got, expected)


def test_results_that_are_not_contiguous(pair):
    a, b = pair
    x = torch.randn(200, 150)
    for sent in [*torch.linalg.qr(x), x.T, x[::3, 5:9], torch.ones(()).expand(200, 150)]:
        a.send("k", sent)
        assert_same_bits(b.recv("k"), sent)


@pytest.mark.slow
def test_a_state_dict_of_100_000_tensors(pair):
    a, b = pair
    a.send("k", {f"layer.{i}": row for i, row in enumerate(torch.arange(100_000.0)[:, None])})
    assert torch.equal(torch.cat(list(b.recv("k").values())), torch.arange(100_000.0))


HUGE = pytest.mark.skipif("HUGE_TESTS" not in os.environ, reason="needs 20 GiB of memory; set HUGE_TESTS=1")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("gib", [2, pytest.param(8, marks=HUGE)])
def test_gigabytes(pair, gib):
    a, b = pair
    row = torch.arange(MIB // 8, dtype=torch.float64)
    a.send("k", [row.expand(gib * 1024 + 1, -1), row])
    big, last = b.recv("k", timeout=200)
    assert big.nbytes > gib << 30 and torch.equal(last, row)
    assert all(torch.equal(each, row) for each in big)


def test_steady_traffic_reuses_memory(pair):
    a, b = pair
    addresses = set()
    for _ in range(50):
        a.send("ping", torch.ones(MIB, dtype=torch.int32))
        addresses.add(b.recv("ping").data_ptr())
        b.send("pong", None)
        a.recv("pong")
    assert len(addresses) <= 4


def test_idle_pools_give_their_memory_back(pair, monkeypatch):
    monkeypatch.setattr("tensorlink._memory.pool.IDLE_SECONDS", 0.1)
    a, b = pair
    a.send("k", torch.ones(MIB, dtype=torch.int32))
    b.recv("k")
    pools = [pool for c in pair for pool in connector(c).pools]
    eventually(lambda: not any(pool._segments for pool in pools))
    a.send("k", torch.ones(MIB))
    assert b.recv("k").sum() == MIB
