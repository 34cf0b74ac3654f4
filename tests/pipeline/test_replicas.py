"""Two stages by two replicas, in four processes, against one process."""

import datetime
import functools
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tensorlink.pipeline import Stage

from ..support.helpers import in_processes
from .support import WIDTH, batches, gradients, layers, step, unsplit_step

CASES = list(itertools.product(["gpipe", "1f1b"], ["plain", "recompute", "find_unused", "no_sync"]))
STEPS = 3


class Branching(nn.Module):
    """Uses `sometimes` on the first micro-batch only, and so never in the pass that reduces."""

    def __init__(self, always, has_spare):
        super().__init__()
        self.always, self.sometimes = always, nn.Linear(WIDTH, WIDTH)
        self.never = nn.Linear(WIDTH, WIDTH) if has_spare else None
        self.register_buffer("marker", torch.zeros(()))

    def forward(self, x):
        return self.always(self.sometimes(x) if len(x) == 2 else x)


def model(variant):
    return [Branching(layer, has_spare=variant == "find_unused") for layer in layers(2)]


def data(number, replica):
    return batches(3 + replica, seed=2 * number + replica)


def train(module, backward):
    optimizer, history = torch.optim.SGD(module.parameters(), lr=0.5), []
    for number in range(STEPS):
        optimizer.zero_grad()
        backward(number)
        history.append(gradients(module))
        optimizer.step()
    return history


def run_case(client, index, replica, schedule, variant):
    module, reductions = model(variant)[index], []
    wrapper = DistributedDataParallel(module, find_unused_parameters=variant == "find_unused")
    wrapper.register_comm_hook(None, lambda _, bucket: (reductions.append(1), allreduce_hook(None, bucket))[1])
    options = {"schedule": schedule, "name": f"replica{replica}", "recompute": variant == "recompute"}
    stage = Stage(wrapper, client, index, 2, loss_fn=mse_loss, **options)

    def backward(number):
        module.marker.fill_(10 * number + replica)
        if variant == "no_sync":
            with wrapper.no_sync():
                step(stage, *data(number, replica))
        step(stage, *data(number, replica))

    return train(module, backward), len(reductions), module.marker.item()


def member(folder, index, replica, client):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / f"stage{index}"), 2)
    dist.init_process_group("gloo", store=store, rank=replica, world_size=2, timeout=datetime.timedelta(seconds=40))
    results = {case: run_case(client, index, replica, *case) for case in CASES}
    with pytest.raises(ValueError, match="static_graph"):
        Stage(DistributedDataParallel(nn.Linear(1, 1), static_graph=True), client, index, 2)
    dist.destroy_process_group()
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, places = tmp_path_factory.mktemp("stores"), list(itertools.product(range(2), range(2)))
    return dict(zip(places, in_processes(*(functools.partial(member, folder, *p) for p in places)), strict=True))


@pytest.mark.parametrize(("schedule", "variant"), CASES)
def test_replicated_stages_train_as_one_process(results, schedule, variant):
    whole = nn.ModuleList(model(variant))
    weight = 1.0 if variant == "no_sync" else 0.5

    def backward(number):
        for replica in range(2):
            unsplit_step(whole, *data(number, replica), lambda x, y: weight * mse_loss(x, y))

    expected = train(whole, backward)
    for (index, _), by_case in results.items():
        history, reductions, marker = by_case[schedule, variant]
        assert reductions == STEPS
        assert marker == 10 * (STEPS - 1)  # the first replica's buffers are broadcast at every step
        for got, all_gradients in zip(history, expected, strict=True):
            torch.testing.assert_close(got, {name: all_gradients[f"{index}.{name}"] for name in got})
