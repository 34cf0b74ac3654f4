"""Runs peers on real GPUs: one each where there are enough, else all on one, posing as different hosts."""

import functools
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tensorlink as tl
from tensorlink.testing import run_peers

needs_a_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

ONE_GPU_AS_MANY_HOSTS = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


def take_a_gpu(index, count):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if torch.cuda.device_count() < count:
        os.environ.update(ONE_GPU_AS_MANY_HOSTS, NCCL_HOSTID=f"host{index}")
    torch.cuda.set_device(index % torch.cuda.device_count())


def _on_a_gpu(index, count, peer, client):
    take_a_gpu(index, count)
    return peer(client)


def on_gpus(*peers, **options):
    placed = [functools.partial(_on_a_gpu, index, len(peers), peer) for index, peer in enumerate(peers)]
    return run_peers(*placed, processes=True, **{"transport": "nccl", "timeout": 60, **options})


def _by_way_of_the_gpu(peer, client):
    send, recv = tl.GroupClient.send, tl.GroupClient.recv

    @torch.compiler.disable
    def send_from_gpu(self, key, value, **options):
        return send(self, key, tree_map_only(torch.Tensor, torch.Tensor.cuda, value), **options)

    @torch.compiler.disable
    def recv_to_cpu(self, key, **options):
        return recv(self, key, **options | {"device": "cpu"})

    irecv = tl.GroupClient.irecv
    tl.GroupClient.send, tl.GroupClient.recv = send_from_gpu, recv_to_cpu
    tl.GroupClient.irecv = functools.partialmethod(irecv, device="cpu")
    return peer(client)


def through_gpus(*peers, **options):
    """Runs peers that were written for the CPU, with every tensor that they send moved to the GPU first."""
    return on_gpus(*(functools.partial(_by_way_of_the_gpu, peer) for peer in peers), **options)
