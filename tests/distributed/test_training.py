"""torch's parallel styles train to the weights of a single process."""

import importlib.util
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from .ranks import on_ranks

STEPS, ROWS = 3, 8


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 4)).double()


def batches():
    return torch.randn(STEPS, 2, ROWS, 4, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def train(model, part=0, parts=1, backward=None, steps=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for x, y in steps or batches():
        optimizer.zero_grad()
        if backward is None:
            mse_loss(model(x.chunk(parts)[part]), y.chunk(parts)[part]).backward()
        else:
            backward(x, y)
        optimizer.step()
    return model


def check(model):
    expected = dict(train(new_model()).named_parameters())
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight.full_tensor() if hasattr(weight, "full_tensor") else weight, expected[name])


def data_parallel(rank):
    size = dist.get_world_size()
    for options in ({}, {"bucket_cap_mb": 1e-4, "find_unused_parameters": True, "gradient_as_bucket_view": True}):
        model = new_model()
        model[0].bias.data += rank  # which DDP must replace by rank 0's
        check(train(DistributedDataParallel(model, **options), rank, size).module)

    table = DistributedDataParallel(nn.Embedding(8, 2, sparse=True))
    table(torch.tensor([rank])).sum().backward()
    assert table.module.weight.grad.to_dense()[:, 0].tolist() == [1 / size] * size + [0] * (8 - size)

    uneven = DistributedDataParallel(new_model())
    with uneven.join():  # the ranks have different numbers of batches
        for x, _ in batches()[: rank + 1]:
            uneven(x).sum().backward()


def functional(rank):
    from torch.distributed import _functional_collectives as functional

    group, size, mine = dist.group.WORLD, dist.get_world_size(), torch.tensor([rank + 1.0])
    ranks = torch.arange(1.0, size + 1)
    assert functional.all_reduce(mine, "sum", group) == ranks.sum()
    assert functional.broadcast(mine, 1, group) == 2
    assert functional.all_gather_tensor(mine, 0, group).equal(ranks)
    assert functional.reduce_scatter_tensor(ranks, "avg", 0, group) == mine
    assert functional.all_to_all_single(ranks, None, None, group).equal(mine.expand(size))
    assert [each.item() for each in functional.all_reduce_coalesced([mine, -mine], "max", group)] == [size, -1]
    pending = functional.all_reduce(mine, "max", group)
    dist.all_reduce(pending)
    assert pending == size * size

    operators = torch.ops._c10d_functional
    for each in (group, dist.new_group(backend="gloo")):
        output = operators.all_gather_into_tensor_out(mine, size, each.group_name, out=torch.empty(size))
        assert operators.wait_tensor(output).equal(ranks)
    dist.monitored_barrier(each)


def test_ddp_and_functional_collectives():
    on_ranks(2, in_turn, data_parallel, functional)


def compiled(rank):
    def traced(x):
        dist.all_reduce(x)
        return x + 1

    def untraced(x):
        dist.barrier()
        dist.all_reduce(x, async_op=True).wait()
        return x + 1

    assert torch.compile(traced, backend="aot_eager", fullgraph=True)(torch.ones(1)) == 3
    assert torch.compile(untraced, backend="eager")(torch.ones(1)) == 3
    wrapped = DistributedDataParallel(new_model())
    train(torch.compile(wrapped, backend="eager"), rank, 2)
    check(wrapped.module)


@pytest.mark.slow
def test_under_torch_compile():
    on_ranks(2, compiled)


def in_turn(rank, *parts):
    for part in parts:
        part(rank)


def sharded(rank, folder):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    check(train(fully_shard(new_model(), mesh=grid), rank, 4))
    check(train(parallelize_module(new_model(), line, plan)))
    both = fully_shard(parallelize_module(new_model(), grid["tensor"], plan), mesh=grid["data"])
    check(train(both, grid["data"].get_local_rank(), 2))

    checkpoint.save(both.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(both.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        checkpoint.load((loaded := fully_shard(new_model(), mesh=line)).state_dict(), checkpoint_id=folder / name)
        check(loaded)

    index = grid["tensor"].get_local_rank()
    half = new_model()[2:] if index else new_model()[:2]
    stage = PipelineStage(half, index, 2, torch.device("cpu"), group=grid["tensor"].get_group())
    schedule = Schedule1F1B(stage, 4, loss_fn=mse_loss)
    check(train(half, backward=lambda x, y: schedule.step(target=y) if index else schedule.step(x)))


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_fsdp_tensor_parallelism_pipelining_and_checkpoints(tmp_path):
    on_ranks(4, sharded, tmp_path, limit=110)


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = new_model()

    def forward(self, x, labels):
        return {"loss": mse_loss(self.layers(x), labels)}


def with_the_trainer(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    from transformers import Trainer, TrainingArguments

    x, y = batches()[0]
    options = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    arguments = TrainingArguments(
        folder, use_cpu=True, per_device_train_batch_size=ROWS // 2, max_steps=STEPS, disable_tqdm=True, **options
    )
    rows = [{"x": row, "labels": label} for row, label in zip(x, y, strict=True)]
    trainer = Trainer(Regression(), arguments, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert dist.get_backend(trainer.model_wrapped.process_group) == "tensorlink"
    expected = train(new_model(), steps=[(x, y)] * STEPS)
    torch.testing.assert_close(trainer.model.layers.state_dict(), expected.state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(mse_loss(expected(x), y).item())


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_the_trainer_of_transformers_uses_the_group_that_it_finds(tmp_path):
    if not all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
        pytest.skip("needs transformers and accelerate")
    on_ranks(2, with_the_trainer, tmp_path, limit=110)
