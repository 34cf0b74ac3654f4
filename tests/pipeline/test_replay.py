"""`recompute=True` gives the right gradients or refuses."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage

from .support import SCHEDULES, WIDTH, Then, assert_trains_as_unsplit, batches, layers, on_stages, step


@pytest.mark.parametrize("call", ["send", "isend", "recv"])
def test_a_replay_never_moves_a_message_twice(join, call):
    client, other = join(), join()
    for number in range(2 * (call == "recv")):
        other.send("mask", number)

    def talk(h):
        if call == "recv":
            client.recv("mask")
        else:
            getattr(client, call)("mask", 0)
        return h

    with pytest.raises(tl.GradientError, match="'mask' is being replayed"):
        Stage(Then(talk), client, 0, 1, loss_fn=mse_loss, recompute=True).step(*batches(1))
    reader = client if call == "recv" else other
    assert reader.recv("mask") == (call == "recv")
    with pytest.raises(tl.LinkTimeout):
        reader.recv("mask", timeout=0.1)


class Cache:
    def __init__(self):
        self.keys = [torch.ones(1, WIDTH)]
        self.length = torch.ones(())
        self.array = np.ones(1)
        self.random = random.Random(0)


class Caching(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x))
        cache.length += 1
        cache.array += cache.random.random()
        return x * torch.cat(cache.keys).mean(0) / cache.length.item() * cache.array.item()


def test_an_input_that_the_module_changes_is_changed_once_and_replayed_as_it_was():
    inputs, targets = batches(3)
    inputs = [(x, Cache()) for x in inputs]
    assert_trains_as_unsplit([Caching(WIDTH, WIDTH), *layers(1)], inputs, targets, recompute=True)
    assert [(len(cache.keys), cache.length) for _, cache in inputs] == [(2, 2)] * 3


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("state", ["a counter", "python's random numbers", "an order"])
@pytest.mark.parametrize("rows", [2, 500])
def test_a_module_whose_replay_differs_is_refused(state, place, rows):
    counter, generator, modules = itertools.count(1), random.Random(0), layers(2)
    functions = {
        "a counter": lambda h: h * next(counter),
        "python's random numbers": lambda h: h * generator.random(),
        "an order": lambda h: h.roll(next(counter), 1),
    }
    modules[place] = Then(functions[state])
    data = [torch.randn(rows, WIDTH)], [torch.randn(rows, WIDTH)]
    with pytest.raises(tl.GradientError, match="the same outputs when it is run again"):
        on_stages(modules, lambda stage: step(stage, *data), recompute=True)


def test_a_replay_of_outputs_that_are_not_finite_is_left_to_the_scaler():
    modules = [Then(lambda h: h * torch.tensor([torch.nan, torch.inf, 1, 1, 1, 1])), *layers(1)]
    _, loss = on_stages(modules, lambda stage: step(stage, *batches(2)), recompute=True)
    assert loss.isnan()


class Observer(nn.Linear):
    """Scales its gradient by a running peak, which only the later and larger micro-batches raise."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("peak", torch.tensor(3.0))
        self.register_buffer("alias", self.peak)

    def forward(self, x):
        self.peak.clamp_(min=len(x))
        h = super().forward(x)
        return h.detach() + (h - h.detach()) * self.alias.item()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_replay_does_not_see_what_a_later_micro_batch_did_to_a_buffer(schedule):
    modules = [Observer() for _ in range(4)]
    assert_trains_as_unsplit(modules, *batches(5), schedule=schedule, recompute=True)
    assert [module.peak for module in modules] == [6] * 4


class Counting(nn.LazyBatchNorm1d):
    cls_to_become = None

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)

    def forward(self, x):
        self.rows = torch.tensor(len(x)) + (self.rows or 0)
        return super().forward(x)


def test_a_replay_does_not_update_a_buffer_that_the_first_pass_made():
    once, replayed, (inputs, targets) = Counting(), Counting(), batches(2)
    for x in inputs:
        once(x)
    on_stages([replayed], lambda stage: stage.step(inputs, targets), recompute=True)
    torch.testing.assert_close(replayed.state_dict(), once.state_dict())
