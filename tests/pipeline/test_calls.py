"""Weights, losses, parameters and broadcasts."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink.pipeline import Stage

from .support import (
    SCHEDULES,
    WIDTH,
    batches,
    chained,
    gradients,
    layers,
    on_stages,
    on_the_same_clients,
    step,
    unsplit_step,
)


@on_the_same_clients(schedule=SCHEDULES, given_by=[0, -1])
def test_row_counts_as_weights_give_the_whole_batchs_gradient(run, schedule, given_by):
    modules, (x, y) = layers(4), torch.randn(2, 10, WIDTH)
    whole = copy.deepcopy(modules)

    def work(stage):
        weights = torch.tensor([3, 3, 3, 1]) if stage.index == given_by % stage.num_stages else None
        return stage.step(*([] if stage.index else [x.split(3), y.split(3)]), weights=weights), stage.losses

    *others, (loss, losses) = on_stages(modules, work, schedule=schedule, run=run)
    assert set(others) == {(None, None)}
    torch.testing.assert_close(loss, unsplit_step(whole, [x], [y]))
    torch.testing.assert_close(losses, list(map(mse_loss, chained(whole, x).split(3), y.split(3))))
    assert not any(each.requires_grad for each in losses)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


@on_the_same_clients(schedule=SCHEDULES, recompute=[False, True])
def test_a_micro_batch_of_weight_0_adds_nothing_even_if_it_is_nan(run, schedule, recompute):
    modules, (inputs, targets) = layers(4), batches(3)
    whole = copy.deepcopy(modules)
    inputs[0].fill_(torch.nan)
    targets[2].fill_(torch.nan)

    def work(stage):
        return (stage.step() if stage.index else stage.step(inputs, targets, [0, 5, 0])), stage.losses

    *_, (loss, losses) = on_stages(modules, work, schedule=schedule, recompute=recompute, run=run)
    assert [each.isnan() for each in losses] == [True, False, True]
    torch.testing.assert_close(loss, unsplit_step(whole, inputs[1:2], targets[1:2]))
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


def test_parameters_are_those_of_all_chunks_and_of_the_last_stages_loss_once_each(join):
    (one, other), loss_fn = layers(2), nn.Bilinear(1, 1, 1)
    for index, modules in enumerate([[one, other], [one, other, loss_fn]]):
        stage = Stage([one, other, one], join(), index, 2, loss_fn=loss_fn, schedule="interleaved")
        assert list(map(id, stage.parameters())) == list(map(id, nn.ModuleList(modules).parameters()))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_broadcast(count):
    def work(stage):
        value = {"index": stage.index, "tensor": torch.full((2,), stage.index)}
        return [stage.broadcast(value), *(stage.broadcast(value, source) for source in range(-count, count))]

    expected = [{"index": i, "tensor": torch.full((2,), i)} for i in [count - 1, *range(count), *range(count)]]
    torch.testing.assert_close(on_stages(layers(count), work), [expected] * count)


def test_training_follows_a_validation_under_one_autocast():
    def run(validates):
        def work(stage):
            with torch.autocast("cpu"):
                for _ in range(validates):
                    stage.forward(None if stage.index else batches(1)[0])
                step(stage, *batches(2))
            return gradients(stage.module)

        return on_stages(layers(2), work)

    torch.testing.assert_close(run(validates=True), run(validates=False))
