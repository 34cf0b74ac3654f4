"""Resuming a run."""

from pathlib import Path

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline import Stage

from .support import SCHEDULES, batches, layers, on_stages, step

SAVED = Path(__file__).with_name("stage_state_v1.pt")  # never written again: later versions must go on reading it


def model():
    return [nn.Sequential(nn.Dropout(), layer) for layer in layers(4)]


def go_on(stage):
    return step(stage, *batches(3)), stage.forward(None if stage.index else batches(1)[0])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_seeded_run_goes_on_bit_for_bit(schedule):
    def run(stage):
        go_on(stage)
        step(stage, *batches(1))
        return stage.state_dict(), go_on(stage)

    def resume(stage):
        stage.load_state_dict(states[stage.index])
        return go_on(stage)

    states, expected = zip(*on_stages(model(), run, seed=5, schedule=schedule), strict=True)
    torch.testing.assert_close(on_stages(model(), resume, schedule=schedule), list(expected), rtol=0, atol=0)
    assert on_stages(model(), go_on, seed=5, schedule=schedule)[-1][0] != expected[-1][0]


def test_a_file_of_the_first_version_loads_and_gives_the_masks_that_followed_it(join):
    saved = torch.load(SAVED, weights_only=True)
    stage = Stage(nn.Dropout(), join(), 0, 1, loss_fn=lambda output, _: output @ torch.arange(64.0))
    stage.load_state_dict(saved["stage"])
    assert stage.state_dict() == saved["stage"]
    assert stage.step([torch.ones(64)], [None]) == saved["next loss"]


@pytest.mark.parametrize("seed", [0, None])
def test_all_refuse_a_step_if_one_has_not_loaded_its_state(seed):
    def work(stage):
        if stage.index == 0:
            stage.load_state_dict(stage.state_dict() | {"steps": 7})
        with pytest.raises(tl.MismatchError, match=r"different numbers of steps, \[7, 0\]"):
            step(stage, *batches(1))

    on_stages(layers(3), work, seed=seed)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda state: state | {"version": 2}, "format version 2"),
        (lambda state: state | {"index": 1, "num_stages": 2}, "saved by stage 1 of 2, and this is stage 0 of 1"),
        (lambda state: state | {"seed": 1, "steps": "3"}, "damaged"),
        (lambda state: state | {"seed": 0.5}, "damaged"),
        (lambda state: nn.Linear(1, 1).state_dict(), "not a Stage's"),
    ],
)
def test_a_wrong_state_is_refused_and_changes_nothing(join, change, text):
    stage = Stage(nn.Identity(), join(), 0, 1, seed=0)
    before = stage.state_dict()
    with pytest.raises(ValueError, match=text):
        stage.load_state_dict(change(before))
    assert stage.state_dict() == before
