"""What sealing costs: beside a plain link, and beside libzmq's own encryption."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import torch
import zmq

from .pair import GIB, KIB, MIB, Pair, Step, payload
from .pingpong import by_key, rally
from .report import Report


def sealed_links(pair: Pair, report: Report) -> None:
    """Ping-pong over ZeroMQ with encryption: the time of 1 KiB, and the CPU time of 16 MiB"""
    with pair.client("zmq", encrypt=True) as sealed, pair.client("zmq") as plain, _curve_socket(pair) as socket:
        small, large = payload(KIB), payload(pair.sized(16 * MIB, 2 * MIB))
        steps = {"sealed": by_key(pair, sealed, small), "plain": by_key(pair, plain, small)}
        times = pair.race(steps, lambda got: not pair.first or torch.equal(got, small))
        report.ratio("encrypted over plain, 1 KiB", times, "sealed", "plain", 1.25)

        curve = rally(pair, large.numpy(), lambda data: socket.send(data, copy=False), lambda: socket.recv(copy=False))
        steps = {"sealed": by_key(pair, sealed, large), "plain": by_key(pair, plain, large), "CURVE": curve}
        rounds = [{name: _cpu_seconds(pair, step) for name, step in steps.items()} for _ in range(pair.sized(7, 1))]
        costs = {name: statistics.median(each[name] for each in rounds) / (2 * large.nbytes) for name in steps}
        note = "  /  ".join(f"{name} {cost * GIB:.2f}" for name, cost in costs.items()) + " CPU seconds a GiB"
        report.figure("encrypted over CURVE, CPU time of 16 MiB", costs["sealed"] / costs["CURVE"], 0.4, note=note)


def _cpu_seconds(pair: Pair, step: Step) -> float:
    """Of one step, in all the threads of both processes."""
    count = pair.sized(4, 1)
    step()
    pair.meet()
    began = time.process_time()
    for _ in range(count):
        step()
    pair.meet()
    return sum(pair.share(time.process_time() - began)) / count


@contextlib.contextmanager
def _curve_socket(pair: Pair) -> Iterator["zmq.Socket[bytes]"]:
    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        public, socket.curve_secretkey = zmq.curve_keypair()
        socket.linger, socket.curve_publickey, socket.curve_server = 0, public, pair.first
        port, key = pair.share((socket.bind_to_random_port("tcp://127.0.0.1") if pair.first else 0, public))[0]
        if not pair.first:
            socket.curve_serverkey = key
            socket.connect(f"tcp://127.0.0.1:{port}")
        yield socket
        pair.meet()
