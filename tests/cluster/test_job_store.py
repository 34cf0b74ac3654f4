"""The agreement on a server, with this process as a rank and a store of the test's own."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

import tensorlink as tl
from tensorlink._runtime import torchrun as _torchrun

from ..support.helpers import eventually

KEY = "tensorlink/job/loopback"


class Agent:
    """Holds the store, as torchrun does."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.store = TCPStore("127.0.0.1", self.port, is_master=True, master_listen_fd=listener.detach())

    def announcement(self):
        return json.loads(self.store.get(KEY))

    def end(self):
        self.store = None


@pytest.fixture(scope="module", autouse=True)
def _first_store():
    """The first store in a process opens a pipe that stays, and no test should be blamed for it."""
    Agent().end()


@pytest.fixture
def agent(monkeypatch):
    agent = Agent()
    variables = {"RANK": 1, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1"}
    variables |= {"MASTER_PORT": agent.port, "TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_RESTART_COUNT": 0}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(_torchrun, "_announcements", {})
    yield agent
    agent.end()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_clients_that_start_together_agree(agent):
    with ThreadPoolExecutor(4) as pool:
        clients = list(pool.map(lambda _: tl.GroupClient(), range(4)))
    assert len(clients[0].members()) == 4
    for client in clients:
        client.close()


def test_the_announced_secret_admits_a_client_and_is_never_used_twice(agent):
    with tl.GroupClient(name="rank") as client:
        first = agent.announcement()
        with tl.GroupClient(f"{first['host']}:{first['port']}", secret=first["secret"], name="visitor"):
            assert sorted(client.members()) == ["rank", "visitor"]
    agent.store.delete_key(KEY)
    _torchrun._announcements.clear()
    tl.GroupClient().close()
    assert agent.announcement()["secret"] != first["secret"]


def test_a_secret_of_the_users_stays_out_of_the_store(agent):
    with tl.GroupClient(secret="ours") as first, tl.GroupClient(secret="ours", encrypt=True):
        assert len(first.members()) == 2
        assert agent.announcement()["secret"] is None
        for secret, complaint in [("another", "different secret"), (None, "needs a secret")]:
            with pytest.raises(tl.AuthError, match=complaint):
                tl.GroupClient(secret=secret)


def test_the_server_outlasts_the_store_only_while_it_has_members(agent):
    with tl.GroupClient() as first:
        port = agent.announcement()["port"]
        agent.end()
        eventually(lambda: not is_listening(agent.port))
        with tl.GroupClient(timeout=5) as second:
            first.send("new", 7)
            assert second.recv("new") == 7
    eventually(lambda: not is_listening(port))


def test_a_rank_that_died_while_starting_the_server_is_replaced(agent, monkeypatch):
    monkeypatch.setattr(_torchrun, "_CLAIM_SECONDS", 0.2)
    agent.store.set(KEY, "starting 0123")
    with tl.GroupClient(name="survivor") as client:
        assert client.members() == ["survivor"]


def test_an_old_announcement_whose_port_has_passed_to_another_server_is_replaced(agent):
    with tl.GroupServer(secret="another job") as other:
        port = int(other.address.rpartition(":")[2])
        agent.store.set(KEY, json.dumps({"host": "127.0.0.1", "port": port, "secret": "old"}))
        tl.GroupClient().close()
        assert agent.announcement()["port"] != port


def test_a_server_that_does_not_answer_is_replaced_with_a_warning(agent, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        agent.store.set(KEY, json.dumps({"host": None, "port": port, "secret": "old"}))
        tl.GroupClient().close()
    assert f"no answer from the job's server at 127.0.0.1:{port}" in caplog.text
    assert "firewall" in caplog.text


def test_a_missing_store_times_out_with_its_address(agent, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        monkeypatch.setenv("MASTER_PORT", str(port))
        with pytest.raises(tl.LinkTimeout, match=rf"torchrun's store at 127\.0\.0\.1:{port}"):
            tl.GroupClient(timeout=0.2)


def test_a_given_address_comes_before_torchrun(agent, server, monkeypatch):
    monkeypatch.setenv("TENSORLINK_ADDRESS", server.address)
    with tl.GroupClient() as client:
        assert server.address in repr(client)
        assert client.name.startswith("rank1")
    assert not agent.store.check([KEY])
