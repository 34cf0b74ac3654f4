"""Checkpoints, replicas, and going on after a stage has been killed."""

import contextlib
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

import tensorlink as tl
from tensorlink.pipeline import Stage

from .footprint import watch_growth
from .models import mlp
from .pair import MIB, Pair
from .report import Report

_MODELS = {"small": (64, 4, 8), "large": (1024, 8, 32)}  # the width, the layers, and the rows of a micro-batch
_MICRO_BATCHES = 4


def checkpoints(pair: Pair, report: Report) -> None:
    """Time and memory of stage.save and stage.load, with AdamW"""
    folder = Path(pair.options.folder)
    with pair.client() as client:
        stage, optimizer = _trained(client, pair.rank, pair.sized(1024, 8), 16)
        tensors = {name: each.detach() for name, each in stage.named_parameters()}
        tensors |= {f"{n}.{key}": each for n, own in enumerate(optimizer.state.values()) for key, each in own.items()}
        share = sum(each.nbytes for each in tensors.values())

        def plain(syncs: bool) -> None:
            save_file(tensors, path := folder / f"plain{pair.rank}")
            if syncs:
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            pair.meet()

        def save() -> None:
            stage.save(folder / "run", optimizer=optimizer)

        steps = {"tensorlink": save, "safetensors": lambda: plain(True), "without fsync": lambda: plain(False)}
        times = pair.race(steps, lambda _: True)
        report.ratio(f"stage.save of {share // MIB} MiB on each stage", times, "tensorlink", "safetensors", 1.5)
        report.ratio("the same, if that does not reach the disk", times, "tensorlink", "without fsync", None)
        tensors.clear()
        for name, call in [("save", save), ("load", lambda: stage.load(folder / "run", optimizer=optimizer))]:
            growth = watch_growth()
            call()
            report.figure(f"stage.{name}, peak memory / share", 1 + max(pair.share(growth())) / share, 1.25)


def replicas(pair: Pair, report: Report) -> None:
    """A step of two replicas, beside DDP on gloo"""
    for name, (width, layers, rows) in list(_MODELS.items())[: pair.sized(None, 1)]:
        with pair.client() as client:
            times = _race_replicas(pair, client, width, layers, rows)
        report.ratio(f"a step of two replicas of a {name} model", times, "tensorlink", "gloo", 1)


def replacement(pair: Pair, report: Report) -> None:
    """From a replacement's call of load to the end of its first step"""
    if pair.first:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo"])
        delays, reports = context.Pipe(duplex=False)  # a queue has a lock, which a killed process might keep

        def start(index: int) -> Any:
            process = context.Process(target=_survive, args=(pair.options.address, pair.options.folder, index, reports))
            process.start()
            return process

        processes, seconds = [start(0), start(1)], []
        delays.recv(), delays.recv()
        for kill in range(pair.sized(10, 1)):
            processes[kill % 2].kill()
            processes[kill % 2].join()
            processes[kill % 2] = start(kill % 2)
            seconds.append(delays.recv())
        for process in processes:
            process.kill()
        note = f"the slowest of {len(seconds)}; the median is {statistics.median(seconds):.3f} s"
        report.figure("training goes on after a replacement's load", max(seconds), 2, " s", note)
    pair.meet()


def _step(stage: Stage, optimizer: torch.optim.Optimizer, width: int) -> None:
    data = [torch.ones(2, width)]
    stage.step() if stage.index else stage.step(data, data)
    optimizer.step()
    optimizer.zero_grad()


def _trained(client: tl.GroupClient, index: int, width: int, layers: int) -> tuple[Stage, torch.optim.Optimizer]:
    stage = Stage(mlp(width, layers), client, index, 2, loss_fn=mse_loss)
    _step(stage, optimizer := torch.optim.AdamW(stage.parameters()), width)
    return stage, optimizer


def _race_replicas(pair: Pair, client: tl.GroupClient, width: int, layers: int, rows: int) -> dict[str, Any]:
    ours, theirs = mlp(width, layers), DistributedDataParallel(mlp(width, layers))
    inputs, targets = (list(each) for each in torch.randn(2, 2, _MICRO_BATCHES, rows, width)[pair.rank])
    stage = Stage(ours, client, 0, 1, replicas=2, replica=pair.rank, loss_fn=mse_loss)

    def with_replicas() -> Any:
        ours.zero_grad()
        stage.step(inputs, targets)
        return next(ours.parameters()).grad

    def with_ddp() -> Any:
        theirs.zero_grad()
        for number, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
            with theirs.no_sync() if number < _MICRO_BATCHES else contextlib.nullcontext():
                (mse_loss(theirs(x), y) / _MICRO_BATCHES).backward()
        return next(theirs.parameters()).grad

    expected = with_ddp().clone()
    return pair.race(
        {"tensorlink": with_replicas, "gloo": with_ddp}, lambda got: torch.allclose(got, expected, atol=1e-7)
    )


def _survive(address: str, folder: str, index: int, reports: Any) -> None:
    with tl.GroupClient(address, group="replacement") as client:
        stage = Stage(mlp(64, 2), client, index, 2, loss_fn=mse_loss)
        optimizer, began = torch.optim.AdamW(stage.parameters()), time.monotonic()
        while True:
            with contextlib.suppress(tl.PeerLost):
                if not stage.load(f"{folder}/survivors", missing_ok=True, optimizer=optimizer):
                    stage.save(f"{folder}/survivors", optimizer=optimizer)
                while True:
                    _step(stage, optimizer, 64)
                    if began:
                        reports.send(time.monotonic() - began)
                        began = 0
