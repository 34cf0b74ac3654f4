import copy
import functools
import math

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.functional import mse_loss

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from .support import assert_trains_as_unsplit, batches, chained, dealt, layers, on_stages, step, unsplit_step

STEPS = [batches(3, seed) for seed in range(5)]


def train(module, scaler, backward, clip, overflowing=None, fused=False):
    """The scale after each step, and whether the weights moved in it. `overflowing` overflows in the second."""
    parameters, history = list(module.parameters()), []
    optimizer = torch.optim.SGD(parameters, lr=0.1, fused=fused) if parameters else None
    for number, batch in enumerate(STEPS):
        module.zero_grad()
        before = copy.deepcopy(parameters)
        hook = overflowing.register_hook(lambda g: g * math.inf) if number == 1 and overflowing is not None else None
        backward(*batch)
        if hook:
            hook.remove()
        if clip:
            optimizer and scaler.unscale_(optimizer)
            clip(0.1)
        optimizer and scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), not all(map(torch.equal, before, parameters))))
    return history


def train_split(modules, scalers, overflow_on, clip=False, fused=False, schedule="1f1b"):
    def work(index, client):
        module, scaler = modules[index], scalers[index]
        stage = Stage(module, client, index, len(modules), loss_fn=mse_loss, scaler=scaler, schedule=schedule)
        overflowing = list(module.parameters())[1] if index == overflow_on else None
        return train(module, scaler, functools.partial(step, stage), clip and stage.clip_grad_norm_, overflowing, fused)

    return run_peers(*(functools.partial(work, index) for index in range(len(modules))))


def train_whole(whole, overflow_on, clip=False):
    scaler = new_scaler()

    def backward(inputs, targets):
        scaler.scale(mse_loss(chained(whole, torch.cat(inputs)), torch.cat(targets))).backward()

    clip = clip and functools.partial(nn.utils.clip_grad_norm_, list(whole.parameters()))
    return train(whole, scaler, backward, clip, whole[overflow_on][0].bias)


def new_scaler(scale=1024.0):
    return GradScaler("cpu", init_scale=scale, growth_interval=2)


EXPECTED = [(1024, True), (512, False), (512, True), (1024, True), (1024, True)]


@pytest.mark.parametrize(("clip", "fused"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("overflow_on", [0, 2])
def test_an_overflow_on_one_stage_makes_all_skip(overflow_on, clip, fused):
    modules = layers(3)
    whole = nn.ModuleList(copy.deepcopy(modules))
    assert train_whole(whole, overflow_on, clip) == EXPECTED
    assert train_split(modules, [new_scaler() for _ in modules], overflow_on, clip, fused) == [EXPECTED] * 3
    torch.testing.assert_close(nn.ModuleList(modules).state_dict(), whole.state_dict())


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_an_overflow_makes_all_skip_under_the_other_schedules(schedule):
    modules = layers(4)
    whole, parts = nn.ModuleList(copy.deepcopy(modules)), dealt(modules, schedule)
    train_whole(whole, overflow_on=1, clip=True)
    assert train_split(parts, [new_scaler() for _ in parts], 1, clip=True, schedule=schedule) == [EXPECTED] * len(parts)
    torch.testing.assert_close(nn.ModuleList(modules).state_dict(), whole.state_dict())


def test_stages_without_gradients_keep_the_same_scale():
    modules = [*layers(3), nn.Tanh()]
    modules[0].requires_grad_(False)
    modules[2].requires_grad_(False)
    whole = nn.ModuleList(copy.deepcopy(modules))
    train_whole(whole, overflow_on=1)
    still = [(scale, False) for scale, _ in EXPECTED]
    assert train_split(modules, [new_scaler() for _ in modules], overflow_on=1) == [still, EXPECTED, still, still]
    torch.testing.assert_close(nn.ModuleList(modules).state_dict(), whole.state_dict())


def test_scalers_that_start_apart_take_the_first_stages_scale():
    modules = layers(2)
    whole = nn.ModuleList(copy.deepcopy(modules))
    train_whole(whole, overflow_on=0)
    assert train_split(modules, [new_scaler(), new_scaler(8.0)], overflow_on=0) == [EXPECTED] * 2
    torch.testing.assert_close(nn.ModuleList(modules).state_dict(), whole.state_dict())


@pytest.mark.parametrize("is_optimized", [True, False])
def test_an_overflow_outside_the_modules_makes_all_skip_once(is_optimized):
    modules, temperature = layers(2), nn.Parameter(torch.ones(()))
    factors = iter([1] * 3 + [math.inf] * 3 + [1] * 9)
    temperature.register_hook(lambda gradient: gradient * next(factors))

    def work(index, client):
        scaler, trained = new_scaler(), nn.ParameterList(modules[index].parameters())
        if index == 1 and is_optimized:  # else nobody clears its gradient
            trained.append(temperature)
        stage = Stage(
            modules[index], client, index, 2, loss_fn=lambda x, y: mse_loss(x * temperature, y), scaler=scaler
        )
        return train(trained, scaler, functools.partial(step, stage), clip=False)

    assert run_peers(functools.partial(work, 0), functools.partial(work, 1)) == [EXPECTED] * 2


def test_a_disabled_scaler_changes_nothing():
    assert_trains_as_unsplit(layers(2), *batches(3), scaler=GradScaler("cpu", enabled=False))


@pytest.mark.parametrize("recompute", [False, True])
def test_autocast_around_a_step(recompute):
    modules, data = layers(2), batches(1)
    whole = nn.ModuleList(copy.deepcopy(modules))
    with torch.autocast("cpu", torch.bfloat16):
        loss = mse_loss(chained(whole, data[0][0]), data[1][0])
    loss.backward()
    seen = []
    modules[0][0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))

    def work(stage):
        with torch.autocast("cpu", torch.bfloat16):
            return step(stage, *data)

    assert on_stages(modules, work, recompute=recompute)[1] == loss != unsplit_step(layers(2), *data)
    assert seen == [False]
    got, expected = ([p.grad for p in model.parameters()] for model in (nn.ModuleList(modules), whole))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
