"""The server under many light clients, which speak the control protocol and nothing else."""

import contextlib
import os
import resource
import statistics
from time import perf_counter
from typing import Any

import zmq

import tensorlink as tl
from tensorlink_server.wire.auth import server_security
from tensorlink_server.wire.protocol import VERSION, MemberInfo, Origin, pack, unpack

from .pair import Pair
from .report import Report, duration

_PATIENCE = 60.0


def light_clients(pair: Pair, report: Report) -> None:
    """The server with 1,000 light clients, and its matches a second"""
    count = pair.sized(1000, 20)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 4 * count), hard), hard))
    with tl.GroupServer() if pair.first else contextlib.nullcontext() as server:
        address = pair.share(server.address if server else "")[0]
        held, joining, matching = pair.share((0, 0.0, 0.0) if server else _load(address, count, pair.sized(10, 1)))[1]
    report.figure(
        f"clients dropped by the server, of {count:,}", count - held, 0, note=f"joined in {duration(joining)}"
    )
    report.figure("matches a second", round(count / matching))


def _load(address: str, count: int, rounds: int) -> tuple[int, float, float]:
    """How many clients are members at the end, how long they took to join, and the median time of a round."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, count + 1)
    context.setsockopt(zmq.RCVTIMEO, int(_PATIENCE * 1000))
    for option, value in server_security(None).dialling().items():
        context.setsockopt(option, value)
    try:
        began, clients = perf_counter(), [context.socket(zmq.DEALER) for _ in range(count)]
        for index, client in enumerate(clients):
            client.connect(f"tcp://{address}")
            info = MemberInfo(os.urandom(16), str(index), "127.0.0.1:0", ("zmq",), False, os.urandom(16))
            client.send(pack(("join", VERSION, "light", info, _PATIENCE, Origin("here", index))))
        for client in clients:
            _await(client, "welcome")
        joining = perf_counter() - began
        matching = statistics.median(_match_a_ring(clients, number) for number in range(rounds))
        clients[0].send(pack(("members", 0)))
        return len(_await(clients[0], "reply")[1]), joining, matching
    finally:
        context.destroy(linger=0)


def _match_a_ring(clients: list[zmq.Socket[bytes]], number: int) -> float:
    """Each client claims a new key, and looks up its neighbour's."""
    began, count = perf_counter(), len(clients)
    for index, client in enumerate(clients):
        client.send(pack(("claim", f"{number}/{index}")))
        client.send(pack(("want", f"{number}/{(index + 1) % count}")))
    for index, client in enumerate(clients):
        if MemberInfo(*_await(client, "route")[1]).name != str((index + 1) % count):
            raise AssertionError("the server matched a key with the wrong receiver")
    return perf_counter() - began


def _await(client: zmq.Socket[bytes], notice: str) -> Any:
    while (message := unpack(client.recv()))[0] != notice:
        pass
    return message[1:]
