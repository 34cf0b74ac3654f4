"""Shards and deltas of CUDA tensors, which are published by way of the host, arrive on the GPU bit for bit."""

import functools
import os

import torch
import torch.distributed as dist

from tensorlink.testing import run_peers

from ...support.gpus import TIME_LIMIT, take_a_gpu

SHAPE = 600, 1000


def version(number):
    weights = torch.arange(SHAPE[0] * SHAPE[1], dtype=torch.float32).view(SHAPE)
    weights[::7, ::5] += number
    return weights


def publish_and_read(rank, path, client):
    """The process group is only there for the mesh, since publishing uses no collective."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    take_a_gpu(rank, 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def shard(tensor, dimension):
        return tensor.chunk(2, dimension)[rank].contiguous()

    columns = shard(torch.zeros(SHAPE), 1).cuda()
    out, fetched = DTensor.from_local(columns, mesh, [Shard(1)]), []
    for number in range(3):
        rows = shard(version(number), 0).cuda()
        client.publish("w", DTensor.from_local(rows, mesh, [Shard(0)]), compress="delta")
        rows.zero_()
        if number < 2:
            client.latest("w", out=out)
            assert torch.equal(out.to_local().cpu(), shard(version(number), 1))
            fetched.append(client.stats()["w"].wire_bytes)
    whole = client.latest("w")
    assert whole.is_cuda and torch.equal(whole.cpu(), version(2))
    client.barrier("read", 2)
    dist.destroy_process_group()
    return (fetched[1] - fetched[0]) / columns.nbytes


def test_shards_and_deltas_reach_another_sharding(tmp_path):
    ranks = [functools.partial(publish_and_read, rank, str(tmp_path / "store")) for rank in range(2)]
    assert max(run_peers(*ranks, processes=True, start_method="forkserver", time_limit=TIME_LIMIT)) < 0.2
