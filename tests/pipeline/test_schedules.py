import copy
import functools
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from .support import (
    SCHEDULES,
    WIDTH,
    assert_trains_as_unsplit,
    batches,
    chained,
    dealt,
    gradients,
    layers,
    on_stages,
    on_the_same_clients,
    step,
    unsplit_step,
)

schedules = pytest.mark.parametrize("schedule", SCHEDULES)
with_and_without_recompute = pytest.mark.parametrize("recompute", [False, True])


@pytest.mark.parametrize(("stages", "count"), [(1, 1), (1, 3), (2, 1), (2, 5), (4, 2), (4, 4), (4, 9)])
@on_the_same_clients(schedule=SCHEDULES)
def test_gradients_equal_the_unsplit_models(run, schedule, stages, count):
    assert_trains_as_unsplit(layers(stages), *batches(count), schedule=schedule, run=run)


@pytest.mark.parametrize(("stages", "chunks", "count"), [(1, 3, 2), (2, 3, 5), (3, 2, 1), (3, 2, 7), (4, 2, 8)])
def test_any_number_of_chunks_and_micro_batches(stages, chunks, count):
    modules, data = layers(stages * chunks), batches(count)
    run = functools.partial(run_peers, max_pending_bytes=1, timeout=20)
    assert_trains_as_unsplit(modules, *data, schedule="interleaved", chunks=chunks, run=run)
    *_, outputs = on_stages(
        modules, lambda s: s.forward(None if s.index else data[0]), run, chunks, schedule="interleaved"
    )
    torch.testing.assert_close(outputs, [chained(modules, x) for x in data[0]])


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "parts"), [("1f1b", 3), ("interleaved", 6)])
def test_on_every_kind_of_link(run, schedule, parts):
    assert_trains_as_unsplit(layers(parts), *batches(5), run=run, schedule=schedule)


@schedules
def test_with_room_for_one_message_only(schedule):
    run = functools.partial(run_peers, max_pending_bytes=1, timeout=20)
    assert_trains_as_unsplit(layers(4), *batches(9), schedule=schedule, run=run)


@schedules
def test_steps_of_changing_sizes_accumulate_with_evaluations_between(schedule):
    modules, data = layers(3), [batches(count, seed=count) for count in (4, 1, 6)]
    whole = copy.deepcopy(modules)

    def work(stage):
        first, last = stage.index == 0, stage.index == 2
        return [
            (stage.step(x if first else None, y if last else None), stage.forward(y if first else None))
            for x, y in data
        ]

    first, middle, last = on_stages(modules, work, schedule=schedule)
    assert first == middle == [(None, None)] * 3
    torch.testing.assert_close(last, [(unsplit_step(whole, x, y), [chained(whole, v) for v in y]) for x, y in data])
    assert not any(loss.requires_grad or outputs[0].requires_grad for loss, outputs in last)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = layers(2)

    def forward(self, x, mask):
        h = self.used(x)
        return h, {"mask": mask, "extra": [self.unused(x), h, "text", None], "scale": 2}


class Merge(nn.Linear):
    def forward(self, h, rest):
        assert h.requires_grad and not rest["mask"].requires_grad and rest["extra"][2:] == ["text", None]
        return [super().forward(h * rest["scale"]), rest["extra"][1] * rest["mask"]]


class Total(nn.Module):
    def forward(self, parts):
        return sum(parts)


@on_the_same_clients(schedule=SCHEDULES, recompute=[False, True])
def test_nested_values_and_unused_outputs(run, schedule, recompute):
    inputs, targets = batches(3)
    inputs = [(x, (x > 0).float()) for x in inputs]
    modules = [Fork(), Merge(WIDTH, WIDTH), Total()]
    got = assert_trains_as_unsplit(modules, inputs, targets, schedule=schedule, recompute=recompute, run=run)
    assert [gradient for name, gradient in got[0].items() if name.endswith("unused.0.weight")] == [None]


class Ignore(nn.Linear):
    def forward(self, x):
        return super().forward(torch.ones_like(x))


@with_and_without_recompute
def test_a_stage_that_ignores_its_input(recompute):
    got = assert_trains_as_unsplit([*layers(2), Ignore(WIDTH, WIDTH)], *batches(3), recompute=recompute)
    assert set(got[0].values()) == set(got[1].values()) == {None}


@on_the_same_clients(frozen=[[0], [1], [2], [0, 1]], recompute=[False, True])
def test_frozen_stages(run, frozen, recompute):
    modules = layers(3)
    for index in frozen:
        modules[index].requires_grad_(False)
    assert_trains_as_unsplit(modules, *batches(4), recompute=recompute, run=run)


@with_and_without_recompute
def test_a_module_may_change_its_input_in_place(recompute):
    modules = [nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(WIDTH, WIDTH)) for _ in range(3)]
    assert_trains_as_unsplit(modules, *batches(3), recompute=recompute)


def test_validating_first_does_not_expose_the_inputs_to_a_module_that_changes_them_in_training():
    module, (x, y) = nn.Sequential(nn.Dropout(inplace=True), *layers(1)), torch.randn(2, 8, WIDTH)
    original = x.clone()

    def work(stage):
        for is_training in (False, True, True):
            stage.module.train(is_training)
            step(stage, x.chunk(4), y.chunk(4))

    on_stages([module, *layers(1)], work)
    assert torch.equal(x, original)


@with_and_without_recompute
def test_inputs_that_require_grad_get_it(recompute):
    modules, (inputs, targets) = layers(2), batches(3)
    expected = copy.deepcopy([x.requires_grad_() for x in inputs])
    unsplit_step(copy.deepcopy(modules), expected, targets)
    on_stages(modules, lambda stage: step(stage, inputs, targets), recompute=recompute)
    torch.testing.assert_close([x.grad for x in inputs], [x.grad for x in expected])


@on_the_same_clients(schedule=SCHEDULES, targets_on=[0, 1], recompute=[False, True])
def test_chunks_of_inputs_and_targets_may_be_changed_in_place(run, schedule, recompute, targets_on):
    def loss_fn(output, target):
        return mse_loss(output, target.sub_(1))

    modules = [nn.Sequential(nn.LeakyReLU(0.5, inplace=True), layer[0]) for layer in layers(2)]
    whole, (x, y) = copy.deepcopy(modules), torch.randn(2, 8, WIDTH)
    unsplit_step(whole, [x.clone()], [y.clone()], loss_fn)

    def work(stage):
        stage.step(None if stage.index else x.chunk(4), y.chunk(4) if stage.index == targets_on else None)

    on_stages(modules, work, chunks=1, loss_fn=loss_fn, schedule=schedule, recompute=recompute, run=run)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


@with_and_without_recompute
@pytest.mark.parametrize("count", [1, 2])
def test_inputs_and_targets_with_a_history(recompute, count):
    embed, teacher, *modules = everything = layers(2 + count)
    whole, x = copy.deepcopy(everything), torch.randn(8, WIDTH)
    unsplit_step(whole[2:], [whole[0](x)], [whole[1](x)])

    def work(stage):
        stage.step(
            None if stage.index else embed(x).chunk(4), teacher(x).chunk(4) if stage.index == count - 1 else None
        )

    on_stages(modules, work, recompute=recompute)
    torch.testing.assert_close(list(map(gradients, everything)), list(map(gradients, whole)))


@schedules
@on_the_same_clients(mode=[torch.no_grad, torch.inference_mode], recompute=[False, True])
def test_a_validation_step_only_gives_the_loss_and_training_goes_on(run, schedule, mode, recompute):
    modules, data = layers(4), batches(3)
    whole = copy.deepcopy(modules)

    def work(index, count, part, client):
        scaler = torch.amp.GradScaler("cpu", init_scale=1)
        options = {"schedule": schedule, "recompute": recompute, "scaler": scaler, "seed": 0}
        stage = Stage(part, client, index, count, loss_fn=mse_loss, **options)
        with mode():
            loss = step(stage, *copy.deepcopy(data))
        assert all(parameter.grad is None for parameter in stage.parameters())
        step(stage, *data)
        scaler.update()
        return loss

    parts = dealt(modules, schedule)
    *_, loss = run(*(functools.partial(work, i, len(parts), part) for i, part in enumerate(parts)))
    torch.testing.assert_close(loss, unsplit_step(whole, *data))
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))


class Watched(nn.Linear):
    """Counts the activations that are alive whenever it runs."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.activations, self.peak = [], 0

    def forward(self, x):
        output = super().forward(hidden := x.exp())
        self.activations.append(weakref.ref(hidden.untyped_storage()))
        self.peak = max(self.peak, sum(each() is not None for each in self.activations))
        return output.tanh()


@pytest.mark.parametrize(
    ("options", "peaks"),
    [
        ({"schedule": "1f1b"}, [4, 3, 2, 1]),
        ({"schedule": "gpipe"}, [10] * 4),
        ({"schedule": "zero-bubble"}, [4] * 4),
        ({"schedule": "interleaved"}, [4, 3, 2, 1]),
        ({"schedule": "gpipe", "recompute": True}, [1] * 4),
    ],
)
def test_how_many_activations_a_stage_holds(options, peaks):
    modules, data = [Watched() for _ in range(4)], batches(10)
    on_stages(modules, lambda stage: step(stage, *data), **options)
    assert [module.peak for module in modules] == peaks
    assert not any(each() for module in modules for each in module.activations)


def test_two_pipelines_share_one_client(join):
    client, modules, data = join(), layers(4), batches(3)
    whole = copy.deepcopy(modules)

    def work(number, _):
        return step(Stage(modules[number], client, number % 2, 2, loss_fn=mse_loss, name=f"p{number // 2}"), *data)

    losses = run_peers(*(functools.partial(work, number) for number in range(4)))
    torch.testing.assert_close(losses, [None, unsplit_step(whole[:2], *data), None, unsplit_step(whole[2:], *data)])
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)))
