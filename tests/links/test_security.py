import logging
import os
import socket
from contextlib import closing

import pytest
import torch
import zmq

import tensorlink as tl
from tensorlink._cli import main
from tensorlink._links.greetings import Hello
from tensorlink._links.shm import meeting
from tensorlink._links.zmq.sealing import seal_greeting
from tensorlink_server.wire.auth import OneTimePassword, Secret
from tensorlink_server.wire.protocol import VERSION, pack

from ..support.insides import connector
from ..support.proxy import Proxy, free_port

SECRET = "correct horse"


@pytest.fixture
def server():
    with tl.GroupServer(secret=SECRET) as server:
        yield server


@pytest.mark.parametrize("encrypt", [False, True])
def test_members_with_the_secret_talk_and_it_shows_nowhere(
    server, join, transport, encrypt, caplog, capsys, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("TENSORLINK_SECRET", SECRET)
    a, b = join(transport=transport, encrypt=encrypt), join(secret=SECRET.encode(), encrypt=encrypt)
    a.send("k", torch.ones(200_000))
    assert b.recv("k").sum() == 200_000
    assert main(["status", server.address, "--json"]) == 0
    shown = caplog.text + capsys.readouterr().out + repr([server, a, connector(a).info, vars(a)])
    assert SECRET not in shown and connector(a).info.ticket.hex() not in shown


@pytest.mark.parametrize(("secret", "complaint"), [("wrong", "different secret"), (None, "needs a secret")])
def test_a_wrong_or_missing_secret(server, secret, complaint):
    with pytest.raises(tl.AuthError, match=complaint):
        tl.GroupClient(server.address, secret=secret)


def test_a_client_with_a_secret_refuses_an_open_server():
    with tl.GroupServer(insecure=True) as open_server, pytest.raises(tl.AuthError, match="runs without one"):
        tl.GroupClient(open_server.address, secret=SECRET)


def test_a_port_forward_with_nothing_behind_it_is_not_a_wrong_secret():
    with Proxy(free_port()) as forward, pytest.raises(tl.LinkTimeout):
        tl.GroupClient(forward.address, secret=SECRET, timeout=0.5)


def test_the_secret_may_be_in_a_file(server, join, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "secret").write_text(SECRET + "\n")
    assert main(["status", server.address]) == 1 and "needs a secret" in capsys.readouterr().err
    assert main(["status", server.address, "--secret-file", str(path)]) == 0
    monkeypatch.setenv("TENSORLINK_SECRET_FILE", str(path))
    assert join("a").members() == ["a"]


@pytest.mark.parametrize(("name", "kind"), [("absent", FileNotFoundError), (".", IsADirectoryError)])
def test_a_secret_file_that_cannot_be_read_is_named(server, tmp_path, monkeypatch, name, kind):
    monkeypatch.setenv("TENSORLINK_SECRET_FILE", str(tmp_path / name))
    with pytest.raises(kind, match="cannot read the secret file") as raised:
        tl.GroupClient(server.address)
    assert str(tmp_path / name) in str(raised.value)


def test_a_server_without_a_secret_stays_on_loopback():
    with pytest.raises(ValueError, match="without a secret"):
        tl.GroupServer("0.0.0.0:0")


def is_answered(address, options, message):
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        for option, value in {zmq.LINGER: 0, **options}.items():
            dealer.set(option, value)
        with dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ended:
            dealer.connect(f"tcp://{address}")
            dealer.send(pack(message))
            readable, _, _ = zmq.select([dealer, ended], [], [], 20)
            dealer.disable_monitor()
            assert readable
            return dealer in readable


def test_the_servers_public_key_is_not_enough(server):
    options = Secret(SECRET.encode()).dialling()
    assert is_answered(server.address, options, ("status", VERSION))
    public, private = zmq.curve_keypair()
    stranger = options | {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: private}
    assert not is_answered(server.address, stranger, ("status", VERSION))


def test_a_peer_admits_only_holders_of_its_ticket_and_no_replay(join):
    info = connector(join(secret=SECRET)).info

    def hello(member, ticket=info.ticket):
        greeting = Hello(info._replace(id=member), 1, member, True, None)
        return "hello", VERSION, b"challenge", seal_greeting(ticket, b"challenge", b"hello", greeting)

    assert not is_answered(info.address, {}, hello(b"visitor"))
    assert not is_answered(info.address, OneTimePassword(b"guess").dialling(), hello(b"visitor"))
    assert not is_answered(info.address, OneTimePassword(info.ticket).dialling(), hello(b"visitor", b"guess"))
    recorded = OneTimePassword(info.ticket).dialling()
    assert is_answered(info.address, recorded, hello(b"visitor"))
    assert not is_answered(info.address, recorded, hello(b"other"))
    assert not is_answered(info.address, OneTimePassword(info.ticket).dialling(), hello(b"visitor"))


def test_the_unix_socket_admits_only_the_token_and_the_same_user(monkeypatch):
    listener = meeting.UnixListener(nonce := os.urandom(16))
    with socket.socket(socket.AF_UNIX) as silent, closing(meeting.visit(nonce, b"wrong")):
        silent.connect(listener._socket.getsockname())
        assert listener.admit(b"token") is None
    with (
        closing(meeting.visit(nonce, b"wrong")),
        closing(meeting.visit(nonce, b"token")) as member,
        closing(listener.admit(b"token")) as admitted,
    ):
        member._write(b"!")
        assert admitted._read_into(memoryview(received := bytearray(1))) == 1
        assert received == b"!"
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(OSError, match="different users"):
        meeting.visit(nonce, b"token")
    listener.close()


@pytest.mark.parametrize("encrypting", [(), ("a",), ("b",), ("a", "b")], ids=str)
def test_either_ends_encrypt_hides_the_payload(server, join, encrypting):
    ports = {"a": free_port(), "b": free_port()}
    with Proxy(ports["a"]) as to_a, Proxy(ports["b"]) as to_b, Proxy(int(server.address.split(":")[1])) as to_server:
        a, b = (
            join(name, to_server.address, secret=SECRET, transport="zmq", encrypt=name in encrypting, **where)
            for name, proxy in [("a", to_a), ("b", to_b)]
            for where in [{"bind": f"127.0.0.1:{ports[name]}", "advertise": proxy.address}]
        )
        a.send("private key name", b"confidential" * 10_000)
        assert b.recv("private key name") == b"confidential" * 10_000
        seen = to_a.recorded + to_b.recorded
        assert len(seen) > 120_000 and (b"confidential" in seen) == (not encrypting)
        assert b"private key name" not in to_server.recorded
        assert not any(connector(client).info.ticket in seen for client in (a, b))
