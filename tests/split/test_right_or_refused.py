"""The ways in which a split model could differ in silence."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from tensorlink import GradientError
from tensorlink._torch import saved_tensors_hook
from tensorlink.pipeline import SplitError, Stage, split
from tensorlink.testing import assert_model_splits, run_peers

from .cases import REFUSED, RIGHT, after
from .support import Net, in_turn, on_stages, rows


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", RIGHT)
def test_right(case, count):
    assert_model_splits(RIGHT[case](), rows(), num_stages=count)


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    make, text = REFUSED[case]
    with pytest.raises((SplitError, GradientError), match=text):
        assert_model_splits(make(), rows(), num_stages=2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"chunks": 2}, {"recompute": True}])
@pytest.mark.parametrize("case", RIGHT)
def test_right_or_refused_where_forward_runs_twice_on_a_stage(case, options):
    try:
        assert_model_splits(RIGHT[case](), rows(), **options)
    except (SplitError, GradientError):
        assert "attribute" in case or "counter" in case or case == "a_buffer_that_is_replaced_at_a_cut"


def test_a_view_that_is_changed_after_a_cut_is_a_gradient_error_as_under_stage():
    with pytest.raises(GradientError) as refusal:
        assert_model_splits(REFUSED["a_view_changed_after_a_cut"][0](), rows(), num_stages=2)
    assert isinstance(refusal.value, SplitError)


@pytest.mark.parametrize("is_split", [True, False])
def test_a_stage_goes_on_after_an_exception_inside_a_checkpoint(is_split):
    def work(client):
        stage = split(model, client) if is_split else Stage(model, client, 0, 1, loss_fn=lambda loss, _: loss)
        targets = None if is_split else [torch.zeros(2)]
        with pytest.raises(RuntimeError, match="shapes") as caught:  # which keeps the traceback
            stage.step([torch.ones(2, 1)], targets)
        assert saved_tensors_hook() is None, caught
        return stage.step(rows()[:1], targets)

    model = RIGHT["a_checkpoint_for_each_block"]()
    expected = model(rows()[0])
    torch.testing.assert_close(run_peers(work), [expected])


def test_a_buffer_that_two_chunks_of_one_stage_change():
    def counting(net, x):
        x = net.blocks[1](net.blocks[0](x)) + net.count.add_(1)
        return net.blocks[3](net.blocks[2](x)) + net.count.add_(1)

    with pytest.raises(SplitError, match="'count', which several chunks of stage 1 use"):
        assert_model_splits(Net(counting, count=nn.Buffer(torch.zeros(()))), rows(), chunks=2)


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_a_global_hook_runs_for_the_modules_inside_a_block(register):
    def collect(module, args, *_):
        if isinstance(module, nn.Linear):
            module.found.append(args[0].mean())

    def collecting(net, x):
        found = []
        for block in net.blocks:
            block.linear.found = found
        x = in_turn(net, x) + sum(found)
        found.clear()
        return x

    with register(collect):
        assert_model_splits(Net(collecting), rows(), num_stages=3)


def test_a_view_of_a_buffer_is_followed_over_several_cuts():
    make, text = REFUSED["a_buffer_changed_through_a_view"]
    with pytest.raises(SplitError, match=text):
        assert_model_splits(make(), rows(), num_stages=4)


def test_layer_drop_and_dropout_between_modules_draw_once_for_all_stages():
    def dropping(net, x):
        for block in net.blocks:
            x = x if torch.rand(()) < 0.5 else nn.functional.dropout(block(x), 0.2)
        return x

    def work(stage):
        losses = []
        for seed in range(12):
            if stage.index == 0:
                torch.manual_seed(seed)
            losses.append(stage.forward(rows()[:1]))
        return losses

    model = Net(dropping)
    for seed, (loss,) in enumerate(on_stages(model, 3, work)[-1]):
        torch.manual_seed(seed)
        torch.testing.assert_close(loss, model(rows()[0]))


def draws_of_a_seeded_process(index, client):
    def drawing(net, x):
        return torch.stack([torch.rand(()) + 0 * block(x).sum() for block in net.blocks])

    model = Net(drawing)  # which seeds the process
    model.forward = functools.partial(drawing, model)
    random.seed(index), np.random.seed(index)
    draws = split(model, client, index, 2).forward(rows())
    return draws, split(Net(with_other_draws), client, index, 2, name="other").forward(rows()), random.random()


def with_other_draws(net, x):
    scale, noise = random.random(), torch.tensor(np.random.rand(*x.shape)).float()
    return in_turn(net, x + noise) * scale


@pytest.mark.slow
def test_processes_with_one_seed_draw_different_numbers_and_follow_the_firsts_of_python():
    peers = (functools.partial(draws_of_a_seeded_process, index) for index in range(2))
    _, (draws, outputs, next_draw) = run_peers(*peers, processes=True)
    assert len(torch.cat(draws).unique()) == 12
    random.seed(0), np.random.seed(0)
    torch.testing.assert_close(outputs, list(map(Net(with_other_draws), rows())))
    assert next_draw == random.Random(1).random()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_would_use_nested_tensors_is_refused():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2).eval()
    inputs = [{"src": torch.randn(2, 3, 4), "src_key_padding_mask": torch.arange(3) >= torch.tensor([[3], [2]])}]
    with pytest.raises(SplitError, match="the model would use nested tensors"):
        on_stages(model, 2, lambda stage: stage.forward(inputs))
    model.use_nested_tensor = False
    assert_model_splits(model, inputs, loss_fn=lambda output, _: output[..., 0].sum())


def test_a_weight_first_needed_after_the_first_call_is_refused():
    def sometimes(net, x):
        return in_turn(net, x) @ net.blocks[0].linear.weight if len(x) > 2 else in_turn(net, x)

    with pytest.raises(SplitError, match=r"uses 'blocks.0.linear.weight' on stage 1"):
        on_stages(Net(sometimes), 2, lambda stage: [stage.step([x]) for x in rows()])


def test_a_borrowed_weight_is_frozen_with_its_owner():
    def work(stage):
        gradients = []
        for is_trained in (False, False, True):
            for parameter in stage.parameters() if stage.index == 0 else ():
                parameter.requires_grad_(is_trained)
            stage.step(rows()[:1])
            gradients.append(stage.module.blocks[0].linear.weight.grad)
        return gradients

    model = RIGHT["an_earlier_stages_weight"]()
    gradients, _ = on_stages(model, 2, work)
    model(rows()[0]).backward()
    torch.testing.assert_close(gradients, [None, None, model.blocks[0].linear.weight.grad])


def test_a_first_step_that_borrows_a_frozen_copy_of_a_trained_weight_is_refused():
    def work(stage):
        for parameter in stage.parameters():
            parameter.requires_grad_(True)
        stage.step(rows())

    with pytest.raises(SplitError, match=r"'blocks.0.linear.weight', which is frozen there but not on stage 0"):
        on_stages(RIGHT["an_earlier_stages_weight"]().requires_grad_(False), 2, work)


def test_a_weight_reached_past_the_modules_is_found_and_kept_current():
    def train(parameters, step):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for x in rows():
            optimizer.zero_grad()
            step(x)
            optimizer.step()

    def work(stage):
        train(stage.parameters(), lambda x: stage.step([x]))
        assert "borrows blocks.0.linear" in str(stage.plan)
        return stage.full_state_dict()

    model = Net(block=after(lambda self, x: self.log[0](x)))
    for block in model.blocks:
        block.log.append(model.blocks[0].linear)
    state, _ = on_stages(model, 2, work)
    train(model.parameters(), lambda x: model(x).backward())
    torch.testing.assert_close(state, model.state_dict())
