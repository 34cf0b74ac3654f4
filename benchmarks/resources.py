"""Memory and idle CPU."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

import torch

import tensorlink as tl

from .footprint import memory, watch_peak
from .pair import GIB, MIB, Pair, all_equal, payload
from .report import Report, amount

_MOST_TIMES_THE_VALUE = {"shm": 1.25, "zmq": 2.25}
_RETURNED = 0.02  # memory counts as returned when no more than this much of the value's size remains
_MOST_SECONDS_TO_RETURN = 10
_PATIENCE = 15
_MOST_IDLE_PERCENT = 1


def large_value(pair: Pair, report: Report) -> None:
    """The memory for moving a 1 GiB value, and how soon it goes back to the system"""
    size, pids = pair.sized(GIB, 16 * MIB), pair.share(os.getpid())
    value = [payload(size // 16, seed) for seed in range(16)]  # the receiver's is to check against
    for transport in filter(pair.wants, _MOST_TIMES_THE_VALUE):
        with _linked(pair, transport) as client:
            before = memory(pids)
            extra = _peak_while_moving(pair, client, value, pids) - before
            label = f"peak memory / the {amount(size)} value, {transport}"
            report.figure(label, extra / size, _MOST_TIMES_THE_VALUE[transport], note=f"{extra // MIB:,} MiB")
            level, began = before + _RETURNED * size, time.monotonic()
            while (now := memory(pids)) > level and time.monotonic() < began + pair.sized(_PATIENCE, 0):
                time.sleep(0.1)
            seconds = time.monotonic() - began if now <= level else math.inf
            left = f"{max(now - before, 0) // MIB:,} MiB left"
            report.figure(f"until that is returned, {transport}", seconds, _MOST_SECONDS_TO_RETURN, " s", left)


def idle(pair: Pair, report: Report) -> None:
    """The CPU that a linked, idle client uses"""
    seconds = pair.sized(3.0, 0.05)
    without = _percent_of_a_core(seconds)  # gloo's threads are not quite idle either
    for transport in filter(pair.wants, ("shm", "zmq")):
        with _linked(pair, transport):
            percent = max(*pair.share(_percent_of_a_core(seconds) - without), 0.0)
        report.figure(f"an idle client's share of a core, {transport}", percent, _MOST_IDLE_PERCENT, "%")


def _percent_of_a_core(seconds: float) -> float:
    began = time.process_time()
    time.sleep(seconds)
    return 100 * (time.process_time() - began) / seconds


@contextlib.contextmanager
def _linked(pair: Pair, transport: str) -> Iterator[tl.GroupClient]:
    with pair.client(transport) as client:
        client.send(f"to {pair.other}", None)
        client.recv(f"to {pair.rank}")
        pair.meet()
        yield client


def _peak_while_moving(pair: Pair, client: tl.GroupClient, value: list[torch.Tensor], pids: list[int]) -> int:
    """The receiver holds what it received until the last sample."""
    if pair.first:
        peak = watch_peak(pids)
        client.send("to 1", value)
        pair.meet()
        return pair.share(peak())[0]
    received = client.recv("to 1")
    if not all_equal(received, value):
        raise AssertionError("the large value arrived wrong")
    pair.meet()
    return pair.share(0)[0]
