"""Each Python block in the README is a whole script."""

import sys

import pytest

from ..cluster.processes import LIMIT, run
from .pages import blocks, numbered


@numbered(blocks("README.md", "python"))
@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
def test_a_script_in_the_readme_runs(code, tmp_path):
    (tmp_path / "script.py").write_text(code)
    run(sys.executable, "script.py", cwd=tmp_path)
