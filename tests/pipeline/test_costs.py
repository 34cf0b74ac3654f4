"""What a step costs in Python calls, which unlike its time does not depend on the machine."""

import functools
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from tensorlink import pipeline
from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

from ..support.helpers import in_processes

COUNTED = str(Path(pipeline.__file__).parent)
MICRO_BATCHES = 8
STEPS = 5


def calls_in(function):
    """Comprehensions count, and so does each resumption of a generator."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(COUNTED):
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


def calls_of_steps(index, client):
    stage = Stage(nn.Linear(16, 16), client, index, 2, loss_fn=mse_loss)
    data = {("inputs", "targets")[index]: torch.randn(MICRO_BATCHES, 16).split(1)}
    step = functools.partial(stage.step, **data)
    step()  # in which the stages find each other
    return [calls_in(step) for _ in range(STEPS)]


# A stage on a thread also watches each forward pass for a module that saves the random state.
@pytest.mark.parametrize(("run", "limit"), [(in_processes, 750), (run_peers, 900)], ids=["processes", "threads"])
def test_the_calls_in_a_two_stage_step_of_tiny_micro_batches(run, limit):
    first, last = run(*(functools.partial(calls_of_steps, index) for index in range(2)))
    # The cheapest, since a stage that has been held up looks for news of a failure more often.
    calls = min(map(Counter.__add__, first, last), key=Counter.total)
    assert 2 * MICRO_BATCHES < calls.total() <= limit, calls.most_common(20)
