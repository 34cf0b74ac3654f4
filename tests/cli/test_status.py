"""What `tensorlink status` needs in order to start, and the hosts and rates that it shows."""

import os
import socket
import sys

import pytest
import torch

from tensorlink._base.command import is_status
from tensorlink._channel import Counts
from tensorlink._cli import main
from tensorlink._core.rates import Rates

from ..cluster.processes import run
from ..support.helpers import eventually

NO_TORCH = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None\n"


@pytest.mark.parametrize("form", ["script", "module"])
def test_it_starts_without_torch(server, join, tmp_path, form):
    join("member")
    (tmp_path / "sitecustomize.py").write_text(NO_TORCH)
    (script := tmp_path / "tensorlink").write_text("from tensorlink._cli import main\nraise SystemExit(main())")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [script] if form == "script" else ["-m", "tensorlink"]
    output = run(sys.executable, *command, "status", server.address, env=variables)
    assert ["member", socket.gethostname(), str(os.getpid())] in [line.split()[:3] for line in output.splitlines()]


@pytest.mark.parametrize(
    ("typed", "argv"),
    [
        ("python -m trainer status", ["-m", "status"]),
        ("python -m trainer status -m tensorlink", ["-m", "status", "-m", "tensorlink"]),
        ("python my_tensorlink status", ["my_tensorlink", "status"]),
        ("python -m tensorlink doctor", ["-m", "doctor"]),
        ("", []),
    ],
)
def test_any_other_program_gets_the_whole_library(monkeypatch, typed, argv):
    monkeypatch.setattr(sys, "orig_argv", typed.split())
    monkeypatch.setattr(sys, "argv", argv)
    assert not is_status()


def test_a_rate_is_an_average_and_is_withdrawn_once():
    rates, counts, said = Rates(), Counts(), []
    for second in range(20):
        counts.add(1, None, *((10, 4000, 0) if 1 <= second <= 8 else (0, 0, 0)))
        said.append(rates.sample(float(second), [("k", counts)]))
    assert said[0] is None and said[1:9] == [(("k", 10.0, 4000.0),)] * 8
    assert said[12:] == [(("k", 2.0, 800.0),), (), *[None] * 6]


@pytest.mark.slow
def test_busy_keys_show_rates_and_an_idle_client_falls_silent(server, join, monkeypatch, capsys):
    monkeypatch.setattr("tensorlink._core.rates._INTERVAL", 0.01)
    a, b = join("a"), join("b")

    def keys():
        return b.status()["groups"][0]["keys"]

    def work():
        a.send("h", torch.ones(1000))
        b.recv("h")
        a.publish("w", torch.ones(1000))
        shown = keys()
        return all(key["messages_per_second"] for key in shown) and shown

    for key in eventually(work):
        assert key["bytes_per_second"] == pytest.approx(4000 * key["messages_per_second"], rel=0.05)
    eventually(lambda: work() and main(["status", server.address]) == 0 and "B/s)" in capsys.readouterr().out)
    eventually(lambda: not any(key["messages_per_second"] or key["unread_messages"] for key in keys()))
    told, samples = [], a._member._core._reporting._rates._samples
    monkeypatch.setattr(a._member._server, "send", told.append)
    last = samples[-1][0]
    eventually(lambda: samples[-1][0] > last + 0.5)
    monkeypatch.undo()
    assert not told
