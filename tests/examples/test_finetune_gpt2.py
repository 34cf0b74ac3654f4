"""These download distilgpt2 (350 MB) from Hugging Face, once."""

import re
import runpy
import sys

import pytest
import torch

from .scripts import ROOT, run_script

pytestmark = pytest.mark.timeout(600)

SCRIPT = "examples/finetune_gpt2.py"
PARAGRAPHS = [
    "The lighthouse keeper counted seven herons.",
    "At dusk the ferry brought salt, lamp oil and a crate of\nunripe quinces.",
    "Nobody mended the jetty.",
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    (folder / "text.txt").write_text("\n\n".join(PARAGRAPHS))
    return run_script(SCRIPT, "text.txt", "--stages", 3, "--steps", 3, "--check", cwd=folder), folder / "finetuned"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(ROOT / SCRIPT)


@pytest.fixture
def tokenizer(finished, example):
    return example["transformers"].AutoTokenizer.from_pretrained(finished[1])


def test_the_losses_match_the_unsplit_models(finished):
    done, _ = finished
    assert float(re.search(r"the unsplit model's losses: (\S+)", done.stdout)[1]) <= 1e-4
    assert re.search(r"pipeline: 100%.*3/3.*loss=", done.stderr)


def test_the_checkpoint_loads_into_the_hugging_face_model(finished, example, tokenizer):
    load = example["transformers"].AutoModelForCausalLM.from_pretrained
    tuned, report = load(finished[1], output_loading_info=True)
    original = load(example["MODEL"], local_files_only=True)
    assert not any(report.values())
    assert tuned.lm_head.weight is tuned.transformer.wte.weight
    assert not any(map(torch.equal, tuned.parameters(), original.parameters()))  # every stage's share was gathered
    ids = tokenizer(PARAGRAPHS[0], return_tensors="pt")["input_ids"]
    assert tuned(ids, labels=ids).loss < original(ids, labels=ids).loss


def test_the_default_text_gives_padded_micro_batches_of_varying_lengths(example, tokenizer, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--output", str(tmp_path)])
    _, text = example["parse_arguments"]()
    masks = [mask for batches in example["make_steps"](text, tokenizer, 3) for _, mask in batches]
    assert len({mask.shape for mask in masks}) > 1 and not all(mask.all() for mask in masks)
    with pytest.raises(SystemExit, match="too short"):
        example["make_steps"]("\n", tokenizer, 1)


@pytest.mark.parametrize(("arguments", "text"), [(["missing.txt"], "No such file"), (["--steps", "0"], "at least 1")])
def test_bad_arguments(example, monkeypatch, capsys, arguments, text):
    monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
    with pytest.raises(SystemExit):
        example["parse_arguments"]()
    assert text in capsys.readouterr().err
