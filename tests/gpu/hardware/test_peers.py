"""Many peers, other communicators, and peers that die."""

import functools
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

import tensorlink as tl
from tensorlink._gpu import communicator
from tensorlink._gpu.nccl import MOST_CHANNELS, Nccl

from ...support.gpus import needs_the_simulator, on_gpus, simulator, take_a_gpu
from ...support.helpers import eventually

SIZE, SPOKES = 1 << 22, 24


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


def all_to_all(client):
    me = int(client.name[-1])
    x, others = torch.ones(SIZE // 4, device="cuda", requires_grad=True), [n for n in range(3) if n != me]
    for _ in range(5):
        tokens = [client.send(f"{me}>{to}", x * me) for to in others]
        received = [client.recv(f"{source}>{me}") for source in others]
        assert [each.unique().item() for each in received] == others
        client.backward(*(each.sum() for each in received), *tokens)
    return x.grad.unique().item()


def test_all_send_to_all_before_any_receives():
    assert on_gpus(all_to_all, all_to_all, all_to_all) == [0, 10, 20]


def slow_hub(client):
    connect = Nccl.connect
    Nccl.connect = lambda *arguments: time.sleep(0.25) or connect(*arguments)
    client.barrier("ready", SPOKES + 1)
    return sum(client.recv("k").item() for _ in range(SPOKES))


def impatient_spoke(client):
    communicator.CONNECT_SECONDS = 3
    one = torch.ones(1, device="cuda")
    client.barrier("ready", SPOKES + 1)
    client.send("k", one)


@needs_the_simulator
def test_no_peer_of_a_hub_falls_back_while_it_waits_for_its_turn():
    assert on_gpus(slow_hub, *[impatient_spoke] * SPOKES)[0] == SPOKES


def flood(address):
    take_a_gpu(1, 2)
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    with tl.GroupClient(address, name="victim", transport="nccl", timeout=30) as client:
        for n in range(1000):
            client.send("k", torch.full((SIZE * 4,), n, device="cuda"))


def outlive(settings, client):
    """How many messages came whole, and a sum that shows the GPU to work."""
    take_a_gpu(0, 2)
    os.environ.update(settings)
    victim = multiprocessing.get_context("spawn").Process(target=flood, args=(str(client._member.server_address),))
    victim.start()
    try:
        with pytest.raises(tl.PeerLost):
            for count in range(1000):
                assert tuple(map(int, client.recv("k").aminmax())) == (count, count)
                if count == 3:
                    victim.kill()
    finally:
        victim.kill()
        victim.join()
    torch.cuda.synchronize()
    return count, torch.ones(4, device="cuda").sum().item()


def test_a_killed_peer_leaves_no_partial_tensor_and_a_working_gpu(settings=()):
    [(count, total)] = on_gpus(functools.partial(outlive, settings), place=False)
    assert count > 3
    assert total == 4


@needs_the_simulator
def test_that_test_fails_if_nccl_never_connects():
    with pytest.raises(AssertionError, match=r"CUDA tensors went by \{}"):
        test_a_killed_peer_leaves_no_partial_tensor_and_a_working_gpu({"SIMULATED_BROKEN_NCCL": "1"})


def exchange_with_channels(settings, expected, client):
    os.environ.update(settings)
    rank = int(client.name[-1])
    take_a_gpu(rank, 2)
    client.barrier("ready", 2)
    client.send(f"to{1 - rank}", torch.ones(1, device="cuda"))
    assert client.recv(f"to{rank}").item() == 1
    eventually(lambda: simulator.simulator_channels() == expected)
    client.barrier("counted", 2)
    return client.stats()[f"to{1 - rank}"].reason


@needs_the_simulator
def test_a_peer_takes_few_channels():
    on_gpus(*[functools.partial(exchange_with_channels, {}, MOST_CHANNELS)] * 2)


@needs_the_simulator
def test_a_communicator_that_fails_at_once_is_aborted():
    peer = functools.partial(exchange_with_channels, {"SIMULATED_BROKEN_NCCL": "1"}, 0)
    assert all("the first connection failed" in reason for reason in on_gpus(peer, peer, by="host"))
