import copy
import functools

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..support.helpers import assert_same_bits
from .support import WIDTH, batches, gradients, layers, on_stages, on_the_same_clients, step, unsplit_step


@pytest.mark.parametrize("count", [1, 2, 4])
@on_the_same_clients(dtype=[torch.float32, torch.bfloat16, torch.int64])
def test_all_reduce_gives_every_stage_the_same_bits(run, count, dtype):
    torch.manual_seed(0)
    terms = [(torch.randn(50, 3) * 10**i).to(dtype).T for i in range(count)]
    originals = copy.deepcopy(terms)
    for total in on_stages(layers(count), lambda stage: stage.all_reduce(terms[stage.index]), run=run):
        assert_same_bits(total, sum(originals[1:], originals[0]))
        total.zero_()
    torch.testing.assert_close(terms, originals, rtol=0, atol=0)


def test_all_reduce_takes_sparse_tensors_and_none():
    terms = [None, torch.eye(3).to_sparse(), None, torch.ones(3, 3), torch.eye(3).to_sparse()]
    totals = on_stages(layers(5), lambda stage: (stage.all_reduce(terms[stage.index]), stage.all_reduce(None)))
    torch.testing.assert_close(totals, [(2 * torch.eye(3) + 1, None)] * 5)


@pytest.mark.parametrize("max_norm", [0.01, 100.0])
def test_clipping_uses_the_whole_models_norm(max_norm):
    modules, data = [*layers(3), nn.Tanh()], batches(3)
    modules[1].requires_grad_(False)
    whole = nn.ModuleList(copy.deepcopy(modules))
    unsplit_step(whole, *data)
    expected = nn.utils.clip_grad_norm_(whole.parameters(), max_norm)
    norms = on_stages(modules, lambda stage: (step(stage, *data), stage.clip_grad_norm_(max_norm))[1])
    assert len({norm.item() for norm in norms}) == 1
    torch.testing.assert_close(norms[0], expected)
    torch.testing.assert_close(list(map(gradients, modules)), list(map(gradients, whole)), rtol=1e-5, atol=1e-8)


def test_clipping_sparse_and_half_precision_gradients():
    modules = [nn.Embedding(5, 2, sparse=True), nn.Linear(2, 2, bias=False).half()]
    modules[0](torch.tensor([1, 1])).sum().mul(15_000 * 2**0.5).backward()  # a norm of 60,000, not yet coalesced
    modules[1].weight.grad = torch.full((2, 2), 40_000.0).half()  # a norm of 80,000, which float16 cannot hold
    norms = on_stages(modules, lambda stage: stage.clip_grad_norm_(100))
    torch.testing.assert_close(norms, [torch.tensor(1e5)] * 2)
    torch.testing.assert_close(
        [m.weight.grad.to_dense().norm().item() for m in modules], [60.0, 80.0], rtol=1e-3, atol=0
    )


def assign(stage, weight):
    weight.grad = stage.all_reduce(weight.grad)


def copy_into(stage, weight):
    weight.grad.copy_(stage.all_reduce(weight.grad.detach()))


def copy_a_mean(stage, weight):
    weight.grad.copy_(stage.all_reduce(weight.grad / 2))


def copy_through_data(stage, weight):
    weight.grad.data.copy_(stage.all_reduce(weight.grad.double()))


def assign_flattened(stage, weight):
    weight.grad = stage.all_reduce(weight.grad.flatten()).view_as(weight)


def assign_the_first_stages(stage, weight):
    total = stage.all_reduce(None if stage.index else weight.grad)
    weight.grad = total if stage.index else weight.grad


SUMS = [assign, copy_into, copy_a_mean, copy_through_data, assign_flattened]


@on_the_same_clients(tie=[*SUMS, assign_the_first_stages])
def test_clipping_after_a_gradient_was_summed_by_hand_is_refused_on_every_stage(run, tie):
    def work(stage):
        step(stage, *batches(2))
        stage.all_reduce(None) if stage.index == 1 else tie(stage, stage.module[0].weight)
        before = copy.deepcopy(gradients(stage.module))
        with pytest.raises(tl.GradientError, match=r"Stage\(tied=\.\.\.\)"):
            stage.clip_grad_norm_(0.01)
        torch.testing.assert_close(gradients(stage.module), before)
        step(stage, *batches(2))
        return stage.clip_grad_norm_(0.01).item()

    assert len(set(on_stages(layers(3), work, run=run))) == 1


def test_writing_back_a_mean_of_equal_gradients_is_a_write_too():
    def work(stage):
        stage.module.weight.grad = torch.ones(1, 1)
        copy_a_mean(stage, stage.module.weight)
        stage.clip_grad_norm_(9)

    with pytest.raises(tl.GradientError, match="tied="):
        on_stages([nn.Linear(1, 1, bias=False) for _ in range(2)], work)


def test_unscaling_and_clipping_are_no_writes_of_a_sum():
    def work(index, client):
        scaler, module = torch.amp.GradScaler("cpu", init_scale=8), copy.deepcopy(whole[index])
        stage = Stage(module, client, index, 2, loss_fn=nn.functional.mse_loss, scaler=scaler)
        step(stage, *batches(2))
        stage.all_reduce(module[0].weight.grad)
        scaler.unscale_(torch.optim.SGD(module.parameters()))
        return [stage.clip_grad_norm_(0.01) for _ in range(2)]

    whole = nn.ModuleList(layers(2))
    norms = run_peers(*(functools.partial(work, index) for index in range(2)))
    unsplit_step(whole, *batches(2))
    torch.testing.assert_close(norms, [[nn.utils.clip_grad_norm_(whole.parameters(), 0.01) for _ in range(2)]] * 2)


def test_summing_gradients_without_keeping_the_sum_ties_nothing():
    modules = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    modules[0].weight.grad, modules[1].weight.grad = torch.tensor([[3.0]]), torch.tensor([[4.0]])
    norms = on_stages(modules, lambda stage: (stage.all_reduce(stage.module.weight.grad), stage.clip_grad_norm_(9))[1])
    assert norms == [5, 5]


def test_equal_gradients_of_separate_weights_are_not_taken_for_a_tie():
    modules = [nn.Linear(1, 1, bias=False) for _ in range(4)]
    for module in modules:
        module.weight.grad = torch.ones(1, 1)

    def work(stage):
        stage.all_reduce(torch.ones(1, 1))
        stage.all_reduce(stage.module.weight.grad)
        return stage.clip_grad_norm_(9)

    assert on_stages(modules, work) == [2] * 4


def test_a_sum_ties_nothing_after_the_next_step():
    def work(stage):
        stage.module.weight.grad = torch.ones(1, 1)
        copy_into(stage, stage.module.weight)
        stage.module.zero_grad()
        step(stage, [torch.full((1, 1), 3.0)], [None])
        return stage.clip_grad_norm_(9)

    modules = [nn.Linear(1, 1, bias=False) for _ in range(4)]
    for module in modules:
        nn.init.ones_(module.weight)
    assert on_stages(modules, work, loss_fn=lambda output, _: output.sum()) == [6] * 4


class WeightedLoss(nn.Linear):
    def forward(self, output, target):
        return super().forward(output - target).square().mean()


def test_the_parameters_of_a_loss_module_are_part_of_the_model():
    modules, loss_fn, data = layers(2), WeightedLoss(WIDTH, 1), batches(2)
    whole = nn.ModuleList(copy.deepcopy([*modules, loss_fn]))
    unsplit_step(whole[:2], *data, whole[2])
    norms = on_stages(modules, lambda stage: (step(stage, *data), stage.clip_grad_norm_(0.01))[1], loss_fn=loss_fn)
    torch.testing.assert_close(norms, [nn.utils.clip_grad_norm_(whole.parameters(), 0.01)] * 2)
    torch.testing.assert_close(gradients(loss_fn), gradients(whole[2]))
