"""Runs peers on GPUs, real or simulated: one each where there are enough, else all on one, posing as different hosts.

It imports nothing that a bare machine may lack.
"""

import ctypes
import functools
import os
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tensorlink as tl
from tensorlink._gpu.link import DeviceLink
from tensorlink._gpu.transfers import Transfers
from tensorlink.testing import run_peers

from ..gpu.simulator import LIBRARY

TIME_LIMIT = 70
ROUTES = ["nccl", "host", "local"]
ONE_GPU_AS_MANY_HOSTS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}

needs_the_simulator = pytest.mark.skipif(not LIBRARY, reason="needs the simulator")
needs_three_gpus = pytest.mark.skipif(torch.cuda.device_count() < 3, reason="needs three GPUs")
simulator = ctypes.CDLL(LIBRARY) if LIBRARY else None

carried = Counter()  # this process's messages with CUDA tensors, by route


def take_a_gpu(index, count):
    if torch.cuda.device_count() < count:
        os.environ.update(ONE_GPU_AS_MANY_HOSTS, NCCL_HOSTID=f"host{index}")
    torch.cuda.set_device(index % torch.cuda.device_count())


def contexts():
    """The GPUs on which this process has a context."""
    return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


def on_gpus(*peers, by="nccl", place=True, **options):
    """The peers' results. Fails unless every CUDA tensor that they sent went `by` that route, and some did.

    Without `place`, the peers choose their own GPUs. Otherwise those for "host" are all on the first, and those for
    "local" are threads of one process.
    """
    options = {"timeout": TIME_LIMIT - 10, "time_limit": TIME_LIMIT, **options}
    if by == "local":
        return _in_processes([functools.partial(_on_threads, peers, options)], by, options)[0]
    if place and by == "nccl":
        peers = [functools.partial(_placed, index, len(peers), peer) for index, peer in enumerate(peers)]
    return _in_processes(peers, by, options)


def through_gpus(*peers, **options):
    """Runs peers that were written for the CPU, with every tensor that they send moved to the GPU first."""
    return on_gpus(*(functools.partial(_by_way_of_the_gpu, peer) for peer in peers), **options | {"transport": "nccl"})


def _in_processes(peers, by, options):
    counting = [functools.partial(_counting, peer) for peer in peers]
    results, counts = zip(*run_peers(*counting, processes=True, start_method="forkserver", **options), strict=True)
    total = sum(counts, Counter())
    assert set(total) == set(by.split(" and ")), f"CUDA tensors went by {dict(total)}"
    return list(results)


def _counting(peer, client):
    """`stats()` shows only the latest message on a key, so this counts them all on their way."""
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    _count(Transfers, "send", lambda *_: "nccl")
    _count(Transfers, "on_message", lambda *_: "nccl")
    _count(DeviceLink, "_download", lambda *_: "host")
    _count(DeviceLink, "_pass_on", lambda link, _, payload: link._hands_over and payload.device and "local")
    result = peer(client)
    client.close()
    return result, carried


def _count(owner, name, route_of):
    method = getattr(owner, name)

    def counted(*arguments):
        if route := route_of(*arguments):
            carried[route] += 1
        return method(*arguments)

    setattr(owner, name, counted)


def _placed(index, count, peer, client):
    take_a_gpu(index, count)
    return peer(client)


def _on_threads(peers, options, _):
    return run_peers(*peers, **options)


def _by_way_of_the_gpu(peer, client):
    send, recv, irecv = tl.GroupClient.send, tl.GroupClient.recv, tl.GroupClient.irecv

    def send_from_gpu(self, key, value, **options):
        return send(self, key, tree_map_only(torch.Tensor, torch.Tensor.cuda, value), **options)

    def recv_to_cpu(self, key, **options):
        return recv(self, key, **options | {"device": "cpu"})

    tl.GroupClient.send, tl.GroupClient.recv = send_from_gpu, recv_to_cpu
    tl.GroupClient.irecv = functools.partialmethod(irecv, device="cpu")
    return peer(client)
