"""What a step costs in Python calls, which unlike its time does not depend on the machine."""

import functools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink.pipeline import Stage

from ..support.counting import ACCELERATED, calls_in
from ..support.helpers import in_processes

MICRO_BATCHES = 8
STEPS = 40


def calls_of_steps(index, client):
    stage = Stage(nn.Linear(16, 16), client, index, 2, loss_fn=mse_loss)
    data = {("inputs", "targets")[index]: torch.randn(MICRO_BATCHES, 16).split(1)}
    step = functools.partial(stage.step, **data)
    step()  # in which the stages find each other
    return [calls_in(step) for _ in range(STEPS)]


@pytest.mark.skipif(not ACCELERATED, reason="the twin's methods are Python calls")
def test_the_calls_in_a_two_stage_step_of_tiny_micro_batches():
    first, last = in_processes(*(functools.partial(calls_of_steps, index) for index in range(2)))
    # The cheapest, since a stage that has been held up waits, and looks for news of a failure more often.
    calls = min(map(Counter.__add__, first, last), key=Counter.total)
    assert 2 * MICRO_BATCHES < calls.total() <= 1600, calls.most_common(20)
