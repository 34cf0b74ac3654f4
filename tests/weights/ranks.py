"""Processes with a process group between them, which a test commands through `Remote` clients."""

import datetime
import functools
import os

import torch
import torch.distributed as dist

import tensorlink as tl


def join_group(client, path, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=dist.FileStore(path, size), rank=rank, world_size=size, timeout=timeout)


def start_ranks(spawn, path, names, **options):
    ranks = [spawn(name, **options) for name in names]
    for rank, each in enumerate(ranks):
        each.start(join_group, str(path), rank, len(ranks))
    for each in ranks:
        each.result()
    return ranks


def together(ranks, function, *arguments, **keywords):
    """Each rank's result, or its error."""
    for each in ranks:
        each.start(function, *arguments, **keywords)
    return [outcome(each) for each in ranks]


def outcome(rank):
    try:
        return rank.result()
    except tl.TensorlinkError as error:
        return error


@functools.cache
def mesh_of(ranks, names=None):
    """Every rank must ask for the same meshes in the same order."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh("cpu", torch.tensor(ranks), mesh_dim_names=names)


def sharded(tensor, mesh, *placements):
    """A number stands for a sharded dimension, and None for a replica."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if each is None else Shard(each) if type(each) is int else each for each in placements]
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)
