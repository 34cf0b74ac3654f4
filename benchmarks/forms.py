"""Round trips of small messages in each form that a program may give them, beside the same in mpi4py."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .pair import KIB, Pair, Step, payload
from .pingpong import by_mpi, rally
from .report import Report

_NAMES = ("x", "y", "mask")


def round_trips(pair: Pair, report: Report) -> None:
    """Round trips of 1 KiB: alone, with shape=, out= or handles, in a dict, and of an int"""
    ball, there, here = payload(KIB), f"to {pair.other}", f"to {pair.rank}"
    out, has_mpi = torch.zeros_like(ball), pair.options.mpi
    with pair.client("shm") as client:

        def send(value: Any) -> None:
            client.send(there, value)

        def receive() -> Any:
            return client.recv(here)

        forms = {
            "a lone tensor": (send, receive, 1.5),
            "with shape=": (send, lambda: client.recv(here, shape=ball.shape), 2),
            "with out=": (send, lambda: client.recv(here, out=out), 2),
            "with handles": (lambda value: client.isend(there, value).wait(), lambda: client.irecv(here).wait(), 3),
        }
        steps = {name: rally(pair, ball, *calls) for name, (*calls, _) in forms.items()}
        steps |= by_mpi(pair, ball) if has_mpi else {}
        times = pair.race(steps, lambda got: not pair.first or torch.equal(got, ball))
        for name, (_, _, limit) in forms.items():
            report.ratio(f"a round trip, {name}", times, name, "mpi4py", limit)

        batch = {name: payload(KIB, seed) for seed, name in enumerate(_NAMES)} | {"step": 0}
        steps = {"tensorlink": rally(pair, batch, _counting(send), receive)}
        steps |= {"mpi4py": _batch_by_mpi(pair, batch)} if has_mpi else {}
        times = pair.race(steps, lambda got: not pair.first or all(torch.equal(got[n], batch[n]) for n in _NAMES))
        report.ratio("a round trip, three tensors and an int", times, "tensorlink", "mpi4py", 1.5)

        steps = {"tensorlink": rally(pair, 0, lambda number: send(number + 1), receive)}
        steps |= {"mpi4py": _int_by_mpi(pair)} if has_mpi else {}
        times = pair.race(steps, lambda got: not pair.first or (got > 0 and got % 2 == 0))
        report.ratio("a round trip, an int", times, "tensorlink", "mpi4py", 3)


def _counting(send: Callable[[Any], object]) -> Callable[[Any], None]:
    """The int changes with every message, as a step's number does."""
    numbers = itertools.count()

    def send_next(batch: dict[str, Any]) -> None:
        batch["step"] = next(numbers)
        send(batch)

    return send_next


def _batch_by_mpi(pair: Pair, batch: dict[str, Any]) -> Step:
    from mpi4py import MPI

    world, buffers = MPI.COMM_WORLD, {name: torch.zeros_like(batch[name]) for name in _NAMES}

    def send(value: dict[str, Any]) -> None:
        for name in _NAMES:
            world.Send(value[name].numpy(), pair.other)
        world.send(value["step"], pair.other)

    def receive() -> dict[str, Any]:
        for buffer in buffers.values():
            world.Recv(buffer.numpy(), pair.other)
        return buffers | {"step": world.recv(source=pair.other)}

    return rally(pair, dict(batch), _counting(send), receive)


def _int_by_mpi(pair: Pair) -> Step:
    from mpi4py import MPI

    world, other = MPI.COMM_WORLD, pair.other
    return rally(pair, 0, lambda number: world.send(number + 1, other), lambda: world.recv(source=other))
