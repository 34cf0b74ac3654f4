import re

import pytest

from .scripts import run_script

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]


def test_the_parameter_server_outlives_a_trainer_and_applies_every_step():
    output = run_script("examples/parameter_server.py").stdout
    assert sorted(re.findall(r"(\w+) leaves", output)) == ["trainer1", "trainer3"]
    steps, accuracy = re.search(r"accuracy after (\d+) steps: ([\d.]+)%", output).groups()
    assert int(steps) == 200 + 49 + 100
    assert float(accuracy) > 95


def test_clients_train_one_middle_together():
    output = run_script("examples/shared_middle.py").stdout
    assert [float(accuracy) > 85 for accuracy in re.findall(r"test accuracy ([\d.]+)%", output)] == [True, True]
    assert "the middle took 400 steps" in output
