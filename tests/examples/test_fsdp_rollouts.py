import os
import re
import subprocess
import sys

import pytest

from .scripts import ROOT

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.timeout(180)
def test_workers_learn_from_a_sharded_trainer_though_each_is_killed():
    command = [*TORCHRUN, "--nproc-per-node=2", ROOT / "examples/fsdp_rollouts.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert done.stdout.count("killing worker") == 2
    assert int(re.search(r"step 60: the workers win (\d+)%", done.stdout)[1]) > 70  # by chance it would be 25%
