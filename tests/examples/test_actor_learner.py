import re

import pytest

from .scripts import run_script

pytestmark = pytest.mark.slow


@pytest.mark.timeout(180)
def test_a_killed_actor_is_replaced_and_gets_the_weights():
    halves = run_script("examples/actor_learner.py").stdout.split("killing actor0")
    before, after = (re.findall(r"actor\d \(pid (\d+)\): (\d+) rounds, now wins (\d+)%", half) for half in halves)
    assert [old[0] == new[0] for old, new in zip(before, after, strict=True)] == [False, True, True]
    assert all(int(rounds) >= 100 and int(wins) > 70 for _, rounds, wins in after)  # by chance it would be 25%
