"""The code in the README, where each Python block is a whole script, and in the page for migrants."""

import copy
import re
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from ..cluster.processes import LIMIT, ROOT, run
from ..support.helpers import in_background


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def numbered(blocks):
    return pytest.mark.parametrize("code", blocks, ids=[str(number) for number, _ in enumerate(blocks, 1)])


SCRIPTS = python_blocks("README.md")
TRAINING_STEPS = [code for code in python_blocks("docs/migrating.md") if "client." in code]


def test_the_pages_have_code():
    assert SCRIPTS
    assert TRAINING_STEPS


@numbered(SCRIPTS)
@pytest.mark.timeout(2 * LIMIT)
def test_a_script_in_the_readme_runs(code, tmp_path):
    (tmp_path / "script.py").write_text(code)
    run(sys.executable, "script.py", cwd=tmp_path)


@numbered(TRAINING_STEPS)
def test_a_migrated_step_gives_the_unsplit_gradients(code, join):
    torch.manual_seed(0)
    model, x, y = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 4), torch.randn(2, 4)
    unsplit = copy.deepcopy(model)
    mse_loss(unsplit(x), y).backward()
    names = {"front": model[0], "middle": model[1], "head": model[2], "back": model[1:], "x": x, "y": y}
    names |= {"loss_fn": mse_loss, "optimizer": torch.optim.SGD([torch.zeros(1)])}
    for side in [in_background(exec, half, names | {"client": join()}) for half in code.split("\n\n")]:
        side.result()
    for got, expected in zip(model.parameters(), unsplit.parameters(), strict=True):
        assert torch.equal(got.grad, expected.grad)
