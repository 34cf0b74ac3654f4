"""Too few descriptors, and allocations that fail."""

import contextlib
import gc
import os
import resource
import subprocess
import sys

import pytest
import torch

import tensorlink as tl
from tensorlink._links.shm import pipes
from tensorlink._links.zmq import connections
from tensorlink._memory import blocks
from tensorlink._memory.pool import Pool
from tensorlink_server.wire import sockets

from ..support.helpers import eventually, in_processes
from ..support.insides import peers

LIMIT = 256
NAMES_THE_LIMIT = f"limit of {LIMIT}; raise it with ulimit -n"


def open_count():
    return len(os.listdir("/dev/fd"))


@contextlib.contextmanager
def limit_of(limit):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def only_spare(count):
    """Leaving this does what the error advises."""
    gc.collect(0)
    with limit_of(LIMIT), contextlib.ExitStack() as stack:
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for fd in taken[:count]:
            os.close(fd)
        for fd in taken[count:]:
            stack.callback(os.close, fd)
        yield


def test_a_further_client_costs_at_most_12_descriptors(join):
    join()
    before = open_count()
    for _ in range(10):
        join()
    assert open_count() - before <= 10 * 12  # with the server's end of each


@pytest.mark.slow
def test_100_clients_and_their_server_fit_under_the_usual_limit(join):
    with limit_of(1024):
        clients = [join() for _ in range(100)]
        for number, client in enumerate(clients):
            client.send(f"to {(number + 1) % 100}", number)
        assert [client.recv(f"to {number}") for number, client in enumerate(clients)] == [99, *range(99)]


def make_with_each_number_to_spare(client):
    outcomes = set()
    for spare in range(50):
        with only_spare(spare):
            try:
                with tl.GroupServer() as server, tl.GroupClient(server.address, timeout=10):
                    outcomes.add("made")
            except OSError as error:
                assert NAMES_THE_LIMIT in str(error)
                outcomes.add("refused")
    return outcomes


def make_without_leaking(client):
    before = open_count()
    outcomes = make_with_each_number_to_spare(client)
    eventually(lambda: open_count() <= before)
    return outcomes


@pytest.mark.slow
def test_making_a_client_or_a_server_names_the_limit_and_leaks_nothing():
    assert in_processes(make_without_leaking) == [{"made", "refused"}]  # apart, since the fault is an abort


def exchange(client, role, key):
    if role == "sender":
        client.send(key, torch.ones(1 << 16, requires_grad=True)).backward()
    else:
        client.recv(key).sum().backward()


def exchange_with_few_to_spare(client, role, spare):
    with only_spare(spare):
        try:
            exchange(client, role, "k")
        except (OSError, tl.PeerLost) as error:
            return str(error)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tensorlink.TensorlinkWarning")
@pytest.mark.parametrize("spare", [0, 1, 5, 16, 18, 40])
@pytest.mark.parametrize("role", ["sender", "receiver"])
def test_a_first_link_is_made_or_the_error_names_the_limit(join, spawn, role, spare):
    client, poor = join(peer_timeout=1), spawn("poor")
    poor.start(exchange_with_few_to_spare, role, spare)
    if role == "sender":
        handle = client.irecv("k")
        eventually(lambda: poor._pipe.poll() or handle.done())
        with contextlib.suppress(tl.PeerLost, tl.LinkTimeout):
            handle.wait(0).sum().backward()
    else:
        client.send("k", torch.ones(1 << 16, requires_grad=True))
    error = poor.result()
    assert error is None or (NAMES_THE_LIMIT in error and spare < 40)
    newcomer = join()
    if role == "sender":
        waiting = newcomer.irecv("again")
        poor.start(exchange, role, "again")
        waiting.wait().sum().backward()
    else:
        token = newcomer.send("again", torch.ones(1 << 16, requires_grad=True))
        newcomer.members()
        poor.call(exchange, role, "again")
        token.backward()
        poor.start("members")
    poor.result()


def fail_once(monkeypatch, owner, name, when=lambda *arguments: True):
    original = getattr(owner, name)

    def failing(*arguments):
        if not when(*arguments):
            return original(*arguments)
        monkeypatch.setattr(owner, name, original)
        raise MemoryError

    monkeypatch.setattr(owner, name, failing)


def linked(join, transport):
    hub, a, b = (join(name, transport=transport) for name in ("hub", "a", "b"))
    for client in (a, b):
        client.send(client.name, 0)
        hub.recv(client.name)
        hub.send(f"to {client.name}", 0)
        client.recv(f"to {client.name}")
    return hub, a, b


@pytest.mark.parametrize(
    ("transport", "owner", "name"),
    [
        ("zmq", Pool, "allocate"),
        ("zmq", connections.Connection, "read_view"),
        ("shm", blocks.PeerSegment, "borrow"),
        ("shm", blocks.Segment, "open_for_peer"),
        ("shm", pipes, "send_descriptors"),
    ],
)
def test_a_failed_allocation_in_a_link_breaks_only_that_link(join, monkeypatch, transport, owner, name):
    hub, a, b = linked(join, transport)
    if owner is connections.Connection:  # the hub's own with `a`, whichever of the two has dialled
        own = next(peer for peer in peers(hub) if peer.info.name == "a").link._tether.connection
        fail_once(monkeypatch, type(own), name, lambda connection: connection is own)
    else:
        fail_once(monkeypatch, owner, name)
    a.send("a", torch.ones(1 << 19))  # more than the accelerator reads by itself
    with pytest.raises(tl.PeerLost, match="'a'"):
        hub.recv("a")
    b.send("b", torch.ones(1 << 16))
    assert hub.recv("b").all()


def test_a_frame_that_is_cut_short_does_not_run_into_the_next_peers(join, monkeypatch):
    monkeypatch.setattr("tensorlink._channel.REACHES_ZMQ", False)  # which sends a frame in one call
    hub, a, b = linked(join, "zmq")
    fail_once(monkeypatch, sockets, "_send", lambda socket, data, flags: len(data) > 1 << 16)
    with contextlib.suppress(MemoryError):
        hub.send("to a", torch.ones(1 << 16))
    hub.send("to b", "for b only")
    assert b.recv("to b") == "for b only"
    with pytest.raises(tl.PeerLost, match="'hub'"):
        a.recv("to a")


@pytest.mark.slow
def test_shared_memory_needs_none_of_the_names_that_some_pythons_lack(server):
    program = """
import fcntl, mmap, os, sys
for module, prefixes in [(os, ("memfd", "MFD_")), (fcntl, ("F_ADD", "F_GET_S", "F_SEAL", "F_OFD")), (mmap, "MADV_REM")]:
    for name in [name for name in vars(module) if name.startswith(prefixes)]:
        delattr(module, name)
import torch, tensorlink as tl
with tl.GroupClient(sys.argv[1], transport="shm") as a, tl.GroupClient(sys.argv[1]) as b:
    a.send("k", torch.ones(1 << 16))
    assert b.recv("k").all() and a.stats()["k"].transport == "shm"
"""
    assert subprocess.run([sys.executable, "-c", program, server.address]).returncode == 0
