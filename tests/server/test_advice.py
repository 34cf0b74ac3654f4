"""The cures that errors about addresses, secrets and transports name are carried out."""

import pytest
import torch

import tensorlink as tl
from tensorlink_server.wire.addresses import Address, parse_address

from ..support.proxy import Proxy, free_port


def assert_works(sender, receiver):
    sender.send("cured", 1)
    assert receiver.recv("cured") == 1


def test_the_ways_to_write_an_address(server, join):
    port = parse_address(server.address).port
    with pytest.raises(ValueError, match=r"write host:port, tcp://host:port or \[ipv6\]:port"):
        join(address=str(port))
    assert_works(join(address=f"localhost:{port}"), join(address=f"tcp://localhost:{port}"))
    assert parse_address(f"[::1]:{port}") == ("::1", port)


def test_the_ways_to_listen_beyond_loopback(join, monkeypatch):
    monkeypatch.setattr(Address, "is_loopback", False)  # so that nothing really does
    with pytest.raises(ValueError, match="set TENSORLINK_SECRET, or pass insecure=True"):
        tl.GroupServer()
    with tl.GroupServer(insecure=True) as server, tl.GroupClient(server.address) as client:
        assert_works(client, client)
    monkeypatch.setenv("TENSORLINK_SECRET", "word")
    with tl.GroupServer() as server, tl.GroupClient(server.address) as client:
        assert_works(client, client)


def test_who_insists_on_encryption_joins_an_insecure_server_only_on_loopback(monkeypatch):
    with tl.GroupServer(insecure=True) as server:
        tl.GroupClient(server.address, encrypt=True).close()
        monkeypatch.setattr(Address, "is_loopback", False)
        with pytest.raises(tl.AuthError, match=r"encrypt=True.* in the clear: set TENSORLINK_SECRET"):
            tl.GroupClient(server.address, encrypt=True)
    monkeypatch.setenv("TENSORLINK_SECRET", "word")
    with tl.GroupServer(insecure=True) as server, tl.GroupClient(server.address, encrypt=True) as client:
        assert_works(client, client)


def test_the_ways_to_give_a_secret_and_to_use_ones_own(server, join, monkeypatch):
    with tl.GroupServer(secret="word") as guarded:
        with pytest.raises(tl.AuthError, match="set TENSORLINK_SECRET or pass secret="):
            join(address=guarded.address)
        given = join(address=guarded.address, secret="word")
        monkeypatch.setenv("TENSORLINK_SECRET", "word")
        assert_works(given, join(address=guarded.address))
    with pytest.raises(ValueError, match="pass None and unset TENSORLINK_SECRET"):
        join(secret="")
    monkeypatch.delenv("TENSORLINK_SECRET")
    assert join("own", secret=None).members() == ["own"]


@pytest.mark.slow
def test_a_peer_behind_a_port_forward_is_reached_once_it_advertises_it(join):
    sender = join(transport="zmq", peer_timeout=1, advertise=f"127.0.0.1:{free_port()}")
    hidden = join("hidden", advertise=f"127.0.0.1:{free_port()}")
    hidden.irecv("k").cancel()
    with pytest.raises(tl.PeerLost, match=r"GroupClient\(bind=\.\.\., advertise=\.\.\.\)"):
        sender.send("k", torch.ones(1, requires_grad=True)).backward()
    with Proxy(port := free_port()) as forward:
        assert_works(sender, join(bind=f"127.0.0.1:{port}", advertise=forward.address))


def test_the_same_release_on_both_is_admitted(join, monkeypatch):
    monkeypatch.setattr("tensorlink_server.matching.VERSION", 99)
    with pytest.raises(tl.TensorlinkError, match="install the same release on both"):
        join()
    monkeypatch.undo()
    assert_works(join(), join())
