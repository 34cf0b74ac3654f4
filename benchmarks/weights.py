"""A model of 256 MiB, published from shards and as deltas. The pair are the trainer's ranks, or one end each."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import tensorlink as tl

from .footprint import memory, watch_peak
from .pair import MIB, Pair, Timing
from .report import Report
from .throttle import throttled_client

_LAYERS = 16
_CHANGED = 0.02
_SETTLING_SECONDS = 2.0

Weights = dict[str, Any]


def _shape(pair: Pair) -> tuple[int, int]:
    return pair.sized((2048, 4096), (64, 128))


def _weights(shape: tuple[int, int]) -> Weights:
    """Their pages have been touched."""
    return {f"{index}.weight": torch.full(shape, float(index), dtype=torch.bfloat16) for index in range(_LAYERS)}


def _size(weights: Weights) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in weights.values())


def _fsdp_weights(shape: tuple[int, int]) -> Weights:
    from torch.distributed.fsdp import fully_shard

    layers = (nn.Linear(shape[1], shape[0], bias=False, dtype=torch.bfloat16, device="meta") for _ in range(_LAYERS))
    model = nn.Sequential(*layers)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model.to_empty(device="cpu").state_dict()


def _join_everybody(path: str, rank: int) -> Any:
    return dist.ProcessGroupGloo(dist.FileStore(path + "/all", 3), rank, 3)


def _reader(rank: int, address: str, group: str, shape: tuple[int, int], path: str) -> None:
    """One of two, which have each weight's columns between them. It answers each order with a sample."""
    from torch.distributed.tensor import DTensor, Shard

    dist.init_process_group("gloo", store=dist.FileStore(path + "/readers", 2), rank=rank, world_size=2)
    mesh, gloo = dist.device_mesh.init_device_mesh("cpu", (2,)), _join_everybody(path, rank + 1)
    shards, whole = _weights((shape[0], shape[1] // 2)), torch.zeros(shape, dtype=torch.bfloat16)
    out = {name: DTensor.from_local(shard, mesh, [Shard(1)]) for name, shard in shards.items()}
    with (
        tl.GroupClient(address, group=group) as near,
        tl.GroupClient(address, group=group + "/zmq", transport="zmq") as far,
    ):
        while order := near.recv(f"orders/{rank}"):
            if order == "gloo":
                for shard in shards.values():
                    gloo.broadcast(whole, 0).wait()
                    shard.copy_(whole.chunk(2, 1)[rank])
            else:
                (far if order == "zmq" else near).latest("weights", out=out)
            near.send(f"samples/{rank}", {shard[row, -1].item() for shard in shards.values() for row in (0, -1)})
    dist.destroy_process_group()


def resharding(pair: Pair, report: Report) -> None:
    """From two FSDP2 ranks to two readers with another sharding, against full_tensor() and gloo's broadcast"""
    group, address, shape = pair.fresh_name(), pair.options.address, _shape(pair)
    os.makedirs(path := f"{pair.options.folder}/{group}", exist_ok=True)
    context = multiprocessing.get_context("spawn")
    reader = context.Process(target=_reader, args=(pair.rank, address, group, shape, path), daemon=True)
    reader.start()
    weights, gloo = _fsdp_weights(shape), _join_everybody(path, 0) if pair.first else None
    numbers = iter(range(1, 256))

    def move(order: str) -> float:
        number = next(numbers)
        for tensor in weights.values():
            tensor.to_local().fill_(number)
        near.send(f"orders/{pair.rank}", order)
        pair.meet()
        began = time.perf_counter()
        if order == "gloo":
            for tensor in weights.values():
                whole = tensor.full_tensor()
                if gloo is not None:
                    gloo.broadcast(whole, 0).wait()
        else:
            (far if order == "zmq" else near).publish("weights", weights)
        if near.recv(f"samples/{pair.rank}") != {number}:
            raise AssertionError(f"{order} delivered a wrong value")
        return max(pair.share(time.perf_counter() - began))

    with pair.join(group) as near, pair.join(group + "/zmq", "zmq") as far:
        move("gloo")
        own, shard = [[os.getpid()], [reader.pid or 0]], _size(weights) / 2
        before, peaks = [*map(memory, own)], [*map(watch_peak, own)]
        move("zmq")
        held, peak = (max(pair.share(each() - old)) / shard for each, old in zip(peaks, before, strict=True))
        time.sleep(pair.sized(_SETTLING_SECONDS, 0))
        kept = max(pair.share(memory(own[1]) - before[1])) / shard
        # The first "shm" only refills the pool, which has gone cold during the other two.
        samples = [{order: move(order) for order in ("shm", "shm", "zmq", "gloo")} for _ in range(pair.sized(5, 1))]
        near.send(f"orders/{pair.rank}", None)
        reader.join()
        pair.meet()
    times = {order: Timing(statistics.median(each[order] for each in samples)) for order in samples[0]}
    report.ratio("FSDP2 to 2 sharded readers, against gloo", times, "shm", "gloo", 0.5)
    report.ratio("the same over ZeroMQ", times, "zmq", "gloo", None)
    report.figure("a publishing rank's peak / its shard", held, 1.15)
    report.figure("a reader's peak beyond out / its slices", peak, 1.15, note=f"it keeps {max(kept, 0):.2f}")


def _change(weights: Weights, share: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    flips = (torch.rand(next(iter(weights.values())).shape, generator=generator) < share).short()
    for tensor in weights.values():
        tensor.view(torch.int16).bitwise_xor_(flips)


def _mover(pair: Pair, client: tl.GroupClient, weights: Weights) -> Callable[[float, int], tuple[float, float]]:
    """The first process publishes `weights`, and the second follows it with a copy of its own."""
    out = _weights(_shape(pair)) if not pair.first else {}

    def move(share: float, seed: int) -> tuple[float, float]:
        """The seconds, and the share of the value's bytes that have travelled."""
        _change(weights, share, seed)
        before = client.stats()["weights"].wire_bytes if "weights" in client.stats() else 0
        pair.meet()
        began = time.perf_counter()
        client.publish("weights", weights, compress="delta") if pair.first else client.latest("weights", out=out)
        seconds = pair.share(time.perf_counter() - began)[1]
        if not all(torch.equal(each.view(torch.int16), weights[name].view(torch.int16)) for name, each in out.items()):
            raise AssertionError("a delta delivered a wrong value")
        return seconds, pair.share(client.stats()["weights"].wire_bytes - before)[0] / _size(weights)

    return move


def deltas(pair: Pair, report: Report) -> None:
    """compress="delta" over 100 Mbit/s, with 2% of the bfloat16 elements changed, and with all of them"""
    weights = _weights(_shape(pair))
    with pair.client("zmq") as client:
        move = _mover(pair, client, weights)
        pids = pair.share(os.getpid())[1:]
        before, peak = memory(pids), watch_peak(pids)
        move(0, 0)
        extra = peak() - before
        _, everything = move(1, 0)
    with throttled_client(pair, pair.sized(100e6, 1e9)) as client:
        move = _mover(pair, client, weights)
        whole, _ = move(0, 0)
        seconds, share = sorted(move(_CHANGED, seed) for seed in range(3))[1]
    report.figure("a delta's bytes, with 2% changed", 100 * share, 5, "%")
    times = {"delta": Timing(seconds), "whole": Timing(whole)}
    report.ratio("its time over 100 Mbit/s, against the whole", times, "delta", "whole", 0.1)
    report.figure("a delta's bytes, with all changed", 100 * everything, 101, "%")
    report.figure(
        "a whole reader's peak beyond out / the value", extra / _size(weights), 1.15, note=f"{extra // MIB} MiB"
    )
