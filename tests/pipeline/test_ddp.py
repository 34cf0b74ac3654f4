"""Two stages by two replicas, in four processes, against one process."""

import contextlib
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
from torch.utils.checkpoint import checkpoint

from tensorlink.pipeline import Stage

from ..support.helpers import in_processes
from .support import SCHEDULES, WIDTH, batches, layers, step, unsplit_step

pytestmark = pytest.mark.slow

CASES = list(itertools.product(SCHEDULES, ["plain", "recompute", "find_unused", "no_sync", "reentrant", "tied"]))
STEPS = 3


class Branching(nn.Module):
    """Uses `sometimes` on the first micro-batch only, and so never in the pass that reduces."""

    def __init__(self, always, has_spare, is_checkpointed):
        super().__init__()
        self.always, self.sometimes = always, nn.Linear(WIDTH, WIDTH)
        self.never = nn.Linear(WIDTH, WIDTH) if has_spare else None
        self.is_checkpointed = is_checkpointed
        self.register_buffer("marker", torch.zeros(()))

    def forward(self, x):
        x = self.sometimes(x) if len(x) == 2 else x
        return (
            checkpoint(self.always, x.requires_grad_(), use_reentrant=True) if self.is_checkpointed else self.always(x)
        )


def model(variant):
    parts = [Branching(layer, variant == "find_unused", variant == "reentrant") for layer in layers(4)]
    if variant == "tied":
        parts[3].always[0].weight = parts[0].always[0].weight
    return parts


def data(number, replica):
    return batches(3 + replica, seed=2 * number + replica)


def train(module, backward):
    optimizer, history = torch.optim.SGD(module.parameters(), lr=0.5), []
    for number in range(STEPS):
        optimizer.zero_grad()
        backward(number)
        history.append({name: each.grad for name, each in module.named_parameters(remove_duplicate=False)})
        optimizer.step()
    return history


def run_case(client, index, replica, schedule, variant):
    parts, reductions = model(variant), []
    numbers = [index, index + 2] if schedule == "interleaved" else [2 * index, 2 * index + 1]
    own = nn.ModuleDict({str(number): parts[number] for number in numbers})
    chunks = own.values() if schedule == "interleaved" else [nn.Sequential(*own.values())]
    wrappers = [DistributedDataParallel(each, find_unused_parameters=variant == "find_unused") for each in chunks]
    for wrapper in wrappers:
        wrapper.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))
    options = {"schedule": schedule, "name": f"replica{replica}", "recompute": variant == "recompute"}
    if variant == "tied":
        options["tied"] = {"weight": parts[0].always[0].weight}
    stage = Stage(wrappers if schedule == "interleaved" else wrappers[0], client, index, 2, loss_fn=mse_loss, **options)
    marker = parts[numbers[0]].marker

    def backward(number):
        marker.fill_(10 * number + replica)
        if variant in ("no_sync", "tied"):
            with contextlib.ExitStack() as stack:
                for wrapper in wrappers:
                    stack.enter_context(wrapper.no_sync())
                step(stage, *data(number, replica))
        step(stage, *data(number, replica))

    return train(own, backward), len(reductions), marker.item()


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
    steps = 2 if variant in ("no_sync", "tied") else 1

    def backward(number):
        (x0, y0), (x1, y1) = data(number, 0), data(number, 1)
        unsplit_step(whole, x0 + x1, y0 + y1, lambda x, y: steps * mse_loss(x, y))

    expected = train(whole, backward)
    for by_case in results.values():
        history, reductions, marker = by_case[schedule, variant]
        assert reductions == STEPS * (2 if schedule == "interleaved" else 1)
        assert marker == 10 * (STEPS - 1)  # the first replica's buffers are broadcast at every step
        for got, all_gradients in zip(history, expected, strict=True):
            torch.testing.assert_close(got, {name: all_gradients[name] for name in got})
