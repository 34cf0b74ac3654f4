import re
import subprocess
import sys

import pytest

from tensorlink._channel import OBSTACLE

pytestmark = pytest.mark.slow


@pytest.mark.timeout(180)
def test_the_demo_trains_as_the_unsplit_model_does(pytestconfig):
    command = [sys.executable, "examples/digits.py"]
    output = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True).stdout
    assert "epoch 20/20" in output
    path = "without the accelerator" if OBSTACLE else "on the accelerated path"
    assert f"activations: 901 messages over shm, {path}" in output
    assert f"gradients: 900 messages over shm, {path}" in output
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) >= 95
    assert float(re.search(r"difference.*: (\S+)", output)[1]) < 1e-6
