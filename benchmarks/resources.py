"""Memory and idle CPU, read from /proc."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from .pair import GIB, MIB, Pair, all_equal, payload
from .report import Report, amount

_MOST_TIMES_THE_VALUE = {"shm": 1.25, "zmq": 2.25}
_RETURNED = 0.02  # memory counts as returned when no more than this much of the value's size remains
_MOST_SECONDS_TO_RETURN = 10
_MOST_IDLE_PERCENT = 1


def large_value(pair: Pair, report: Report) -> None:
    """The memory for moving a 1 GiB value, and how soon it goes back to the system"""
    size, pids = pair.sized(GIB, 64 * MIB), pair.share(os.getpid())
    value = [payload(size // 16, seed) for seed in range(16)]  # the receiver's is to check against
    for transport, limit in _MOST_TIMES_THE_VALUE.items():
        if not pair.wants(transport):
            continue
        with pair.client(transport) as client:
            client.send(f"to {pair.other}", None)
            client.recv(f"to {pair.rank}")
            pair.meet()
            before = _memory(pids)
            with _sampling(pids) as samples:
                pair.meet()
                if pair.first:
                    client.send("to 1", value)
                received = value if pair.first else client.recv("to 1")
                right = pair.first or all_equal(received, value)
                pair.meet()
                samples.append(_memory(pids))
                pair.meet()
            if not right:
                raise AssertionError(f"{transport} delivered a wrong value")
            del received
            seconds = _time_until_below(pids, before + _RETURNED * size, pair.sized(3 * _MOST_SECONDS_TO_RETURN, 0))
        extra = max(samples) - before
        report.figure(
            f"peak for {amount(size)} by {transport}, in its sizes", extra / size, limit, note=f"{extra // MIB:,} MiB"
        )
        report.figure(f"until that is returned, {transport}", seconds, _MOST_SECONDS_TO_RETURN, " s")


def idle(pair: Pair, report: Report) -> None:
    """The CPU that a linked, idle client uses"""
    seconds = pair.sized(3.0, 0.05)
    without = _percent_of_a_core(seconds)  # gloo's threads are not quite idle either
    for transport in filter(pair.wants, ("shm", "zmq")):
        with pair.client(transport) as client:
            client.send(f"to {pair.other}", torch.ones(MIB))
            client.recv(f"to {pair.rank}")
            pair.meet()
            percent = max(*pair.share(_percent_of_a_core(seconds) - without), 0)
        report.figure(f"an idle client's share of a core, {transport}", percent, _MOST_IDLE_PERCENT, "%")


def _percent_of_a_core(seconds: float) -> float:
    began = time.process_time()
    time.sleep(seconds)
    return 100 * (time.process_time() - began) / seconds


def _memory(pids: list[int]) -> int:
    """The private memory of both processes, and the memory that they share, counted once."""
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


@contextlib.contextmanager
def _sampling(pids: list[int]) -> Iterator[list[int]]:
    samples: list[int] = []
    over = threading.Event()

    def sample() -> None:
        while not over.wait(0.002):
            samples.append(_memory(pids))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        over.set()
        thread.join()


def _time_until_below(pids: list[int], level: float, patience: float) -> float:
    began = time.monotonic()
    while _memory(pids) > level:
        if time.monotonic() - began > patience:
            return math.inf
        time.sleep(0.1)
    return time.monotonic() - began
