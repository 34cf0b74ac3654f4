import re

import torch

from tensorlink._channel import OBSTACLE
from tensorlink._cli import main

from ..support.proxy import free_port


def test_doctor_reports_versions_transports_and_the_server(server, join, capsys):
    join()
    assert main(["doctor", server.address]) == 0
    findings = dict(re.split(r"\s{2,}", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert findings["accelerator"] == ("in use" if OBSTACLE is None else f"not in use, because {OBSTACLE}")
    assert [findings[name] for name in ("local", "shm", "zmq")] == ["works"] * 3
    assert findings["torch"].startswith(torch.__version__) and "1 member" in findings["server"]
    assert ("sees no GPU" in findings["nccl"]) == (not torch.cuda.device_count())


def test_doctor_says_what_does_not_work_and_why(monkeypatch, capsys):
    monkeypatch.setattr("tensorlink._memory.mapping.libc.memfd_create", lambda *arguments: -1)
    assert main(["doctor", f"127.0.0.1:{free_port()}"]) == 1
    output = capsys.readouterr()
    assert re.search(r"shm +does not work.*memfd", output.out) and "no tensorlink server answers" in output.err


def test_doctor_explains_gpus_whose_driver_is_too_old(monkeypatch, capsys):
    def refuse():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"gpu +2 found, but .* arrive on the CPU.*too old", output)
    assert re.search(r"nccl +does not work.*too old", output)
