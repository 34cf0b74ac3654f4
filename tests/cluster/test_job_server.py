"""The agreement on a server, with this process as the ranks of a job."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

import tensorlink as tl
from tensorlink._runtime.jobs import boards, meeting
from tensorlink._runtime.jobs.launchers import current_job

from ..support.helpers import eventually
from .launching import by_hand, by_srun, by_torchrun
from .processes import servers


class Agent:
    """Holds the store, as torchrun does."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.store = TCPStore("127.0.0.1", self.port, is_master=True, master_listen_fd=listener.detach())

    def end(self):
        self.store = None


@pytest.fixture(scope="module", autouse=True)
def _first_store():
    """The first store in a process opens a pipe that stays, and no test should be blamed for it."""
    Agent().end()


@pytest.fixture(autouse=True)
def _apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORLINK_HOME", str(tmp_path))
    monkeypatch.setattr(meeting, "_posts", {})
    monkeypatch.setattr(boards, "everywhere", lambda: "127.0.0.1")
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")


@pytest.fixture
def agent(launch):
    agent = Agent()
    launch(by_torchrun(1, 2, agent.port, nodes=2))
    yield agent
    agent.end()


@pytest.fixture(params=["store", "folder"])
def board(request, launch):
    """Opens the board of a job in which this process is rank 1."""
    if request.param == "store":
        request.getfixturevalue("agent")
    else:
        launch(by_hand(1, 2))
    return lambda: boards.open_board(current_job())


def port_of(client):
    return int(repr(client).split("'")[1].rpartition(":")[2])


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def post(board, *fields):
    opened = board()
    assert opened.replace(opened.read(), json.dumps(fields)) == json.dumps(fields)


def test_clients_that_start_together_agree_and_their_server_ends_with_them(board):
    with ThreadPoolExecutor(3) as pool:
        clients = list(pool.map(lambda _: tl.GroupClient(), range(3)))
    assert len(clients[0].members()) == 3
    port = port_of(clients[0])
    for client in clients:
        client.close()
    eventually(lambda: not is_listening(port))


def test_a_rank_that_has_fallen_behind_cannot_replace_a_newer_post(board):
    slow = board()
    seen = slow.read()
    for number in range(3):
        post(board, number)
    assert slow.replace(seen, "late") == board().read() == "[2]"


def test_nothing_that_is_posted_admits_anybody(board, tmp_path):
    with tl.GroupClient(name="rank") as client:
        posted, secret = board().read(), (tmp_path / "secret").read_text().strip()
        assert secret not in posted
        with pytest.raises(tl.AuthError):
            tl.GroupClient(f"127.0.0.1:{port_of(client)}", secret=json.loads(posted)[-1])
        with tl.GroupClient(f"127.0.0.1:{port_of(client)}", secret=secret, name="visitor"):
            assert sorted(client.members()) == ["rank", "visitor"]


def test_ranks_with_different_secrets_are_told_the_cure(agent, monkeypatch, tmp_path):
    with tl.GroupClient():
        monkeypatch.setenv("TENSORLINK_HOME", str(tmp_path / "other node"))
        with pytest.raises(tl.AuthError, match=r"torchrun.* share no home folder: set TENSORLINK_SECRET"):
            tl.GroupClient()


def test_the_server_outlasts_the_store_while_it_has_members(agent):
    with tl.GroupClient() as first:
        agent.end()
        eventually(lambda: not is_listening(agent.port))
        with tl.GroupClient(timeout=5) as second:
            first.send("new", 7)
            assert second.recv("new") == 7


def test_a_new_rank_0_finds_the_others_although_the_store_has_ended_with_the_old(agent, launch):
    with tl.GroupClient(name="survivor"):
        launch(by_torchrun(0, 2, agent.port, nodes=2))
        tl.GroupClient().close()
        assert agent.store.delete_key("tensorlink/none")
        meeting._posts.clear()
        with tl.GroupClient(name="new") as new:
            assert new.members() == ["survivor", "new"]


def test_a_server_that_was_killed_is_replaced(board, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with tl.GroupClient() as orphan:
        port = port_of(orphan)
        (server,) = servers(tmp_path)
        server.kill()
        eventually(lambda: not is_listening(port))
    with tl.GroupClient(name="next") as client:
        assert client.members() == ["next"]


def test_the_signals_that_warn_a_whole_job_spare_its_server(launch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    launch(by_srun(0, 2))
    with tl.GroupClient(name="saving", timeout=5) as client:
        (server,) = servers(tmp_path)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            server.send_signal(number)
        assert client.members() == ["saving"]
    eventually(lambda: not servers(tmp_path))


def test_a_post_whose_ports_have_passed_to_another_job_is_replaced(launch):
    launch(by_hand(0, 2, port=1))
    with tl.GroupClient() as other:
        *whereabouts, _ = json.loads(boards.open_board(current_job()).read())
        launch(by_hand(0, 2, port=2))
        post(lambda: boards.open_board(current_job()), *whereabouts, "an older token")
        with tl.GroupClient() as client:
            assert port_of(client) != port_of(other)


def test_under_torchrun_a_silent_server_is_replaced_with_a_warning(agent, caplog, monkeypatch):
    monkeypatch.setattr(meeting, "_ANSWER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        post(lambda: boards.open_board(current_job()), None, port, port, "token")
        tl.GroupClient().close()
    assert f"no answer from the job's server at 127.0.0.1:{port}" in caplog.text
    assert "firewall" in caplog.text


def test_under_other_launchers_a_silent_server_is_an_error(launch, monkeypatch):
    monkeypatch.setattr(meeting, "_ANSWER_SECONDS", 0.1)
    launch(by_srun(0, 2, nodes=2))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        post(lambda: boards.open_board(current_job()), "127.0.0.1", port, port, "token")
        with pytest.raises(tl.LinkTimeout, match=r"srun.* firewall"):
            tl.GroupClient(timeout=0)


def test_a_missing_store_times_out_with_its_address(launch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        launch(by_torchrun(1, 2, port, nodes=2))
        with pytest.raises(tl.LinkTimeout, match=rf"torchrun.* store at 127\.0\.0\.1:{port}.* Set MASTER_ADDR"):
            tl.GroupClient(timeout=0.2)


def test_nodes_that_share_no_folder_are_told_the_cure(launch, monkeypatch, tmp_path):
    launch(by_srun(0, 2, nodes=2))
    with tl.GroupClient() as first:
        with pytest.raises(tl.LinkTimeout, match=r"rank 0 of 2, started by Slurm's srun.* set TENSORLINK_HOME"):
            first.recv("k", timeout=0)
        launch(by_srun(1, 2, nodes=2) | {"TENSORLINK_HOME": tmp_path / "other node"})
        with pytest.raises(tl.LinkTimeout, match=r"rank 1 of 2, started by Slurm's srun.* set TENSORLINK_HOME"):
            tl.GroupClient(timeout=0.1)
        monkeypatch.setenv("TENSORLINK_HOME", str(tmp_path))
        with tl.GroupClient() as second:
            assert len(second.members()) == 2


def test_a_rank_that_waits_long_for_rank_0_says_so_once(launch, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "WARN_AFTER", 0)
    launch(by_srun(1, 2, nodes=2))
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(tl.GroupClient, timeout=20)
        eventually(lambda: caplog.records)
        launch(by_srun(0, 2, nodes=2))
        with tl.GroupClient() as first, joining.result():
            assert len(first.members()) == 2
    assert caplog.text.count("for rank 0 to make its first client") == 1


def test_only_the_last_post_of_recent_jobs_is_kept(launch, tmp_path):
    launch(by_hand(0, 2))
    (tmp_path / "jobs").mkdir()
    for name in ("old.0", "recent.0"):
        (tmp_path / "jobs" / name).symlink_to("post")
    os.utime(tmp_path / "jobs/old.0", (0, 0), follow_symlinks=False)
    for number in range(3):
        post(lambda: boards.open_board(current_job()), number)
    assert set(os.listdir(tmp_path / "jobs")) == {"recent.0", f"{current_job().id}.2"}


def test_a_given_address_comes_before_the_launcher(agent, server, monkeypatch):
    monkeypatch.setenv("TENSORLINK_ADDRESS", server.address)
    with tl.GroupClient() as client:
        assert server.address in repr(client)
        assert client.name.startswith("rank1")
    assert not boards.open_board(current_job()).read()
