import re

import pytest

from .scripts import run_script

pytestmark = pytest.mark.slow


@pytest.mark.timeout(180)
def test_two_feature_holders_and_a_label_holder_learn_together():
    output = run_script("examples/split_learning.py").stdout
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 94
    assert re.findall(r"gradients returned to the (\w+): (\d+) of \2", output) == [
        ("clinic", "225"),
        ("laboratory", "225"),
    ]
