import functools
import itertools
import json
import threading
import time

import pytest
from torch import nn

from tensorlink.pipeline import Stage

from .support import batches, layers, on_stages, step

SLACK = 20_000  # microseconds: the error of a clock's estimate is half a round trip, on a machine that may be busy


def traced(path, stage):
    step(stage, *batches(1))
    with stage.trace(path):
        step(stage, *batches(3))
        stage.clip_grad_norm_(1)
    step(stage, *batches(1))


def rows_of(path):
    events = json.loads(path.read_text())["traceEvents"]
    labels = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    assert labels == {index: f"stage {index}" for index in range(len(labels))}
    assert {each["ph"] for each in events} <= {"M", "X"}
    return [[each for each in events if each["ph"] == "X" and each["pid"] == index] for index in labels]


@pytest.mark.parametrize(
    ("schedule", "kinds"),
    [("interleaved", ["forward", "backward"] * 2), ("zero-bubble", ["forward", "input gradient", "weight gradient"])],
)
def test_each_stage_has_a_row_of_its_passes_transfers_and_waits(tmp_path, schedule, kinds):
    on_stages(layers(4), functools.partial(traced, tmp_path / "trace.json"), schedule=schedule)
    rows = rows_of(tmp_path / "trace.json")
    assert len(rows) == (2 if schedule == "interleaved" else 4)
    for row in rows[1:]:
        assert {each["cat"] for each in row} == {"pass", "transfer", "wait"}
        names = [each["name"] for each in row if each["cat"] == "pass"]
        assert sorted(names) == sorted(f"{kind} {number}" for kind in kinds for number in range(3))
        assert all(0 <= a["ts"] <= a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in itertools.pairwise(row))


@pytest.mark.parametrize("skew", [0, 1000])
def test_the_stages_clocks_are_aligned(tmp_path, monkeypatch, skew):
    leads = {"peer0": skew, "peer1": -2 * skew, "peer2": 5 * skew}
    monkeypatch.setattr(
        "tensorlink.pipeline._exchange.trace.monotonic",
        lambda: time.monotonic() + leads[threading.current_thread().name],
    )
    on_stages(layers(3), functools.partial(traced, tmp_path / "trace.json"))
    rows = [{each["name"]: each for each in row} for row in rows_of(tmp_path / "trace.json")]
    for number in range(3):
        passes = [row[f"forward {number}"] for row in rows] + [row[f"backward {number}"] for row in reversed(rows)]
        assert all(a["ts"] + a["dur"] <= b["ts"] + SLACK * bool(skew) for a, b in itertools.pairwise(passes))


def test_a_path_that_cannot_be_written_is_refused_before_the_work(join, tmp_path):
    stage = Stage(nn.Identity(), join(), 0, 1)
    with pytest.raises(FileNotFoundError, match="a folder that exists"), stage.trace(tmp_path / "no" / "trace.json"):
        pytest.fail("the block ran")
    with stage.trace(str(tmp_path / "trace.json")):
        pass
    assert rows_of(tmp_path / "trace.json") == [[]]
