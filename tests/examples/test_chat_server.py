"""This downloads SmolLM2-135M-Instruct (270 MB) from Hugging Face, once."""

import re
import subprocess
import sys

import pytest

from .scripts import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_it_streams_to_three_clients_at_once_and_one_cancels():
    pytest.importorskip("transformers")
    command = [*TORCHRUN, "--nproc-per-node=2", ROOT / "examples/chat_server.py", "--tokens=16"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert re.search(
        r"client0 asked .* Paris.* \(done\)\nclient1 asked .* \(cancelled\)\nclient2 .* \(done\)", done.stdout
    )
    turns = re.findall(r"(client\d) <", done.stdout)
    assert turns != sorted(turns, key=turns.index)
