"""Addresses as people type them. The cases that need several hosts are in cluster/test_hosts.py."""

import contextlib
import functools
import socket

import psutil
import pytest
import torch

import tensorlink as tl
from tensorlink_server.wire.addresses import DEFAULT_PORT, Address, parse_address

from ..cluster.processes import listening
from ..support.proxy import Proxy, free_port


def port_of(address):
    return parse_address(address).port


@contextlib.contextmanager
def closed_port():
    """Refuses connections, and cannot be taken by anybody else meanwhile."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def new_listener(make):
    before = set(listening(psutil.Process()))
    made = make()
    (address,) = set(listening(psutil.Process())) - before
    return made, address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node-1.example:7", "node-1.example", 7),
        ("tcp://node:7", "node", 7),
        (" TCP://Node_A:7/ \n", "node_a", 7),
        ("node", "node", DEFAULT_PORT),
        ("tcp://node/", "node", DEFAULT_PORT),
        ("10.0.0.2", "10.0.0.2", DEFAULT_PORT),
        ("*:7", "0.0.0.0", 7),
        ("[::1]:7", "::1", 7),
        ("tcp://[FD00::A]/", "fd00::a", DEFAULT_PORT),
        ("::1", "::1", DEFAULT_PORT),
    ],
)
def test_spellings(text, host, port):
    address = parse_address(text)
    assert address == (host, port)
    assert parse_address(str(address)) == address


@pytest.mark.parametrize(
    "text",
    ["", " ", "tcp://", ":7", "a:", "a:b", "a:-1", "a:65536", "a b:7", "http://a:7", "a:7/path", "[a]:7", "[::1"],
)
def test_what_is_no_address_is_refused_by_quoting_it(text):
    with pytest.raises(ValueError) as raised:
        parse_address(text)
    assert repr(text) in str(raised.value)


@pytest.mark.parametrize("text", ["29600", "10.0.0:7", "10.0.0.256"])
def test_numbers_that_are_no_ip_address_are_not_taken_for_a_name(text):
    with pytest.raises(ValueError, match="write host:port"):
        parse_address(text)


def test_a_client_refuses_a_pair_and_port_0():
    with pytest.raises(TypeError, match="an address is a string"):
        tl.GroupClient(("127.0.0.1", 7))
    with pytest.raises(ValueError, match="port 0"):
        tl.GroupClient("127.0.0.1:0")


@pytest.mark.parametrize("spelling", ["127.0.0.1:{}", "localhost:{}", "  TCP://LOCALHOST:{}/ "])
def test_a_client_joins_by_any_spelling(server, join, monkeypatch, spelling):
    address = spelling.format(port_of(server.address))
    monkeypatch.setenv("TENSORLINK_ADDRESS", address)
    with tl.GroupClient(name="by variable", timeout=20):
        assert sorted(join("by argument", address).members()) == ["by argument", "by variable"]


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with tl.GroupServer("[::1]:0") as server, tl.GroupClient(server.address, transport="zmq") as sender:
        receiver, address = new_listener(lambda: tl.GroupClient(f"tcp://{server.address}/", transport="zmq"))
        with receiver:
            sender.send("x", 7)
            assert receiver.recv("x", timeout=20) == 7
    assert address.ip == "::1"


def test_a_server_and_its_clients_on_loopback_listen_there_only():
    server, address = new_listener(tl.GroupServer)
    with server:
        client, clients_address = new_listener(lambda: tl.GroupClient(server.address))
        client.close()
    assert (address.ip, clients_address.ip) == ("127.0.0.1", "127.0.0.1")


@pytest.mark.parametrize(
    ("host", "expected"), [("own-name", "0.0.0.0"), ("localhost", "127.0.1.1"), ("127.0.1.1", "127.0.1.1")]
)
def test_only_a_machines_own_name_is_widened_from_127_0_1_1(monkeypatch, host, expected):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 0, 0, "", ("127.0.1.1", 0))])
    assert Address(host, 7).resolved() == (expected, 7)


def test_a_worker_behind_a_port_forward(join):
    port, value = free_port(), torch.arange(100_000.0)
    with Proxy(port) as forward:
        worker = join("worker", transport="zmq", bind=f"127.0.0.1:{port}", advertise=forward.address)
        join("sender").send("x", value)
        assert torch.equal(worker.recv("x"), value)
        assert len(forward.recorded) > value.nbytes


def test_bind_chooses_where_a_client_listens(join):
    worker, address = new_listener(lambda: join("worker", transport="zmq", bind="127.0.0.7"))
    join("sender").send("x", 7)
    assert (worker.recv("x"), address.ip) == (7, "127.0.0.7")


@pytest.mark.slow
def test_an_unreachable_peers_error_gives_the_address_and_the_cure(join):
    with closed_port() as port:
        join("worker", transport="zmq", advertise=f"127.0.0.1:{port}").irecv("x")
        token = join("sender", peer_timeout=2, advertise=f"127.0.0.1:{port}").send(
            "x", torch.ones(1, requires_grad=True)
        )
        with pytest.raises(tl.PeerLost, match=rf"'worker' cannot be reached at 127\.0\.0\.1:{port}.*advertise"):
            token.backward()


@pytest.mark.slow
def test_a_timeout_while_there_is_no_link_gives_the_address_and_the_cure_at_both_ends(join):
    with closed_port() as port:
        worker = join("worker", transport="zmq", advertise=f"127.0.0.1:{port}")
        sender = join("sender", advertise=f"127.0.0.1:{port}")
        sender.send("x", 7)
        for wait in (functools.partial(worker.recv, "x"), sender.close):
            with pytest.raises(tl.LinkTimeout, match=rf"127\.0\.0\.1:{port}.*advertise"):
                wait(timeout=1)
