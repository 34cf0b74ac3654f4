"""A step whose arguments one end refuses, while the other end has the rest of the batch."""

import copy
import functools

import pytest
import torch
from torch.nn.functional import mse_loss

import tensorlink as tl
from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from .support import WIDTH, layers, on_stages

X, Y = torch.randn(2, 5, 4, WIDTH, generator=torch.Generator().manual_seed(0))


def loss_of(modules, number):
    return mse_loss(torch.nn.Sequential(*modules)(X[number]), Y[number]).detach()


def go_through(stage, bad_inputs=(), bad_targets=()):
    """For each batch, its loss or the error for which the loop skips it."""
    outcomes = []
    for number in range(len(X)):
        inputs = None if stage.index else [] if number in bad_inputs else X[number].chunk(2)
        weights = [0, 0] if number in bad_targets else None
        data = (Y[number].chunk(2), weights) if stage.index == stage.num_stages - 1 else ()
        try:
            outcomes.append(stage.step(inputs, *data))
        except (ValueError, tl.PeerLost) as error:
            outcomes.append(error)
    return outcomes


def failed(outcomes):
    return {number for number, each in enumerate(outcomes) if isinstance(each, Exception)}


@pytest.mark.parametrize(
    ("stages", "bad_inputs", "bad_targets"), [(3, {0, 2, 3}, set()), (3, {3}, {1}), (3, {1, 2}, {1}), (2, {1}, {1})]
)
def test_a_loop_that_skips_a_refused_batch_skips_it_on_every_stage(stages, bad_inputs, bad_targets):
    modules, passes, bad = layers(stages), [], bad_inputs | bad_targets
    expected = {number: loss_of(modules, number) for number in range(len(X)) if number not in bad}
    modules[0].register_forward_pre_hook(lambda _, args: passes.append(args[0]))
    outcomes = on_stages(modules, lambda stage: go_through(stage, bad_inputs, bad_targets))
    assert list(map(failed, outcomes)) == [bad] * stages
    torch.testing.assert_close({number: outcomes[-1][number] for number in expected}, expected)
    assert all(sum(torch.equal(each, X[number, :2]) for each in passes) == 1 for number in expected)
    for number in bad_inputs - bad_targets:
        assert "stage 0 of 'pipeline' on " in str(error := outcomes[-1][number])
        assert "ValueError: inputs must hold at least one" in str(error)


def test_the_other_replicas_skip_it_too():
    def work(index, replica, client):
        module = copy.deepcopy(modules[index])
        stage = Stage(module, client, index, 2, replicas=2, replica=replica, loss_fn=mse_loss)
        return go_through(stage, bad_inputs={1, 3} if replica else {3})

    modules = layers(2)
    outcomes = run_peers(*(functools.partial(work, index, replica) for replica in (0, 1) for index in (0, 1)))
    assert list(map(failed, outcomes)) == [{1, 3}] * 4
    torch.testing.assert_close(outcomes[1][::2], [loss_of(modules, number) for number in (0, 2, 4)])


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_call_that_is_mended_and_made_again_has_skipped_nothing(culprit):
    def work(stage):
        call, data = (functools.partial(stage.step, None), Y[0]) if stage.index else (stage.step, X[0])
        if stage.index == culprit:
            with pytest.raises(TypeError, match="a list of micro-batches"):
                call(data)
            with pytest.raises(ValueError, match="not all 0"):
                call(data.chunk(2), weights=[0, 0])
        return call(data.chunk(2))

    modules = layers(2)
    torch.testing.assert_close(on_stages(modules, work), [None, loss_of(modules, 0)])
