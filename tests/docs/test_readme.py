"""Each Python block in the README is a whole script. One downloads distilgpt2 (350 MB) from Hugging Face, once."""

import sys

import pytest

from ..cluster.processes import LIMIT, run
from ..examples.scripts import TORCHRUN
from .pages import blocks, numbered


@numbered(blocks("README.md", "python"))
@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
def test_a_script_in_the_readme_runs(code, tmp_path):
    (tmp_path / "script.py").write_text(code)
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if "split(" in code else [sys.executable]
    assert "tensor([[" in run(*launcher, "script.py", cwd=tmp_path)
