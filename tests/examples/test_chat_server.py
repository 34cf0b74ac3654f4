import os
import re
import runpy
import subprocess
import sys

import pytest

from ..split.families import VOCABULARY, make
from .scripts import ROOT

TOKENS = 80


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_it_streams_to_three_clients_at_once_and_one_cancels(server, tmp_path, monkeypatch, capsys):
    model, tokenizer = make("llama", eos_token_id=None).eval(), make_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    command = [str(each) for each in (ROOT / "examples/chat_server.py", tmp_path, f"--tokens={TOKENS}")]
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "TENSORLINK_ADDRESS": server.address}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", command)

    with subprocess.Popen([sys.executable, *command], env=os.environ | {"RANK": "1"}, stderr=subprocess.PIPE) as last:
        try:
            questions = runpy.run_path(command[0])["QUESTIONS"]
            errors = last.communicate(timeout=60)[1]
        finally:
            last.kill()
    assert last.returncode == 0 and b"Traceback" not in errors, errors

    output = capsys.readouterr().out
    answers = re.findall(r"client\d asked .*, and got '(.*)' \((.*)\)", output)
    assert [ending for _, ending in answers] == ["done", "cancelled", "done"]
    for question, (text, ending) in zip(questions, answers, strict=True):
        ids = tokenizer(question, return_tensors="pt")["input_ids"]
        expected = tokenizer.decode(model.generate(ids, max_new_tokens=TOKENS)[0, ids.shape[1] :])
        assert text == expected if ending == "done" else expected.startswith(text) and text != expected
    turns = re.findall(r"(client\d) <", output)
    assert turns != sorted(turns, key=turns.index)


def make_tokenizer():
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = [*(f"word{number}" for number in range(VOCABULARY - 3)), "France", "story", "colours"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "word3"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}")
