"""A link, and a member's place at the server, outlive their connections."""

import collections
import functools
import random
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import tensorlink as tl
from tensorlink._links.switchboard import new_salt
from tensorlink._links.zmq.redial import Redial
from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.descriptors import Traffic
from tensorlink_server.wire.liveness import Pulse
from tensorlink_server.wire.sockets import Dial, new_context

from ..support.helpers import eventually, in_background
from ..support.insides import peers
from ..support.proxy import Proxy, behind_proxies, free_port

SECRET = "correct horse"


def port_of(server):
    return int(server.address.rpartition(":")[2])


@pytest.fixture
def server():
    with tl.GroupServer(secret=SECRET) as server:
        yield server


@pytest.fixture
def join(join):
    return functools.partial(join, secret=SECRET)


@pytest.fixture
def spawn(spawn):
    return functools.partial(spawn, secret=SECRET)


@pytest.mark.parametrize("encrypt", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_after_resets_at_random_bytes_each_message_arrives_once_and_in_order(join, seed, encrypt):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 3000, 100_000, 300_000]) for _ in range(40)]
    cuts = [*(rng.randrange(400, 3_000_000) for _ in range(5)), *(rng.randrange(700) for _ in range(3))]
    options = {"max_pending_bytes": 1 << 20, "encrypt": encrypt}
    with behind_proxies(join, lambda: cuts.pop() if cuts else float("inf"), **options) as (sender, receiver, _):
        sending = in_background(lambda: [sender.send("k", torch.full((size,), n)) for n, size in enumerate(sizes)])
        for n, size in enumerate(sizes):
            assert torch.equal(receiver.recv("k"), torch.full((size,), n))
        sending.result()
        sender.close()
        assert not cuts
        with pytest.raises(tl.PeerLost) as end:
            receiver.recv("k")
        assert end.value.clean


def test_no_token_notices_a_reset(join, route):
    with behind_proxies(join, transport=route) as (sender, receiver, network):
        for step in range(10):
            x = torch.ones(4, requires_grad=True)
            token = sender.send("h", x)
            network.cut()
            loss = (receiver.recv("h") * step).sum()
            network.cut()
            loss.backward()
            token.backward()
            assert x.grad.tolist() == [step] * 4
        eventually(lambda: not any(peer.link.is_resuming for peer in peers(sender) + peers(receiver)))
        assert len(peers(sender)) == len(peers(receiver)) == 1


@pytest.mark.slow
def test_a_cut_that_leaves_the_connection_silent_for_good(join):
    with behind_proxies(join) as (sender, receiver, network):
        sender.send("k", 0)
        receiver.recv("k")
        network.swallow(True)
        sender.send("k", 1)
        eventually(lambda: peers(sender)[0].link.is_resuming)
        sender.send("k", 2)
        network.swallow(False)
        assert [receiver.recv("k"), receiver.recv("k")] == [1, 2]


def test_a_socket_that_has_forgotten_its_past_makes_no_silence():
    assert not Pulse().has_stopped(Traffic(silence=1e6, delivered=0, received=0), patience=15)


def test_a_dial_is_not_given_up_because_its_own_process_has_stalled():
    timers, failures = [], []
    loop = mock.Mock(call_later=lambda _, task: timers.append(task))
    with socket.create_server(("127.0.0.1", 0)) as silent, new_context() as context:
        redial = Redial(loop, lambda _: Dial(context, Address(*silent.getsockname()), {}), print, failures.append, 0)
        redial.dial()
        try:
            time.sleep(0.6)
            timers.pop()()
            assert not failures
            eventually(lambda: timers.pop()() or failures)
        finally:
            redial.cancel()


@pytest.mark.parametrize("first", ["sender", "worker"])
def test_a_worker_that_cannot_be_dialled_dials(join, first):
    with Proxy(port := free_port()) as proxy:
        sender = join("sender", transport="zmq", bind=f"127.0.0.1:{port}", advertise=proxy.address)
        worker = join("worker", advertise=f"127.0.0.1:{free_port()}")
        if first == "worker":
            worker.irecv("k").cancel()
            worker.members()
        for number in range(3):
            sender.send("k", number)
            assert worker.recv("k") == number
            proxy.cut()


def test_resets_of_the_servers_connections_disturb_no_barrier_and_no_new_key(server, join):
    with Proxy(port_of(server)) as proxy:
        a, b, is_over, rng = join("a", proxy.address), join("b", proxy.address), threading.Event(), random.Random(0)

        cuts_left = collections.deque(maxlen=3)  # each step allows a few, or a busy machine would never get through

        def reset():
            while not is_over.wait(rng.uniform(0.02, 0.1)):
                if cuts_left:
                    cuts_left.pop()()

        def play(client, other):
            for step in range(60):
                cuts_left.extend([proxy.cut] * 3)
                client.send(f"{other}/{step}", step)
                assert client.recv(f"{client.name}/{step}") == step
                client.barrier("step", 2)
                time.sleep(0.005)

        resetting, playing = in_background(reset), in_background(play, b, "a")
        try:
            play(a, "b")
            playing.result()
        finally:
            is_over.set()
            resetting.result()
        assert a.status()["groups"][0]["lost"] == []


@pytest.mark.parametrize("has_server", [True, False])
@pytest.mark.parametrize("killed", ["dialler", "listener"])
def test_a_killed_peer_is_not_waited_for(server, join, spawn, killed, has_server):
    client, peer = join(transport="zmq", peer_timeout=600), spawn("peer", peer_timeout=600)
    if killed == "listener":
        client.send("hello", 1)
        peer.call("recv", "hello")
    peer.call("send", "k", 1)
    client.recv("k")
    if not has_server:
        server.close()
    peer.kill()
    with pytest.raises(tl.PeerLost, match="'peer' died"):
        client.recv("k")


def test_nor_is_one_behind_a_port_forward(join, spawn):
    with Proxy(port := free_port()) as proxy:
        client = join(transport="zmq", peer_timeout=600)
        peer = spawn("peer", peer_timeout=600, bind=f"127.0.0.1:{port}", advertise=proxy.address)
        token = client.send("h", torch.ones(1, requires_grad=True))
        peer.call("recv", "h", grad="manual")
        peer.kill()
        with pytest.raises(tl.PeerLost, match="'peer' died"):
            token.backward()


@pytest.mark.parametrize(
    ("ours", "theirs", "advertised", "is_sealed"),
    [
        (None, None, "127.0.0.1", False),
        (None, None, "192.0.2.1", True),
        (None, False, "192.0.2.1", False),
        (True, False, "127.0.0.1", True),
    ],
)
def test_which_links_are_sealed(join, ours, theirs, advertised, is_sealed):
    own, other = (
        join(encrypt=encrypt)._member._connector.info._replace(address=f"{host}:1")
        for encrypt, host in [(ours, "127.0.0.1"), (theirs, advertised)]
    )
    loopback = SimpleNamespace(ends=lambda: (Address("127.0.0.1", 1), Address("127.0.0.1", 2)))
    assert (new_salt(own, other, loopback) is not None) == (new_salt(other, own, loopback) is not None) == is_sealed
