"""DTensors from any sharding to any other. Four processes run all the cases, each as a publisher and as a reader."""

import asyncio
import contextlib
import functools
import itertools
import os
import traceback

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import tensorlink as tl

from ..support.helpers import assert_same_bits
from .ranks import mesh_of, sharded, start_ranks, together
from .test_deltas import change

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

SHAPES = {"even": (8, 12), "uneven": (7, 5, 3), "tiny": (1, 2), "empty": (0, 4), "large": (601, 903)}
LINE, SQUARE, LEFT, RIGHT = (0, 1, 2, 3), ((0, 1), (2, 3)), (1, 0), (2, 3)
SHARDINGS = [(LINE, 0), (SQUARE, 1, 0), (SQUARE, None, 1), (SQUARE, 0, 0), (LINE, None), (LINE, -1)]


@functools.cache
def whole_value(step):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in SHAPES.items()}
    for seed, tensor in itertools.product(range(step), filter(torch.numel, tensors.values())):
        change(tensor, 0.02, seed)
    return tensors


def value_at(step, ranks=None, *placements, zero=False):
    tensors = {name: tensor * 0 if zero else tensor for name, tensor in whole_value(step).items()}
    if ranks:
        tensors = {name: sharded(tensor, mesh_of(ranks), *placements) for name, tensor in tensors.items()}
    beside = {"step": step, "plain": torch.full((3,), step), "array": np.full(2, step)}
    return {"model": tensors | {"tied": tensors["tiny"].detach(), "same": tensors["uneven"]}, **beside}


def check(got, step, *sharding):
    expected = value_at(step, *sharding)
    assert (got["step"], got["plain"].tolist(), got["array"].tolist()) == (step, [step] * 3, [step] * 2)
    for name, tensor in expected["model"].items():
        assert_same_bits(*(each.to_local() if sharding else each for each in (got["model"][name], tensor)))


def fetched(client, key):
    return client.stats()[key].wire_bytes if key in client.stats() else 0


def between_shardings(trainer, reader):
    for number, (source, target) in enumerate(itertools.pairwise([*SHARDINGS, SHARDINGS[0]])):
        key, out = f"w{number}", value_at(9, *target, zero=True)
        own = sum(out["model"][name].to_local().nbytes for name in SHAPES)
        for step, (compress, most) in enumerate([(None, 1), ("delta", 1), ("delta", 0.04)]):
            trainer.publish(key, value_at(step, *source), compress=compress)
            before = fetched(reader, key)
            assert reader.latest(key, out=out) is out
            check(out, step, *target)
            assert fetched(reader, key) - before <= most * own + 1000
        trainer.publish(key, value_at(3, *source), compress="delta")
        check(reader.latest(key), 3)
        check(trainer.latest(key, out=value_at(9, zero=True)), 3)
        dist.barrier()


def from_a_plain_value_and_between_halves(trainer, reader):
    rank, _, _ = dist.get_rank(), mesh_of(LEFT), mesh_of(RIGHT)
    if rank == 3:
        trainer.publish("plain", value_at(1))
    out = reader.latest("plain", out=value_at(9, SQUARE, 0, 1, zero=True))
    check(out, 1, SQUARE, 0, 1)
    assert fetched(reader, "plain") < 0.26 * whole_value(0)["large"].nbytes
    if rank in LEFT:
        trainer.publish("halves", value_at(2, LEFT, 0))
    else:
        check(reader.latest("halves", out=value_at(9, RIGHT, 1, zero=True)), 2, RIGHT, 1)


def lossy_and_cast(trainer, reader):
    weight = torch.randn(300, 200, generator=torch.Generator().manual_seed(0))
    for compress, dtype, error in [
        ("int8", torch.float32, 0.03),
        ("bfloat16", torch.float64, 0.02),
        (None, torch.half, 0),
    ]:
        trainer.publish("lossy", sharded(weight, mesh_of(LINE), 0), compress=compress)
        out, expected = (sharded(each.to(dtype), mesh_of(SQUARE), 1, 0) for each in (weight * 0, weight))
        reader.latest("lossy", out=out, cast=True)
        torch.testing.assert_close(out.to_local(), expected.to_local(), atol=error, rtol=0)
        dist.barrier()


def fsdp_over_tensor_parallelism(trainer, reader):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def model(seed):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 6), nn.LayerNorm(6), nn.Linear(6, 1), nn.Linear(6, 1))
        layers[4].weight = layers[3].weight
        return layers

    def parallel(seed):
        mesh = mesh_of(SQUARE, ("dp", "tp"))
        layers = parallelize_module(model(seed), mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return fully_shard(layers, mesh=mesh["dp"])

    source, targets = parallel(0), [fully_shard(model(1), mesh=mesh_of(LINE)), parallel(2)]
    for target in targets:
        trainer.publish("fsdp", source.state_dict())
        reader.latest("fsdp", out=target.state_dict())
        for name, tensor in model(0).state_dict().items():
            assert torch.equal(target.state_dict()[name].full_tensor(), tensor)


def ranks_agree_while_versions_race(trainer, reader):
    """Each rank is a step ahead in turn, and holds a version that the others do not."""
    out, seen = sharded(torch.zeros(4, 70_000), mesh_of(LINE), 1), []
    numbers = itertools.count(1)

    def publish():
        trainer.publish("race", sharded(torch.full((4, 70_000), float(next(numbers))), mesh_of(LINE), 0))

    async def wait(handle):
        await handle

    for turn in range(8):
        publish()
        handle = reader.ilatest("race", out=out)
        tl.wait_any([handle])
        publish()
        asyncio.run(wait(handle)) if turn % 2 else handle.wait()
        seen.append(out.to_local().unique().tolist())
        with contextlib.suppress(tl.LinkTimeout):
            reader.latest("race", out=out, timeout=0)
        seen.append(out.to_local().unique().tolist())
    dist.all_gather_object(everybody := [None] * 4, seen)
    assert everybody == [seen] * 4 and all(len(each) == 1 for each in seen) and seen == sorted(seen)


def ranks_change_places_and_differ_beside_their_shards(trainer, reader):
    """Each rank's shard stays as it was, but is another row of the weight."""
    rank, out = dist.get_rank(), torch.zeros(4, 1000)
    for ranks in (LINE, (1, 0, 2, 3)):
        weight = torch.tensor(ranks).float().repeat(1000, 1).T
        value = {"loss": None if rank else torch.ones(2), "weight": sharded(weight, mesh_of(ranks), 0)}
        trainer.publish("places", value, compress="delta")
        assert reader.latest("places", out={"loss": torch.zeros(2), "weight": out})["loss"].all()
        assert torch.equal(out, weight)


def refusals(trainer, reader):
    from torch.distributed.tensor import DTensor, Partial, Shard

    rank, mesh, ones = dist.get_rank(), mesh_of(LINE), torch.ones(4, 4)
    partial = DTensor.from_local(torch.zeros(4, 4), mesh, [Partial()])
    with pytest.raises(ValueError, match=r"'bad': value\[\"w\"\] has the placement Partial"):
        trainer.publish("bad", {"w": partial})
    with pytest.raises(ValueError, match="has a local shard of shape"):
        trainer.publish("bad", DTensor.from_local(ones, mesh, [Shard(0)], shape=(6, 4), stride=(4, 1)))
    with pytest.raises(tl.MismatchError, match="differs from that on rank"):
        trainer.publish("bad", {f"w{rank == 2}": sharded(ones, mesh, 0)})
    with pytest.raises(TypeError, match=r"full_tensor\(\).*publish\(\)"):
        trainer.send("mail", sharded(ones, mesh, 0))

    trainer.publish("bad", [sharded(ones, mesh, 0), ones])
    out = [sharded(ones * 0, mesh, 1), torch.zeros(4, 5 if rank == 1 else 4)]
    with pytest.raises(tl.MismatchError, match=r"out\[1\] is a torch.float32 tensor of shape \(4, 5\)"):
        reader.latest("bad", out=out)
    with pytest.raises(tl.MismatchError, match=r"out\[0\] has the placement Partial"):
        reader.latest("bad", out=[partial, ones])
    assert not out[0].to_local().any() and not out[1].any()
    assert reader.latest("bad", out=[out[0], ones * 0])[0].to_local().all()
    with pytest.raises(tl.KeyConflict, match="already publishes 'bad'"):
        reader.publish("bad", sharded(ones, mesh, 0))

    trainer.publish("bad", [sharded(ones, mesh, 0), ones.index_fill(0, torch.tensor(1), 2)])
    tied = sharded(ones * 0, mesh, 0)
    with pytest.raises(tl.MismatchError, match="is tied to an earlier entry"):  # though only rank 1's rows differ
        reader.latest("bad", out=[tied, tied])
    assert not tied.to_local().any()

    with pytest.raises(tl.MismatchError if rank else ValueError, match="call 1 of" if rank else "'diff'"):
        trainer.publish("typo", sharded(ones, mesh, 0), compress=None if rank else "diff")
    trainer.publish("typo", sharded(ones * 2, mesh, 0))
    assert reader.latest("typo").eq(2).all()


def closing(trainer, reader):
    out = value_at(9, LINE, 1, zero=True)
    trainer.publish("last", value_at(0, LINE, 0), compress="delta")
    reader.latest("last", out=out)
    trainer.publish("last", value_at(1, LINE, 0), compress="delta")
    for rank in (2, 0, 3, 1):
        if rank == dist.get_rank():
            trainer.close()
        dist.barrier()
    out["model"]["large"].to_local().zero_()
    check(reader.latest("last", out=out), 1, LINE, 1)
    with pytest.raises(tl.PeerLost) as lost:
        reader.latest("last", out=out)
    assert lost.value.clean


CASES = [
    between_shardings,
    from_a_plain_value_and_between_halves,
    lossy_and_cast,
    fsdp_over_tensor_parallelism,
    ranks_agree_while_versions_race,
    ranks_change_places_and_differ_beside_their_shards,
    refusals,
    closing,
]


def run_cases(client, address, transport):
    """With "auto", a process's own two clients are joined locally."""
    options = {"group": transport, "transport": transport, "timeout": 30}
    try:
        with tl.GroupClient(address, **options) as trainer, tl.GroupClient(address, **options) as reader:
            for case in CASES:
                case(trainer, reader)
                dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # or the other ranks would wait in a collective


def test_every_sharding_reaches_every_other(server, spawn, tmp_path):
    ranks = start_ranks(spawn, tmp_path / "store", "abcd")
    for transport in ("auto", "zmq"):
        together(ranks, run_cases, server.address, transport)
