"""Two stages, each over two ranks with FSDP2 or tensor parallelism, against one process."""

import copy
import datetime
import functools
import itertools
import os
import pkgutil
from unittest import mock
from warnings import catch_warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import tensorlink as tl
from tensorlink.pipeline import Stage

from ..support.helpers import in_processes
from .support import SCHEDULES, batches, chained, layers, step

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

FSDP = ["fsdp", "fsdp, recompute", "fsdp, checkpoint", "fsdp, no weights", "fsdp, no sync"]
TENSOR_PARALLEL = ["tp", "tp, recompute", "tp, no weights", "tp, replicated output", "tp, sharded output"]
CASES = [
    *itertools.product(SCHEDULES, ["fsdp", "tp"]),
    *itertools.product(["zero-bubble"], ["fsdp, recompute", "fsdp, checkpoint", "tp, recompute", "tp, sharded output"]),
    *itertools.product(["1f1b"], ["fsdp, no weights", "fsdp, no sync", "tp, no weights", "tp, replicated output"]),
]
STEPS = 2
# Without any stage, torch 2.8 gets the gradients wrong where one block hands the next a DTensor. A cut follows block 1.
RETURN_DTENSORS = [1] if torch.__version__ < "2.9" else [0, 1, 2]
REDUCE = "torch.distributed.fsdp._fully_shard._fsdp_param_group.foreach_reduce"


class Block(nn.Module):
    is_checkpointed = False

    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = up, down

    def forward(self, x):
        hidden = checkpoint(self.up, x, use_reentrant=False) if self.is_checkpointed else self.up(x)
        return self.down(hidden.tanh())


def model():
    """The tied weight is split by rows in one block, and by columns in the other."""
    linears = [layer[0] for layer in layers(8)]
    linears[-1].weight = linears[0].weight
    return nn.ModuleList(Block(*linears[i : i + 2]) for i in range(0, 8, 2))


def data(number, rank, variant):
    """Under FSDP, the ranks have different numbers of micro-batches, and only one of them skips its last."""
    rank *= variant in FSDP
    return *batches(3 + rank, seed=2 * number + rank), [1, 2, 7, 0] if rank else [1, 2, 3]


def shard(blocks, numbers, mesh, variant):
    from torch.distributed.fsdp import fully_shard  # slow to import
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block, number in zip(blocks, numbers, strict=True):
        block.is_checkpointed = "checkpoint" in variant
        if variant in FSDP:
            fully_shard(block.up, mesh=mesh)
            fully_shard(block, mesh=mesh)
        else:
            between = Shard(0) if "sharded" in variant else Replicate()
            down = RowwiseParallel(output_layouts=between, use_local_output=False)
            is_plain = number not in RETURN_DTENSORS or "output" not in variant
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel() if is_plain else down})


def run_case(client, index, rank, mesh, schedule, variant):
    numbers = [index, index + 2] if schedule == "interleaved" else [2 * index, 2 * index + 1]
    blocks = [copy.deepcopy(model()[number]) for number in numbers]
    shard(blocks, numbers, mesh, variant)
    weight = blocks[1].down.weight if index else blocks[0].up.weight
    options = {"schedule": schedule, "name": f"{schedule}/{variant}/{rank}", "recompute": "recompute" in variant}
    options |= {"tied": {"weight": weight}}
    stage = Stage(
        blocks if schedule == "interleaved" else nn.Sequential(*blocks), client, index, 2, loss_fn=mse_loss, **options
    )
    optimizer, history = torch.optim.SGD(stage.parameters(), lr=5.0), []

    def take_step(number):
        inputs, targets, weights = data(number, rank, variant)
        return stage.step() if index else stage.step(inputs, targets, None if "no weights" in variant else weights)

    with torch.inference_mode():
        stage.forward(None if index else data(0, rank, variant)[0][:1])
        take_step(0)
    for number in range(STEPS):
        optimizer.zero_grad()
        for syncs in [False, True] if "no sync" in variant else []:
            for block in blocks:
                block.set_requires_gradient_sync(syncs)
            if not syncs:
                take_step(number)
        with mock.patch(REDUCE, wraps=pkgutil.resolve_name(REDUCE)) as reduce:
            take_step(number)
        torch.testing.assert_close(stage.all_reduce(weight.detach()).full_tensor(), 2 * weight.full_tensor())
        norm = stage.clip_grad_norm_(0.05)
        found = {
            f"{n}.{name}": each.grad.full_tensor()
            for n, block in zip(numbers, blocks, strict=True)
            for name, each in block.named_parameters()
        }
        history.append((norm, found, reduce.call_count))
        optimizer.step()
    return history


def overflow_in_one_shard(client, index, rank, mesh):
    blocks = [copy.deepcopy(model()[index])]
    shard(blocks, [index], mesh, "fsdp")
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    stage = Stage(blocks[0], client, index, 2, loss_fn=mse_loss, scaler=scaler, name=f"overflow/{rank}")
    optimizer, outcomes = torch.optim.SGD(stage.parameters(), lr=1.0), []
    for overflows in (False, True):
        step(stage, *batches(2))
        if overflows and (index, rank) == (1, 1):
            blocks[0].up.bias.grad.to_local().fill_(torch.inf)
        step(stage, *batches(2))
        before = blocks[0].down.weight.to_local().clone()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        outcomes.append((scaler.get_scale(), torch.equal(before, blocks[0].down.weight.to_local())))
    return outcomes


def fail_and_resume(client, index, rank, mesh, variant, folder):
    """The weights after each of two steps: the second as it was, after a bad batch, and from the checkpoint."""
    blocks = [copy.deepcopy(model()[index])]
    shard(blocks, [index], mesh, variant)
    stage = Stage(blocks[0], client, index, 2, loss_fn=mse_loss, name=f"resume/{variant}/{rank}")
    optimizer, (inputs, targets, _) = torch.optim.AdamW(stage.parameters(), lr=0.1), data(0, rank, variant)

    def train():
        optimizer.zero_grad()
        step(stage, inputs, targets)
        optimizer.step()
        return [each.full_tensor().clone() for each in stage.parameters()]

    first = train()
    stage.save(folder, optimizer=optimizer)
    results = [train()]
    for is_disturbed in (False, True):
        assert stage.load(folder, optimizer=optimizer) == 1
        if is_disturbed:  # in the last stage, after both have run backward passes
            with (
                pytest.raises((RuntimeError, tl.PeerLost), match="must match the size"),
                catch_warnings(action="ignore"),
            ):
                step(stage, inputs, [*targets[:-1], torch.ones(1, 2)])
        results.append(train())
    return first, results


def member(folder, index, rank, client):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), 4)
    timeout = datetime.timedelta(seconds=40)
    dist.init_process_group("gloo", store=store, rank=2 * index + rank, world_size=4, timeout=timeout)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    results = {case: run_case(client, index, rank, mesh, *case) for case in CASES}
    results["overflow"] = overflow_in_one_shard(client, index, rank, mesh)
    for variant in ("fsdp", "tp"):
        results[variant] = fail_and_resume(client, index, rank, mesh, variant, folder / variant)
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, places = tmp_path_factory.mktemp("store"), itertools.product(range(2), range(2))
    return in_processes(*(functools.partial(member, folder, *place) for place in places), time_limit=170)


@pytest.mark.parametrize(("schedule", "variant"), CASES)
def test_gradients_clipping_and_ties_equal_those_of_one_process(results, schedule, variant):
    whole = model()
    optimizer = torch.optim.SGD(whole.parameters(), lr=5.0)
    for number in range(STEPS):
        optimizer.zero_grad()
        inputs, targets, weights = map(list.__add__, data(number, 0, variant), data(number, 1, variant))
        weights = list(map(len, inputs)) if "no weights" in variant else weights
        for x, y, weight in zip(inputs, targets, weights, strict=True):
            (mse_loss(chained(whole, x), y) * weight / sum(weights) * (2 if "no sync" in variant else 1)).backward()
        expected_norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.05)
        for by_case in results:
            norm, found, reductions = by_case[schedule, variant][number]
            torch.testing.assert_close(norm, expected_norm)
            expected = {name: whole.get_parameter(name).grad for name in found}
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
            assert reductions == (4 if variant in FSDP else 0)  # one for each call of fully_shard
        optimizer.step()


def test_an_overflow_in_one_shard_makes_every_rank_skip(results):
    assert [by_case["overflow"] for by_case in results] == [[(4, False), (2, True)]] * 4


@pytest.mark.parametrize("variant", ["fsdp", "tp"])
def test_all_ranks_save_one_checkpoint_and_go_on_from_it_or_after_a_bad_batch(results, variant):
    for first, (second, *again) in (by_case[variant] for by_case in results):
        torch.testing.assert_close(again, [second] * 2, rtol=0, atol=0)
        assert not any(map(torch.equal, first, second))
