import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.insides import core
from ..support.proxy import Proxy


def test_matched_keys_keep_flowing_with_their_gradients(server, pair):
    a, b = pair
    a.send("h", 0)
    b.recv("h")
    server.close()
    x = torch.ones(100_000, requires_grad=True)
    for _ in range(5):
        token = a.send("h", x)
        b.recv("h").sum().backward()
        token.backward()
    assert x.grad[0] == 5
    eventually(lambda: not core(b).is_online())
    with pytest.raises(tl.LinkTimeout, match=f"server at {server.address} is out of reach"):
        b.recv("new", timeout=0.1)
    a.close()
    b.close()


def test_a_restarted_server_gets_its_state_back(server, pair, join):
    a, b = pair
    a.send("old", 0)
    b.recv("old")
    barrier = in_background(a.barrier, "meet", 2)
    server.close()
    a.send("new", 1)
    waiting, listing = in_background(b.recv, "new"), in_background(b.members)
    with tl.GroupServer(server.address):
        assert waiting.result() == 1 and "b" in listing.result()
        b.barrier("meet", 2)
        barrier.result()
        late = join("late")
        with pytest.raises(tl.KeyConflict):
            late.recv("old")
        late.send("old", 2)
        assert b.recv("old") == 2


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_lost_peer_is_noticed_without_the_server(server, join, spawn, route, fault):
    client, peer = join(transport=route, peer_timeout=1), spawn("peer")
    peer.call("send", "k", 1)
    client.recv("k")
    server.close()
    getattr(peer, fault)()
    with pytest.raises(tl.PeerLost):
        client.recv("k")


def test_abort_reaches_linked_peers_without_the_server(server, pair):
    a, b = pair
    a.send("k", 1)
    b.recv("k")
    server.close()
    a.abort("stop")
    with pytest.raises(tl.Aborted):
        b.recv("k")


def test_a_cut_to_the_server_does_not_disturb_a_link(server, join):
    with Proxy(int(server.address.rpartition(":")[2])) as proxy:
        a, b = join("a", address=proxy.address), join("b")
        a.send("k", 1)
        b.recv("k")
        waiting = in_background(b.recv, "k")
        proxy.cut()
        assert a.members() == b.members() == ["a", "b"]
        a.send("k", 2)
        a.send("new", 3)
        assert (waiting.result(), b.recv("new")) == (2, 3)


def test_a_server_of_another_version_is_refused(server, monkeypatch):
    monkeypatch.setattr("tensorlink._core.server.VERSION", 99)
    with pytest.raises(tl.TensorlinkError, match=r"protocol 99.*protocol \d"):
        tl.GroupClient(server.address)
