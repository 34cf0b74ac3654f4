"""Publishing to many readers, and sharing jobs among workers. The first process starts those, and the second rests."""

import contextlib
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import tensorlink as tl

from .models import distilgpt2
from .pair import MIB, Pair, Timing, payload
from .report import Report

_ROUNDS, _WARM_UP_ROUNDS = 7, 2
_READERS, _MANY_READERS, _WORKERS = 4, 8, 4
_JOB_SECONDS = 0.01

Shapes = dict[str, tuple[int, ...]]


def _join_gloo(path: str, rank: int) -> Any:
    return dist.ProcessGroupGloo(dist.FileStore(path, _READERS + 1), rank, _READERS + 1)


def _broadcast(gloo: Any, weights: dict[str, torch.Tensor]) -> None:
    for work in [gloo.broadcast(tensor, 0) for name, tensor in weights.items() if name != "lm_head.weight"]:
        work.wait()


def _reader(index: int, address: str, group: str, transport: str, shapes: Shapes, gloo_path: str | None) -> None:
    """Fills its weights as it is told, and answers with a sample of them."""
    torch.set_num_threads(1)
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    if "lm_head.weight" in weights:
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
    gloo = _join_gloo(gloo_path, index + 1) if gloo_path and index < _READERS else None
    with tl.GroupClient(address, group=group, transport=transport) as client:
        while order := client.recv(f"orders/{index}"):
            if order == "gloo":
                _broadcast(gloo, weights)
            else:
                client.latest(order, out=weights)
            client.send("samples", _sample(weights))


def _sample(weights: dict[str, torch.Tensor]) -> list[float]:
    return [tensor.view(-1)[-1].item() for tensor in weights.values()]


def _worker(_: int, address: str, group: str) -> None:
    with tl.GroupClient(address, group=group) as client, contextlib.suppress(tl.PeerLost):
        client.barrier("ready", _WORKERS + 1)
        while True:
            job, began = client.recv("jobs", shared=True), time.perf_counter()
            time.sleep(_JOB_SECONDS)
            client.send("results", (job, time.perf_counter() - began))


@contextlib.contextmanager
def _started(count: int, target: Callable[..., None], *arguments: Any) -> Iterator[None]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    processes = [context.Process(target=target, args=(index, *arguments), daemon=True) for index in range(count)]
    for process in processes:
        process.start()
    yield
    for process in processes:
        process.join()


def _spread(
    client: tl.GroupClient, order: str, readers: int, weights: dict[str, torch.Tensor], gloo: Any = None
) -> tuple[float, float]:
    """The seconds until the sender's own call returned, and until all the readers had the weights."""
    for tensor in weights.values():
        tensor.view(-1)[-1] += 1
    for index in range(readers):
        client.send(f"orders/{index}", order)
    time.sleep(0.05)  # so that they are all waiting
    began = time.perf_counter()
    if order == "gloo":
        _broadcast(gloo, weights)
    else:
        client.publish(order, weights)
    returned = time.perf_counter()
    samples = [client.recv("samples") for _ in range(readers)]
    ended = time.perf_counter()
    if samples != [_sample(weights)] * readers:
        raise AssertionError(f"{order} delivered a wrong value")
    return returned - began, ended - began


def _dismiss(client: tl.GroupClient, readers: int) -> None:
    for index in range(readers):
        client.send(f"orders/{index}", None)


def publish(pair: Pair, report: Report) -> None:
    """distilgpt2's state_dict() published to readers on one host, into out=, against gloo's broadcast"""
    group = pair.fresh_name()
    if pair.first:
        weights, path = dict(distilgpt2(tiny=pair.options.quick).state_dict()), f"{pair.options.folder}/{group}"
        shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        readers = {"one": 1, "four": _READERS, "eight": _MANY_READERS, "gloo": _READERS}
        samples: dict[str, list[tuple[float, float]]] = {order: [] for order in readers}
        with (
            _started(_MANY_READERS, _reader, pair.options.address, group, "auto", shapes, path),
            pair.join(group) as client,
        ):
            gloo = _join_gloo(path, 0)
            for number in range(pair.sized(_WARM_UP_ROUNDS + _ROUNDS, 1)):
                for order in random.Random(number).sample(list(readers), len(readers)):
                    # Twice, since the first refills a pool that went cold during the others' turns.
                    times = [_spread(client, order, readers[order], weights, gloo) for _ in range(pair.sized(2, 1))]
                    samples[order].append(times[-1])
            _dismiss(client, _MANY_READERS)
        own, whole = (
            {
                order: Timing(statistics.median(each[part] for each in times[-_ROUNDS:]))
                for order, times in samples.items()
            }
            for part in (0, 1)
        )
        report.ratio(
            "publish to 4 readers, against gloo", whole | {"tensorlink": whole["four"]}, "tensorlink", "gloo", 0.6
        )
        report.ratio("the publisher's time, 8 readers over 1", own, "eight", "one", 1.2)
    pair.meet()


def publish_over_tcp(pair: Pair, report: Report) -> None:
    """The bytes that a publisher sends for eight readers over ZeroMQ, in multiples of a value of 64 MiB"""
    group = pair.fresh_name()
    if pair.first:
        weights = {"weight": payload(pair.sized(64, 2) * MIB)}
        shapes, rounds = {"weight": tuple(weights["weight"].shape)}, pair.sized(_ROUNDS, 1)
        with (
            _started(_MANY_READERS, _reader, pair.options.address, group, "zmq", shapes, None),
            pair.join(group) as client,
        ):
            for _ in range(rounds):
                _spread(client, "weights", _MANY_READERS, weights)
            stats = client.stats()["weights"]
            _dismiss(client, _MANY_READERS)
        report.figure("bytes sent for 8 readers, over the value's", stats.wire_bytes / stats.bytes, 2)
    pair.meet()


def shared_key(pair: Pair, report: Report) -> None:
    """Jobs of 10 ms for four workers on a shared key, over the time that the jobs themselves take"""
    group, jobs = pair.fresh_name(), pair.sized(800, 8)
    if pair.first:
        with _started(_WORKERS, _worker, pair.options.address, group), pair.join(group) as client:
            client.barrier("ready", _WORKERS + 1)
            for count in (jobs // 8, jobs):  # the first makes the links
                began = time.perf_counter()
                for job in range(count):
                    client.send("jobs", job)
                done, seconds = zip(*(client.recv("results") for _ in range(count)), strict=True)
                elapsed = time.perf_counter() - began
        if sorted(done) != list(range(jobs)):
            raise AssertionError("the jobs were not done once each")
        note = f"{jobs / elapsed:.0f} jobs a second; each slept for {statistics.mean(seconds) * 1e3:.2f} ms"
        report.figure("4 workers' time, over the ideal", elapsed / (jobs * _JOB_SECONDS / _WORKERS), 1.1, note=note)
    pair.meet()
