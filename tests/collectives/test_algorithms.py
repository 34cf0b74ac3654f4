"""The algorithms alone, on threads whose sends wait as long as any client's can."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensorlink import _collectives as collectives
from tensorlink._collectives import peers as cutting
from tensorlink._collectives import rings, trees

SIZES = [1, 2, 3, 4, 5, 7]
LENGTHS = [0, 1, 6, 17, 97]  # on both sides of the limits below
PATIENCE = 20


@pytest.fixture(autouse=True)
def tiny_limits(monkeypatch):
    monkeypatch.setattr(cutting, "PIECE_BYTES", 64)
    monkeypatch.setattr(rings, "PIECE_BYTES", 64)
    monkeypatch.setattr(rings, "SMALL_BYTES", 48)
    monkeypatch.setattr(trees, "SMALL_BYTES", 48)


class Strict:
    """A send waits until this rank's last message has been received, as with `max_total_pending_bytes=0`."""

    def __init__(self, rank, queues, credits):
        self.rank, self.size, self.sent = rank, len(queues), 0
        self._queues, self._credits = queues, credits

    def send(self, peer, tensor):
        assert peer != self.rank and tensor.dim() == 1 and tensor.is_contiguous() and not tensor.requires_grad
        assert tensor.nbytes <= cutting.PIECE_BYTES
        self._credits[self.rank].get(timeout=PATIENCE)
        self.sent += tensor.nbytes
        self._queues[self.rank][peer].put(tensor.clone())

    def recv(self, peer):
        tensor = self._queues[peer][self.rank].get(timeout=PATIENCE)
        self._credits[peer].put(None)
        return tensor


def run(size, program, window=1):
    queues = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
    credits = [queue.SimpleQueue() for _ in range(size)]
    for credit in credits * window:
        credit.put(None)
    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(program, [Strict(rank, queues, credits) for rank in range(size)]))
    assert all(each.empty() for row in queues for each in row)
    return results


def numbers(length, *seed, strided=False):
    values = torch.randint(-99, 99, (length,), generator=torch.Generator().manual_seed(hash(seed) % 2**31)).double()
    return torch.stack([values, values], 1)[:, :1].requires_grad_() if strided else values


def same(tensor, expected):
    return torch.equal(tensor.flatten(), expected)


@pytest.mark.parametrize(("strided", "window"), [(False, 1), (True, 3)])
@pytest.mark.parametrize("size", SIZES)
def test_every_collective_gives_the_plain_result(size, strided, window):
    def program(peers):
        rank, ranks = peers.rank, range(size)
        for length in LENGTHS:
            root = length % size

            def mine(extra=0, *seed, length=length):
                return numbers(length + extra, rank, *seed, strided=strided)

            total = sum(numbers(length, each) for each in ranks)
            collectives.all_reduce(peers, tensor := mine(), window=window)
            assert same(tensor, total)
            collectives.reduce(peers, tensor := mine(), root)
            assert same(tensor, total if rank == root else numbers(length, rank))
            collectives.broadcast(peers, tensor := mine(), root)
            assert same(tensor, numbers(length, root))

            # From here on, the ranks' parts differ in size.
            parts = [numbers(length + 5 * each, each) for each in ranks]
            collectives.all_gather(peers, outputs := [mine(5 * each, 1) for each in ranks], mine(5 * rank), window)
            assert all(map(same, outputs, parts))
            collectives.gather(peers, outputs := [mine(5 * each, 1) for each in ranks], mine(5 * rank), root)
            assert rank != root or all(map(same, outputs, parts))
            inputs = [mine(5 * each, each) for each in ranks]
            collectives.scatter(peers, tensor := mine(5 * rank), inputs, root)
            assert same(tensor, numbers(length + 5 * rank, root, rank))
            collectives.reduce_scatter(peers, tensor := mine(5 * rank), inputs, torch.maximum, window)
            assert same(tensor, torch.stack([numbers(length + 5 * rank, each, rank) for each in ranks]).amax(0))
            collectives.all_to_all(peers, outputs := [mine(5 * rank) for _ in ranks], inputs, window)
            assert all(same(outputs[each], numbers(length + 5 * rank, each, rank)) for each in ranks)
            assert all(same(inputs[each], numbers(length + 5 * each, rank, each)) for each in ranks)

    run(size, program, window)


@pytest.mark.parametrize("combine", [torch.add, torch.maximum])
@pytest.mark.parametrize("length", [9, 200])
@pytest.mark.parametrize("size", [2, 5, 6])
def test_all_ranks_and_a_rerun_get_the_same_bits(size, length, combine):
    def program(peers):
        tensor = torch.randn(length, generator=torch.Generator().manual_seed(peers.rank)) * 10.0**peers.rank
        tensor[0] = -0.0 if peers.rank % 2 else 0.0
        tensor.view(torch.int32)[1] = 0x7FC00001 + peers.rank  # NaNs that differ
        collectives.all_reduce(peers, tensor, combine)
        return tuple(tensor.view(torch.int32).tolist())

    assert len({*run(size, program), *run(size, program)}) == 1


@pytest.mark.parametrize("size", [2, 3, 4, 9])
@pytest.mark.parametrize("length", [16, 200])
def test_a_rank_sends_at_most_twice_a_large_tensor(size, length):
    def program(peers):
        for collective in (collectives.all_reduce, collectives.broadcast, collectives.reduce):
            peers.sent, tensor = 0, torch.ones(length)
            collective(peers, tensor)
            assert peers.sent <= 2 * tensor.nbytes

    run(size, program)
