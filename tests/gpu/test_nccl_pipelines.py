"""A pipeline's use of its GPUs, on the stand-in."""

import contextlib
import functools
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from tensorlink.pipeline import Stage
from tensorlink.pipeline._exchange.gpus import Gpus
from tensorlink.testing import run_peers


@pytest.mark.parametrize(("current", "selected"), [(0, 2), (3, 3)])
def test_a_stage_selects_its_modules_gpu_unless_one_of_them_is_selected(monkeypatch, current, selected):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    parameters = [torch.ones(1), *(SimpleNamespace(is_cuda=True, device=torch.device("cuda", n)) for n in (2, 3))]
    with Gpus(lambda: parameters, False).selected() as index:
        assert index == selected


@pytest.mark.parametrize(("mesh", "synchronized"), [("cpu", []), ("cuda", [3])])
def test_a_stage_with_parameters_on_the_cpu_takes_turns_only_if_fsdp_has_offloaded_them(
    monkeypatch, mesh, synchronized
):
    seen = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "synchronize", seen.append)
    monkeypatch.setattr("tensorlink.pipeline._exchange.gpus.is_dtensor", lambda _: True)
    stage = Gpus(lambda: [SimpleNamespace(is_cuda=False, device_mesh=SimpleNamespace(device_type=mesh))], True)
    stage.agree("step", None, None)
    with stage.collectives("step"):
        assert stage.take_turns == bool(synchronized)
    assert seen == synchronized


def test_no_transfer_is_under_way_during_a_ddp_stages_collectives(gpus, monkeypatch):
    monkeypatch.setattr("tensorlink.pipeline._exchange.gpus._are_in_use", lambda: True)
    monkeypatch.setattr("tensorlink.pipeline._exchange.gpus.gpus_of", lambda _: [0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    seen = []

    def note_collective():
        gpus.paused = True  # whatever is under way, or begins meanwhile, stays in sight
        before = len(gpus.transfers)
        time.sleep(0.05)
        seen.append((before, sum(len(gpu.queue) for gpu in gpus.gpus)))
        gpus.paused = False

    def reduce(_, bucket):
        note_collective()
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def work(index, client):
        module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        if index == 1:
            module = nn.parallel.DistributedDataParallel(module)
            module.register_comm_hook(None, reduce)
            module._sync_buffers = note_collective
        stage = Stage(module, client, index, 3, loss_fn=nn.functional.mse_loss)
        for _ in range(2):
            stage.step(*[[torch.randn(3, 4)] * 2 if index == 0 else None] * 2)
        if index == 1:
            note_collective()  # the program's own, while the first stage is in the next call already
        stage.broadcast(torch.ones(4), source=0)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        run_peers(*(functools.partial(work, index) for index in range(3)), transport=["nccl", "shm"])
    finally:
        dist.destroy_process_group()
    assert seen == [(0, 0), (8, 0), (8, 0), (16, 0), (16, 0)]  # a step is two micro-batches, over two links and back


def test_the_search_for_an_overflow_waits_for_the_sums_of_tied_weights(gpus, monkeypatch):
    """On sharded gradients it is a collective."""
    monkeypatch.setattr("tensorlink.pipeline._exchange.gpus._are_in_use", lambda: True)
    monkeypatch.setattr(Gpus, "_of_collectives", lambda _: [0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    seen = []

    def search(_):
        before = len(gpus.transfers)
        time.sleep(0.05)
        seen.append(len(gpus.transfers) - before)
        return False

    def work(index, client):
        module, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu")
        nn.init.ones_(module.bias)
        stage = Stage(module, client, index, 2, loss_fn=nn.functional.mse_loss, scaler=scaler, tied={"b": module.bias})
        stage.step(*[[torch.randn(3, 4)] if index == 0 else None] * 2)

    monkeypatch.setattr("tensorlink.pipeline._hooks.scaling.has_overflowed", search)
    run_peers(*(functools.partial(work, index) for index in range(2)), transport=["nccl", "shm"])
    assert seen == [0, 0]
