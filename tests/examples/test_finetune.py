"""This downloads distilgpt2 (350 MB) from Hugging Face, once."""

import re
import runpy
import subprocess
import sys

import pytest
import torch

from .scripts import ROOT, TORCHRUN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCRIPT = ROOT / "examples/finetune.py"
MODEL = "distilbert/distilgpt2"
TEXT = "The lighthouse keeper counted seven herons. Nobody mended the jetty."


@pytest.fixture(scope="module")
def original():
    """Loaded before the check for leaks begins, since the hub's client keeps its connection."""
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(MODEL)


def test_it_trains_every_stages_share_under_torchrun(original, tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "text.txt").write_text(TEXT)
    command = [*TORCHRUN, "--nproc-per-node=2", SCRIPT, MODEL, "text.txt", "--steps=2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"stage 1: .* lm_head\nsample: The lighthouse keeper", done.stdout)
    assert re.search(r"100%.*2/2.*loss=", done.stderr)

    load = transformers.AutoModelForCausalLM.from_pretrained
    tuned, report = load(tmp_path / "finetuned", output_loading_info=True)
    assert not any(report.values())
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    assert not any(map(torch.equal, tuned.parameters(), original.parameters()))
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "finetuned")(TEXT, return_tensors="pt")["input_ids"]
    assert tuned(ids, labels=ids).loss < original(ids, labels=ids).loss


def test_a_missing_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), MODEL, "missing.txt"])
    with pytest.raises(SystemExit):
        runpy.run_path(SCRIPT)
    assert "No such file" in capsys.readouterr().err
