import contextlib
import random
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import zmq

import tensorlink as tl
from tensorlink_server.wire.addresses import parse_address
from tensorlink_server.wire.auth import server_security
from tensorlink_server.wire.probes import Vigil

from ..support.helpers import eventually


def test_the_command_serves_without_torch_and_stops_on_sigterm():
    program = "import sys; from tensorlink_server.cli import main; main(); assert 'torch' not in sys.modules"
    with subprocess.Popen([sys.executable, "-c", program, "--bind", "127.0.0.1:0"], stdout=subprocess.PIPE) as server:
        try:
            with tl.GroupClient(server.stdout.readline().split()[-1].decode(), name="only") as client:
                assert client.members() == ["only"]
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0


def test_a_loopback_server_and_its_clients_listen_nowhere_else(join):
    join()
    listening = [each.laddr.ip for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"]
    assert listening == ["127.0.0.1"] * 2


def test_a_port_in_use_is_a_clear_error(server):
    with pytest.raises(OSError, match=f"cannot listen on {server.address}"):
        tl.GroupServer(server.address)


def test_waiters_cost_the_server_no_threads(server, spawn):
    remote = spawn("waiter")
    before = threading.active_count()
    remote.call(post_receives, 200)
    eventually(lambda: len(server._matcher.groups["default"].keys) == 200)
    assert threading.active_count() == before


def post_receives(client, count):
    client.kept.append([client.irecv(f"k{i}") for i in range(count)])


def test_junk_costs_only_its_own_connection(server, join):
    a, b = join("a"), join("b")
    rng = random.Random(0)
    with socket.create_connection(parse_address(server.address)) as raw:
        raw.sendall(rng.randbytes(4096))
    bomb = b"\xdd\x00\x0f\x00\x00" * 1000 + bytes(1 << 20)
    with zmq.Context() as context:
        for frames in [[b""], [b"\xc1"], [bomb], [b"one", b"two", b"three"], *([rng.randbytes(40)] for _ in range(20))]:
            with context.socket(zmq.DEALER) as dealer:
                dealer.linger = 0
                for option, value in server_security(None).dialling().items():
                    dealer.set(option, value)
                with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
                    dealer.connect(f"tcp://{server.address}")
                    dealer.send_multipart(frames)
                    assert monitor.poll(20_000)
                    dealer.disable_monitor()
    a.send("k", 1)
    assert b.recv("k") == 1
    assert a.members() == ["a", "b"]


def test_a_port_that_closes_under_a_probe_is_probed_again_at_once():
    with socket.create_server(("127.0.0.1", 0)) as port:
        vigil = Vigil(parse_address(f"127.0.0.1:{port.getsockname()[1]}"), now=0)
    with contextlib.closing(vigil):
        eventually(lambda: vigil.finds_it_closed(now=0), limit=2)
