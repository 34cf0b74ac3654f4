"""Declared ties, and one parameter that stages on threads share."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..support.helpers import assert_same_bits
from .support import SCHEDULES, WIDTH, batches, dealt, gradients, layers, on_stages, step, unsplit_step


def with_ties(parts, tied, work, **options):
    def peer(index, client):
        return work(Stage(parts[index], client, index, len(parts), loss_fn=mse_loss, tied=tied[index], **options))

    return run_peers(*(functools.partial(peer, index) for index in range(len(parts))))


def tied_model(holders):
    whole = nn.ModuleList(layers(4))
    for number in holders:
        whole[number][0].weight = whole[holders[0]][0].weight
    return whole


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "holders", [(0, 3), *(pytest.param(each, marks=pytest.mark.slow) for each in [(1, 2), (0, 1, 3)])]
)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_tied_weights_train_as_one_when_steps_accumulate(schedule, holders, set_to_none):
    whole = tied_model(holders)
    parts = [copy.deepcopy(part) for part in dealt(list(whole), schedule)]
    copies = [parts[n % 2][n // 2] if schedule == "interleaved" else parts[n] for n in holders]
    tied = [{} for _ in parts]
    for number, holder in zip(holders, copies, strict=True):
        tied[number % len(parts)]["w"] = holder[0].weight

    def train(parameters, backward, clip):
        optimizer, norms = torch.optim.SGD(parameters, lr=5.0), []
        for number in range(3):
            optimizer.zero_grad(set_to_none)
            backward(*batches(3, number))
            with torch.inference_mode(number == 1):
                backward(*batches(2, number))
            norms.append(clip(0.05))
            optimizer.step()
        return norms

    def backward(*batch):
        return torch.is_inference_mode_enabled() or unsplit_step(whole, *batch)

    def work(stage):
        return train(stage.parameters(), functools.partial(step, stage), stage.clip_grad_norm_)

    norms = train(whole.parameters(), backward, lambda n: nn.utils.clip_grad_norm_(whole.parameters(), n))
    torch.testing.assert_close(with_ties(parts, tied, work, schedule=schedule), [norms] * len(parts))
    torch.testing.assert_close(
        *([part.state_dict() for part in each] for each in (parts, dealt(list(whole), schedule)))
    )
    assert_same_bits(copies[0][0].weight, copies[-1][0].weight)


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize("variant", ["undeclared", "declared", "with a copy"])
def test_one_parameter_on_two_threads_is_summed_counted_and_clipped_once(variant, schedule):
    holders = (0, 1, 3) if variant == "with a copy" else (1, 3)
    whole, parts = tied_model(holders), list(tied_model(holders))
    parts[0] = copy.deepcopy(parts[0])
    tied = [{"w": parts[i][0].weight} if i in holders and variant != "undeclared" else {} for i in range(4)]

    def work(stage):
        for seed in range(2):
            step(stage, *batches(3, seed))
        return stage.clip_grad_norm_(0.01), copy.deepcopy(gradients(stage.module))

    for seed in range(2):
        unsplit_step(whole, *batches(3, seed))
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.01)
    expected = [(norm, gradients(part)) for part in whole]
    torch.testing.assert_close(with_ties(parts, tied, work, schedule=schedule), expected, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("updaters", [[1], [1, 3]])
def test_only_the_first_thread_that_holds_a_parameter_may_update_it(updaters):
    def work(stage):
        step(stage, *batches(2))
        if stage.index in updaters:
            torch.optim.SGD(stage.parameters()).step()

    refusal = pytest.raises(tl.GradientError, match="first holder's optimizer")
    with refusal if 3 in updaters else contextlib.nullcontext():
        on_stages(list(tied_model((1, 3))), work)


def test_a_sparse_embedding_may_be_tied_to_a_head():
    whole = nn.ModuleList([nn.Embedding(WIDTH, WIDTH, sparse=True), nn.Linear(WIDTH, WIDTH)])
    whole[1].weight = whole[0].weight
    parts, data = [copy.deepcopy(part) for part in whole], ([torch.tensor([1, 1])], batches(1)[1])
    with_ties(parts, [{"w": part.weight} for part in parts], lambda stage: [step(stage, *data) for _ in range(2)])
    unsplit_step(whole, *data)
    torch.testing.assert_close([part.weight.grad for part in parts], [2 * whole[0].weight.grad] * 2)


@pytest.mark.parametrize(
    ("fault", "kind", "text"),
    [
        ("name", tl.MismatchError, "only stage 0 has 'w' in tied="),
        ("shape", tl.MismatchError, r"stages 0 and 1 differ: one is torch.float32 of shape \(6, 6\)"),
        ("frozen", tl.MismatchError, "and frozen"),
        ("values", tl.MismatchError, "hold different values"),
        ("gradient", tl.GradientError, "different gradients before this step"),
    ],
)
def test_copies_that_are_not_one_weight_are_refused(fault, kind, text):
    parts = layers(2) if fault == "values" else [*layers(1), *layers(1)]
    last = {"w2" if fault == "name" else "w": parts[1][0].bias if fault == "shape" else parts[1][0].weight}
    parts[0].requires_grad_(fault != "frozen")
    if fault == "gradient":
        parts[1][0].weight.grad = torch.ones(WIDTH, WIDTH)
    with pytest.raises(kind, match=text):
        with_ties(parts, [{"w": parts[0][0].weight}, last], lambda stage: step(stage, *batches(1)))


def test_a_tie_to_a_parameter_that_has_been_replaced_is_refused(join):
    (module,) = layers(1)
    stage = Stage(module, join(), 0, 1, loss_fn=mse_loss, tied={"w": module[0].weight})
    module.load_state_dict(module.state_dict(), assign=True)
    with pytest.raises(ValueError, match="not a parameter of this stage"):
        stage.step(*batches(1))


def test_one_stage_alone_may_declare_a_tie():
    (module,) = layers(1)
    on_stages([module], lambda stage: step(stage, *batches(2)), tied={"w": module[0].weight})
    (whole,) = layers(1)
    unsplit_step([whole], *batches(2))
    torch.testing.assert_close(gradients(module), gradients(whole))


@pytest.mark.parametrize("form", [lambda gradient: gradient, torch.clone, torch.Tensor.double])
@pytest.mark.parametrize("variant", ["declared copies", "one object"])
def test_summing_a_gradient_that_is_the_sum_already_is_refused(variant, form):
    parts = list(tied_model((0, 3)))
    if variant == "declared copies":
        parts = [copy.deepcopy(part) for part in parts]
    weights = {index: parts[index][0].weight for index in (0, 3)}
    tied = [{"w": weights[i]} if i in weights and variant == "declared copies" else {} for i in range(4)]

    def work(stage):
        step(stage, *batches(2))
        weight = weights.get(stage.index)
        total = stage.all_reduce(None if weight is None else form(weight.grad))
        if stage.index == 0:
            weight.grad.copy_(total)
            torch.optim.SGD([weight]).step()

    with pytest.raises(tl.GradientError, match=r"all_reduce\(\) .* already"):
        with_ties(parts, tied, work)


def test_other_tensors_may_be_summed_beside_a_tie():
    parts = [*layers(1), *layers(1)]

    def work(stage):
        step(stage, *batches(2))
        stage.all_reduce(stage.module[0].bias.grad)
        stage.all_reduce(torch.zeros(WIDTH, WIDTH))
        total = stage.all_reduce(torch.eye(WIDTH))
        stage.clip_grad_norm_(1)
        torch.optim.SGD(stage.parameters()).step()
        return total

    totals = with_ties(parts, [{"w": part[0].weight} for part in parts], work)
    torch.testing.assert_close(totals, [2 * torch.eye(WIDTH)] * 2)
