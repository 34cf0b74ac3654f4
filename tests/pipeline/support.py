"""Small models, and the unsplit training that pipelines are compared with."""

import copy
import functools
import inspect
import itertools

import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..support.helpers import in_background

WIDTH = 6
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


def layers(count):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(count)]


def batches(count, seed=1):
    """Inputs and targets, with another shape for each micro-batch."""
    generator = torch.Generator().manual_seed(seed)
    return [[torch.randn(2 + i, WIDTH, generator=generator) for i in range(count)] for _ in range(2)]


def chained(modules, value):
    for module in modules:
        value = module(*value) if isinstance(value, tuple) else module(value)
    return value


def unsplit_step(modules, inputs, targets, loss_fn=mse_loss):
    """The losses are means over the elements of the targets, where those are tensors."""
    losses = [loss_fn(chained(modules, x), y) for x, y in zip(inputs, targets, strict=True)]
    sizes = [y.numel() if isinstance(y, torch.Tensor) else 1 for y in targets]
    loss = sum(each * size for each, size in zip(losses, sizes, strict=True)) / sum(sizes)
    loss.backward()
    return loss.detach()


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def step(stage, inputs, targets):
    return stage.step(inputs, targets) if stage.index == 0 else stage.step()


def dealt(modules, schedule, chunks=2):
    """Each stage's share of the modules. An interleaved pipeline gets `chunks` times fewer stages, where it can."""
    if schedule != "interleaved":
        return modules
    count = len(modules) // chunks if len(modules) % chunks == 0 else len(modules)
    return [nn.ModuleList(modules[i::count]) for i in range(count)]


def on_the_same_clients(**values):
    """As `parametrize`, but in one test, since starting and linking clients takes as long as a small step.

    The test also gets `run`, which stands for `run_peers`.
    """

    def decorate(test):
        @functools.wraps(test)
        def each_in_turn(join, **others):
            client = functools.cache(lambda index: join(timeout=20))

            def run(*peers):
                futures = [in_background(peer, client(index)) for index, peer in enumerate(peers)]
                return [future.result() for future in futures]

            for combination in itertools.product(*values.values()):
                print(case := dict(zip(values, combination, strict=True)))  # shown if it fails
                test(run=run, **case, **others)

        names = ["join", *(name for name in inspect.signature(test).parameters if name not in (*values, "run"))]
        each_in_turn.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        return each_in_turn

    return decorate


def on_stages(modules, work, run=run_peers, chunks=2, **options):
    """The results of `work(stage)`, with the modules dealt to stages."""
    options, modules = {"loss_fn": mse_loss, **options}, dealt(modules, options.get("schedule"), chunks)
    return run(*(functools.partial(_work, work, each, i, len(modules), options) for i, each in enumerate(modules)))


def _work(work, module, index, count, options, client):
    return work(Stage(module, client, index, count, **options))


def _step_and_report(inputs, targets, stage):
    return step(stage, inputs, targets), gradients(stage.module)


def assert_trains_as_unsplit(modules, inputs, targets, loss_fn=mse_loss, **options):
    """Returns each stage's gradients."""
    whole = copy.deepcopy(modules)
    loss = unsplit_step(whole, copy.deepcopy(inputs), targets, loss_fn)
    work = functools.partial(_step_and_report, inputs, targets)
    losses, got = zip(*on_stages(modules, work, loss_fn=loss_fn, **options), strict=True)
    torch.testing.assert_close(list(losses), [None] * (len(losses) - 1) + [loss])
    whole = dealt(whole, options.get("schedule"), options.get("chunks", 2))
    torch.testing.assert_close(list(got), [gradients(module) for module in whole])
    return got


class Then(nn.Module):
    """A linear layer and a function, which comes after it or `first`."""

    def __init__(self, function, first=False):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.function = function
        self.first = first

    def forward(self, *values):
        return self.linear(self.function(*values)) if self.first else self.function(self.linear(*values))
