"""The memory of some processes, read from /proc."""

import contextlib
import os
import re
import select
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

_SAMPLE_INTERVAL = 0.005


def memory(pids: list[int]) -> int:
    """Their private memory, and the memory that they share, counted once."""
    private, mapped, files = 0, 0, {}
    for pid in pids:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        private += int(status["RssAnon"].split()[0]) << 10
        mapped = max(mapped, int(status["RssShmem"].split()[0]) << 10)
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor).startswith("/memfd:"):  # its pages count even where nobody maps them
                    facts = descriptor.stat()
                    files[facts.st_ino] = facts.st_blocks * 512
    return private + max(mapped, sum(files.values()))


def watch_peak(pids: list[int]) -> Callable[[], int]:
    """Returns a call that ends the watch and gives the peak. A process samples, since a thread would hold the GIL."""
    command = [sys.executable, "-m", __name__, *map(str, pids)]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert watcher.stdout is not None
    watcher.stdout.readline()
    return lambda: int(watcher.communicate()[0])


def watch_growth() -> Callable[[], int]:
    """Returns a call that gives how far this process's resident memory, mapped files included, has peaked above now."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before


def _sample_until_input_ends(pids: list[int]) -> None:
    print("ready", flush=True)
    peak = 0
    while not select.select([sys.stdin], [], [], _SAMPLE_INTERVAL)[0]:
        peak = max(peak, memory(pids))
    print(max(peak, memory(pids)))


if __name__ == "__main__":
    _sample_until_input_ends([*map(int, sys.argv[1:])])
