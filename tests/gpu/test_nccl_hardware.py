"""What only real GPUs show. `make test-gpu` runs these, and the shared suites' `hardware` cases."""

import functools

import pytest
import torch
import torch.distributed as dist

import tensorlink as tl
from tensorlink.testing import run_peers

from ..support.gpus import needs_a_gpu, on_gpus, take_a_gpu
from ..support.remote import Remote

pytestmark = [needs_a_gpu, pytest.mark.timeout(300)]

SIZE, SLEEP_CYCLES = 1 << 22, 200_000_000


def produce_on_a_side_stream(client):
    with torch.cuda.stream(torch.cuda.Stream()):
        for n in range(10):
            x = torch.empty(SIZE, device="cuda")
            torch.cuda._sleep(SLEEP_CYCLES)
            client.send("k", [x.fill_(n), x[::2], torch.tensor(n)] if n % 2 else [x.fill_(n)])
            x.fill_(-1)
    return client.stats()["k"].messages


def consume_on_another_stream(client):
    extremes, stream = [], torch.cuda.Stream()
    for _ in range(10):
        tensors = client.recv("k")
        assert tensors[0].device == torch.device("cuda", torch.cuda.current_device())
        with torch.cuda.stream(stream):
            extremes.append({int(end) for tensor in tensors for end in tensor.aminmax()})
    return extremes, client.stats()["k"]


def test_values_are_right_without_synchronize():
    _, (extremes, stats) = on_gpus(produce_on_a_side_stream, consume_on_another_stream)
    assert extremes == [{n} for n in range(10)] and stats.transport == "nccl"


@pytest.mark.parametrize(("processes", "transport", "reason"), [(False, "local", None), (True, "shm", "same GPU")])
def test_one_gpu_for_both(processes, transport, reason):
    peers = functools.partial(run_peers, produce_on_a_side_stream, consume_on_another_stream)
    # In a process of its own, so that CUDA's threads and descriptors do not stay in this one.
    _, (extremes, stats) = peers(processes=True) if processes else run_peers(run_on_threads, processes=True)[0]
    assert extremes == [{n} for n in range(10)] and stats.transport == transport
    assert reason is None or reason in stats.reason


def run_on_threads(_):
    return run_peers(produce_on_a_side_stream, consume_on_another_stream)


def beside_a_process_group(store, client):
    rank = int(client.name[-1])
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)
    x = torch.full((SIZE,), rank + 1.0, device="cuda", requires_grad=True)
    token = client.send(f"to{1 - rank}", x * 2)
    client.backward(client.recv(f"to{rank}").square().sum(), token)
    client.barrier("done", 2)
    dist.all_reduce(x.grad)
    result = x.grad.unique().item()
    dist.destroy_process_group()
    return result


def test_crossed_gradients_beside_the_users_process_group(tmp_path):
    assert on_gpus(*[functools.partial(beside_a_process_group, tmp_path / "store")] * 2) == [24, 24]


def flood_from_a_gpu(client):
    take_a_gpu(1, 2)
    for n in range(10_000):
        client.send("k", torch.full((SIZE * 8,), n, device="cuda"))


def outlive(client):
    victim = Remote(str(client._member.server_address), name="victim", transport="nccl")
    victim.start(flood_from_a_gpu)
    try:
        with pytest.raises(tl.PeerLost):
            for n in range(10_000):
                assert tuple(map(int, client.recv("k").aminmax())) == (n, n)
                if n == 3:
                    victim.kill()
    finally:
        victim.kill()
    return torch.ones(4, device="cuda").sum().item()


def test_a_killed_peer_leaves_no_partial_tensor_and_a_working_gpu():
    assert on_gpus(outlive) == [4]
