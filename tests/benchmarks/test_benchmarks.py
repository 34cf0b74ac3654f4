"""The benchmarks run, and are strict about what arrives. Nothing here asserts a speed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import pair as pair_module
from benchmarks.pair import Options, Pair, Timing
from benchmarks.report import Report

pytestmark = pytest.mark.slow

TARGETS_OF = {"mpi4py": 12, "split-layers": 2}  # and any other that may be skipped has one


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            output = process.communicate(timeout=160)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets it end its processes
            output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory and /proc")
@pytest.mark.timeout(180)
def test_every_row_runs(tmp_path):
    output = bench("all", "--quick", "--sizes", "1K,1M", "--plot", str(tmp_path / "plot.png"))
    verdicts = re.findall(r"  (?:met|MISSED)\b|\) (?:met|MISSED)\b", output)
    assert f" of {len(verdicts)} targets met" in output
    skipped = re.findall(r"(\S+) is skipped", output)
    assert len(verdicts) + sum(TARGETS_OF.get(name, 1) for name in skipped) == 71
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


class Alone(Pair):
    def __init__(self, skipped=()):
        super().__init__(0, Options([], None, list(skipped), 0.0, False, None, False, "", ""))

    def meet(self):
        pass

    def share(self, value):
        return [value, value]


@pytest.fixture
def taking(monkeypatch):
    """Makes steps that take a stated time on a clock of the test's own."""
    clock = [0.0]
    monkeypatch.setattr(pair_module, "perf_counter", lambda: clock[0])

    def taking(seconds, result=True, log=None):
        def step():
            clock[0] += seconds
            if log is not None:
                log.append(seconds)
            return result

        return step

    return taking


def test_contenders_are_interleaved_and_get_their_best_variant(taking):
    log = []
    steps = {"a": taking(2, log=log), "b/slow": taking(4, log=log), "b/fast": taking(1), "c": taking(8)}
    assert Alone(skipped=["c"]).race(steps, bool) == {"a": Timing(2), "b": Timing(1, "fast")}
    assert sum(log[index] != log[index + 1] for index in range(len(log) - 1)) >= 6


def test_a_wrong_value_ends_the_run(taking):
    with pytest.raises(AssertionError, match="b delivered a wrong value"):
        Alone().race({"a": taking(1), "b": taking(1, result=False)}, bool)


def test_a_ratio_above_its_target_is_a_miss(capsys):
    report, times = Report(printing=True), {"ours": Timing(0.002), "theirs": Timing(0.004)}
    report.ratio("row", times, "ours", "theirs", 0.5)
    report.ratio("row", times, "ours", "theirs", 0.49)
    report.summary(0)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "row 0.50 target 0.5 met ours 2.00 ms / theirs 4.00 ms"
    assert "MISSED" in lines[1]
    assert lines[3].startswith("1 of 2 targets met")
