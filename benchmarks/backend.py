"""The torch.distributed backend beside gloo and MPI."""

import contextlib
import copy
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from .models import mlp
from .pair import KIB, MIB, Options, Pair, Step, Timing
from .report import Report, amount

SIZES = [KIB, 64 * KIB, MIB, 16 * MIB]

# The most that each ratio may be, at each of SIZES. None is only reported.
_TARGETS: dict[tuple[str, str], list[float | None]] = {
    ("shm", "gloo"): [0.1, 0.1, 0.15, 0.35],
    ("shm", "mpi4py"): [4, 1.5, 1.25, 1.1],
    ("zmq", "gloo"): [None] * 4,
}
_MODELS = [(64, 2), (256, 4), (1024, 4)]  # the width, and the number of layers
_ROWS = 32


def all_reduce(pair: Pair, report: Report) -> None:
    """all_reduce on two ranks, from 1 KiB to 16 MiB"""
    with _group("shm") as shm, _group("zmq") as zmq:
        for size in pair.options.sizes or pair.sized(SIZES, SIZES[:2]):
            ways = {"shm": _through(shm), "zmq": _through(zmq), "gloo": _through(None)}
            times = _race(pair, size, ways | ({"mpi4py": _through_mpi()} if pair.options.mpi else {}))
            for (ours, theirs), limits in _TARGETS.items():
                limit = dict(zip(SIZES, limits, strict=True)).get(size)
                if theirs in times:
                    report.ratio(f"all_reduce of {amount(size)}, {ours} / {theirs}", times, ours, theirs, limit)


def ddp(pair: Pair, report: Report) -> None:
    """A training step under DistributedDataParallel"""
    with _group("shm") as group:
        for width, layers in pair.sized(_MODELS, _MODELS[:1]):
            model = mlp(width, layers)
            batch = torch.randn(2, _ROWS, width)[pair.rank]
            steps = {"tensorlink": _training(model, batch, group), "gloo": _training(model, batch, None)}
            steps["silent"] = _training(model, batch, None, noop_hook)
            times = pair.race(steps, lambda loss: bool(loss.isfinite()))
            weights = sum(each.numel() for each in model.parameters())
            report.ratio(f"a DDP step with {weights:,} weights", times, "tensorlink", "gloo", 0.6)
            report.ratio("  the same if nothing is sent", times, "silent", "gloo", None)


def four_ranks(pair: Pair, report: Report) -> None:
    """all_reduce on four ranks, which start anew"""
    if pair.first:
        options = json.dumps(vars(pair.options))
        commands = [[sys.executable, "-m", __name__, options, str(rank)] for rank in range(4)]
        with contextlib.ExitStack() as stack:
            ranks = [stack.enter_context(subprocess.Popen(command)) for command in commands]
            if any(rank.wait() for rank in ranks):
                raise RuntimeError("one of the four ranks has failed")
    pair.meet()


def _as_one_of_four(options: Options, rank: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{options.folder}/four", rank=rank, world_size=4)
    ranks, report = Pair(rank, options), Report(printing=rank == 0)
    with _group("shm") as shm:
        for size in options.sizes or ranks.sized(SIZES, SIZES[:1]):
            times = _race(ranks, size, {"shm": _through(shm), "gloo": _through(None)})
            report.ratio(f"all_reduce of {amount(size)} on four ranks", times, "shm", "gloo", None)
    dist.destroy_process_group()


@contextlib.contextmanager
def _group(transport: str) -> Iterator[Any]:
    """Ranks on one host choose shared memory, so for ZeroMQ the backend's client is told that it has nothing else."""
    with mock.patch("tensorlink._client.check_transports", return_value=(transport,)):
        group = dist.new_group(backend="tensorlink")
    yield group
    dist.destroy_process_group(group)


def _through(group: Any) -> Callable[[torch.Tensor], Step]:
    return lambda tensor: lambda: dist.all_reduce(tensor, group=group)


def _through_mpi() -> Callable[[torch.Tensor], Step]:
    from mpi4py import MPI

    return lambda tensor: lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())  # faster than the tensor


def _race(pair: Pair, size: int, ways: dict[str, Callable[[torch.Tensor], Step]]) -> dict[str, Timing]:
    """The timed sums are of zeros, which never overflow. So each way first has to add up ones."""
    tensor = torch.zeros(size // 4)
    steps = {name: way(tensor) for name, way in ways.items() if pair.wants(name)}
    for name, step in steps.items():
        tensor.fill_(1)
        step()
        if not tensor.eq(dist.get_world_size()).all():
            raise AssertionError(f"{name} gave a wrong sum")
    tensor.zero_()
    return pair.race(steps, lambda _: not tensor.any())


def _training(model: nn.Module, batch: torch.Tensor, group: Any, hook: Any = None) -> Step:
    wrapped = DistributedDataParallel(copy.deepcopy(model), process_group=group)
    if hook is not None:
        wrapped.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.001)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = wrapped(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


if __name__ == "__main__":
    torch.set_num_threads(1)
    _as_one_of_four(Options(**json.loads(sys.argv[1])), int(sys.argv[2]))
