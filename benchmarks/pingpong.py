"""Ping-pong, each side returning the tensor that it received."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import tensorlink as tl

from .floors import bare_ends, bare_socket
from .pair import KIB, MIB, Pair, Step, Timing, payload
from .report import Report, amount, duration

SIZES = [KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]
CONTENDERS = ["shm", "zmq", "pyzmq", "gloo", "mpi4py", "memcpy"]

# The most that each ratio may be, at each of SIZES. None is only reported.
_TARGETS: dict[tuple[str, str], list[float | None]] = {
    ("shm", "gloo"): [0.6, 0.6, 0.35, 0.5, 0.5],
    ("shm", "mpi4py"): [1.5, 1.0, 0.9, 1.0, 0.8],
    ("shm", "memcpy"): [None, None, None, 1.6, 1.25],
    ("zmq", "gloo"): [0.8, 0.9, 1.1, 1.2, 1.1],
    ("pyzmq", "gloo"): [None] * 5,
}

Table = dict[int, dict[str, Timing]]


def table(pair: Pair, report: Report) -> None:
    """One-way times from 1 KiB to 128 MiB"""
    if not pair.options.mpi and pair.wants("mpi4py"):
        report.line("mpi4py is skipped: it, or MPICH's mpiexec, is not installed (both are in the bench extra)")
    names = [name for name in CONTENDERS if pair.wants(name) and (name != "mpi4py" or pair.options.mpi)]
    report.line(f"{'one way':<14}" + "".join(f"{name:>14}{'':9}" for name in names))
    times: Table = {}
    with pair.client("shm") as shm, pair.client("zmq") as zmq, bare_socket(pair) as socket:
        for size in pair.options.sizes or pair.sized(SIZES, SIZES[:3]):
            ball = payload(size)
            steps = {"shm": by_key(pair, shm, ball), "zmq": by_key(pair, zmq, ball), "memcpy": _memcpy(pair, ball)}
            steps |= _gloo(pair, ball) | (by_mpi(pair, ball) if pair.options.mpi else {})
            steps |= {f"pyzmq/{way}": rally(pair, ball, *ends) for way, ends in bare_ends(socket, ball).items()}
            times[size] = row = _one_way(pair, steps, ball)
            cells = (f"{duration(row[name].seconds):>14} {row[name].variant:<8}" for name in names)
            report.line(f"{amount(size):<14}" + "".join(cells))
    _report_ratios(report, times, names)
    if pair.options.plot and pair.first:
        from .plot import draw

        draw(times, names, pair.options.plot)


def fresh_keys(pair: Pair, report: Report) -> None:
    """Ping-pong of 1 KiB with a new key for every message"""
    ball, sent, received = payload(KIB), itertools.count(), itertools.count()
    with pair.client() as client:
        step = rally(
            pair,
            ball,
            lambda value: client.send(f"{pair.other}/{next(sent)}", value),
            lambda: client.recv(f"{pair.rank}/{next(received)}"),
        )
        times = _one_way(pair, {"tensorlink": step, **_gloo(pair, ball)}, ball)
    report.ratio("a fresh key for every message", times, "tensorlink", "gloo", 4)


def one_core(pair: Pair, report: Report) -> None:
    """Ping-pong with both processes on one core"""
    with _on_one_core(), pair.client() as client:
        for size in pair.options.sizes or [KIB, MIB]:
            ball = payload(size)
            times = _one_way(pair, {"tensorlink": by_key(pair, client, ball), **_gloo(pair, ball)}, ball)
            report.ratio(f"ping-pong on one core, {amount(size)}", times, "tensorlink", "gloo", 1.0)


def _one_way(pair: Pair, steps: dict[str, Step], ball: torch.Tensor) -> dict[str, Timing]:
    round_trips = pair.race(steps, lambda got: not pair.first or torch.equal(got, ball))
    return {name: timing.per(2) for name, timing in round_trips.items()}


def _report_ratios(report: Report, times: Table, names: list[str]) -> None:
    report.line(f"\n{'ratio (target)':<14}" + "".join(f"{amount(size):>9}{'':14}" for size in times))
    for (ours, theirs), limits in _TARGETS.items():
        if ours in names and theirs in names:
            cells = ""
            for size, row in times.items():
                ratio = row[ours].seconds / row[theirs].seconds
                limit = dict(zip(SIZES, limits, strict=True)).get(size)
                cells += f"{ratio:>9.2f} " + (f"({limit:g}) {report.verdict(ratio, limit)}" if limit else "").ljust(13)
            report.line(f"{ours + ' / ' + theirs:<14}{cells}")


def rally(pair: Pair, ball: Any, send: Callable[[Any], object], receive: Callable[[], Any]) -> Step:
    def serve() -> Any:
        nonlocal ball
        send(ball)
        ball = None
        ball = receive()
        return ball

    return serve if pair.first else lambda: send(receive())


def by_key(pair: Pair, client: tl.GroupClient, ball: torch.Tensor) -> Step:
    there, here = f"to {pair.other}", f"to {pair.rank}"
    return rally(pair, ball, lambda value: client.send(there, value), lambda: client.recv(here))


def _gloo(pair: Pair, ball: torch.Tensor) -> dict[str, Step]:
    other, buffer = pair.other, torch.zeros_like(ball)

    def send(value: torch.Tensor) -> None:
        dist.send(value, other)

    def receive(into: torch.Tensor) -> torch.Tensor:
        dist.recv(into, other)
        return into

    return {
        "gloo/reused": rally(pair, ball, send, lambda: receive(buffer)),
        "gloo/fresh": rally(pair, ball, send, lambda: receive(torch.empty_like(ball))),
    }


def by_mpi(pair: Pair, ball: torch.Tensor) -> dict[str, Step]:
    """By way of `.numpy()`, which is faster than handing mpi4py the tensor."""
    from mpi4py import MPI

    world, other, buffer = MPI.COMM_WORLD, pair.other, torch.zeros_like(ball)

    def send(value: torch.Tensor) -> None:
        world.Send(value.numpy(), other)

    def receive(into: torch.Tensor) -> torch.Tensor:
        world.Recv(into.numpy(), other)
        return into

    return {
        "mpi4py/reused": rally(pair, ball, send, lambda: receive(buffer)),
        "mpi4py/fresh": rally(pair, ball, send, lambda: receive(torch.empty_like(ball))),
    }


def _memcpy(pair: Pair, ball: torch.Tensor) -> Step:
    """There and back between two buffers, in the first process alone."""
    if not pair.first:
        return lambda: None
    buffers = ball.clone(), torch.zeros_like(ball)
    here, there, size = buffers[0].data_ptr(), buffers[1].data_ptr(), ball.nbytes

    def step() -> torch.Tensor:
        ctypes.memmove(there, here, size)
        ctypes.memmove(here, there, size)
        return buffers[1]

    return step


@contextlib.contextmanager
def _on_one_core() -> Iterator[None]:
    def confine(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    cores = os.sched_getaffinity(0)
    confine({min(cores)})
    try:
        yield
    finally:
        confine(cores)
