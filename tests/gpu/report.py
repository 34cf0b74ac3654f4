"""Runs the hardware suite and the benchmark in under eight minutes, and writes one report.

    python -m tests.gpu.report [--output FILE] [--no-benchmark] [pytest's options]

It installs nothing, and needs only torch, numpy, pyzmq, msgpack and pytest. The report grows as the tests end.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from .simulator import LIBRARY

ROOT = Path(__file__).resolve().parents[2]
SUITE = ROOT / "tests" / "gpu" / "hardware"
LAST_START = 330  # seconds after which no test begins. One takes 70 at most, and the benchmark 65.


class Report:
    """A pytest plugin."""

    def __init__(self, file):
        self.outcomes = Counter()
        self._file = file
        self._began = time.monotonic()

    @property
    def elapsed(self):
        return time.monotonic() - self._began

    def write(self, text):
        print(text, file=self._file, flush=True)

    def run(self, title, *command, limit=30):
        """Adds a command's output, and returns whether it succeeded."""
        try:
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=limit)
            output, has_succeeded = done.stdout.decode(errors="replace"), not done.returncode
        except (OSError, subprocess.TimeoutExpired) as error:
            output, has_succeeded = f"{error}\n", False
        self.write(f"== {title}\n{output}")
        return has_succeeded

    def pytest_runtest_setup(self):
        if self.elapsed > LAST_START:
            pytest.fail("not run, for lack of time", pytrace=False)

    def pytest_collectreport(self, report):
        if report.failed:
            self._add(report, 0)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._add(report, report.duration)

    def _add(self, report, seconds):
        self.outcomes[report.outcome] += 1
        why = f" ({report.longrepr[2].removeprefix('Skipped: ')})" if report.skipped else ""
        self.write(f"{report.outcome:<8}{seconds:>6.1f} s  {report.nodeid.rpartition('hardware/')[2]}{why}")
        if report.failed:
            self.write(f"{report.longreprtext}\n{report.capstderr}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report.txt")
    parser.add_argument("--no-benchmark", action="store_true")
    options, for_pytest = parser.parse_known_args()
    sources = [str(ROOT), str(ROOT / "server")]
    sys.path[:0] = sources
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for name in [name for name in os.environ if name.startswith("TENSORLINK_")]:
        del os.environ[name]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with options.output.open("w") as file:
        has_passed = fill(Report(file), for_pytest, not options.no_benchmark)
    print(options.output.read_text(), f"The report is in {options.output}", sep="")
    return 0 if has_passed else 1


def fill(report, for_pytest, with_benchmark):
    report.write(f"tensorlink on {'SIMULATED' if LIBRARY else 'real'} GPUs, {time.strftime('%Y-%m-%d %H:%M %Z')}\n")
    report.run("Commit", "git", "describe", "--always", "--dirty")
    if not LIBRARY:
        report.run("Driver", "nvidia-smi", "--query-gpu=name,driver_version,compute_mode", "--format=csv")
    report.run("Versions", sys.executable, "-m", "tensorlink", "doctor", limit=60)
    report.write("== Tests")
    alone = ["-c", os.devnull, f"--rootdir={ROOT}", f"--confcutdir={SUITE}", "-p", "no:cacheprovider"]
    status = pytest.main([str(SUITE), *alone, "-q", "--tb=short", "--no-summary", *for_pytest], plugins=[report])
    report.write("")
    has_passed = status == 0 and report.outcomes["passed"] > 0
    if with_benchmark and report.outcomes["passed"]:
        has_passed &= report.run("Benchmark", sys.executable, "-m", "tests.gpu.benchmark", limit=65)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in report.outcomes.items())
    report.write(f"{'PASSED' if has_passed else 'FAILED'}: {counts or 'no tests'}, in {report.elapsed:.0f} s")
    return has_passed


if __name__ == "__main__":
    sys.exit(main())
