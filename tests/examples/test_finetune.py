"""This downloads distilgpt2 (350 MB) from Hugging Face, once."""

import contextlib
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

from ..support.helpers import eventually
from .scripts import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SCRIPT = ROOT / "examples/finetune.py"
MODEL = "distilbert/distilgpt2"
TEXT = "The lighthouse keeper counted seven herons. Nobody mended the jetty."


@pytest.fixture(scope="module")
def original():
    """Loaded before the check for leaks begins, since the hub's client keeps its connection."""
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(MODEL)


def test_it_trains_every_stages_share_and_outlives_a_killed_process(original, server, tmp_path):
    transformers = pytest.importorskip("transformers")
    (tmp_path / "text.txt").write_text(TEXT)

    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "3", "TENSORLINK_ADDRESS": server.address}
        command = [sys.executable, SCRIPT, MODEL, "text.txt", "--steps=2"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
        process = stack.enter_context(subprocess.Popen(command, env=os.environ | place, **options))
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        first, middle, last = processes = list(map(start, range(3)))
        is_saved = (tmp_path / "finetuned/run/tensorlink.json").exists
        eventually(lambda: is_saved() or all(each.poll() for each in processes), 300)
        assert is_saved(), [each.stdout.read() for each in processes]
        middle.kill()
        processes = [first, start(1), last]
        outputs = [each.communicate()[0] for each in processes]
    assert [each.returncode for each in processes] == [0] * 3, outputs
    assert re.search(
        r"(?s)stage 2: .* lm_head\n.*waiting for its replacement.*sample: The lighthouse keeper", outputs[2]
    )
    assert re.search(r"100%.*2/2.*loss=", outputs[2])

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
