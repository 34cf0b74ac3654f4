"""An example of an earlier release, which splits GPT-2 by hand, must keep working. It downloads distilgpt2, once."""

import re

import pytest

from .scripts import run_script


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_losses_match_the_unsplit_models(tmp_path):
    (tmp_path / "text.txt").write_text("The lighthouse keeper counted seven herons.\n\nNobody mended the jetty.")
    done = run_script("tests/examples/released_finetune_gpt2.py", "text.txt", "--steps", 2, "--check", cwd=tmp_path)
    assert float(re.search(r"the unsplit model's losses: (\S+)", done.stdout)[1]) <= 1e-4
    assert (tmp_path / "finetuned" / "model.safetensors").exists()
