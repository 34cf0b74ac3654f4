import re
import sys
from pathlib import Path

import psutil
import pytest

import tensorlink as tl

from ..support.helpers import eventually
from .processes import LIMIT, TORCHRUN, listening, run, servers

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]

RANKS = Path(__file__).with_name("ranks.py")


def passed(folder):
    return len(list(folder.glob("passed*")))


@pytest.fixture
def one_node(start, tmp_path):
    def launch(scenario, *arguments, ranks=2, restarts=0, **variables):
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
        command = [*TORCHRUN, *options, RANKS, scenario, tmp_path, *arguments]
        return start(*command, cwd=tmp_path, variables=variables | {"GLOO_SOCKET_IFNAME": "lo"})

    yield launch
    eventually(lambda: not servers(tmp_path))


def test_ranks_share_one_private_server_on_loopback(one_node, tmp_path, monkeypatch):
    job = one_node("several_clients")
    eventually(lambda: len(list(tmp_path.glob("open*"))) == 2 or job.poll() is not None, LIMIT)
    assert job.poll() is None, job.output
    pids, addresses = zip(*(note.read_text().split() for note in tmp_path.glob("open*")), strict=True)
    (server,) = servers(tmp_path)
    (address,) = set(addresses)
    assert address in {f"127.0.0.1:{port}" for _, port in listening(server)}
    for process in (server, *(psutil.Process(int(pid)) for pid in pids)):
        assert {ip for ip, _ in listening(process)} == {"127.0.0.1"}
    monkeypatch.setenv("TENSORLINK_HOME", str(tmp_path / "stranger"))
    with pytest.raises(tl.AuthError, match="needs a secret"):
        tl.GroupClient(address, timeout=20)
    (tmp_path / "inspected").touch()
    assert "Warning" not in job.finish()
    assert passed(tmp_path) == 2


def test_the_command_in_the_warning_of_a_long_wait_shows_the_job(one_node, tmp_path):
    job = one_node("long_wait")
    command = eventually(lambda: re.search(r"run on \S+: (tensorlink status --pid .*)\n", job.output), LIMIT)[1]
    status = run(sys.executable, "-m", *command.split())
    assert re.search(r"rank0 .* a message on 'labels'", status)
    assert "rank1" in status
    (tmp_path / "inspected").touch()
    job.finish()
    assert passed(tmp_path) == 2


@pytest.mark.parametrize("first", ["client", "group"])
def test_beside_a_process_group(one_node, tmp_path, first):
    one_node("process_group", first).finish()
    assert passed(tmp_path) == 2


@pytest.mark.parametrize("first", ["client", "group"])
def test_beside_a_process_group_whose_store_is_in_rank_0(network, tmp_path, first):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "node0", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"}
    ranks = [
        host.start(sys.executable, RANKS, "process_group", tmp_path, first, variables=job | {"RANK": str(rank)})
        for rank, host in enumerate(network.hosts("node0", "node1"))
    ]
    for rank in ranks:
        rank.finish()
    assert passed(tmp_path) == 2


def test_new_keys_and_new_clients_work_after_the_hosting_rank_has_finished(one_node, tmp_path):
    one_node("host_finishes_first", ranks=4).finish()
    assert passed(tmp_path) == 4


def test_restarts_meet_again_and_see_nothing_old(one_node, tmp_path):
    one_node("restarts", restarts=2).finish()
    assert passed(tmp_path) == 2
    assert (tmp_path / "joined2").exists()


@pytest.mark.parametrize("hosting_node", [0, 1])
def test_two_nodes_whose_own_names_resolve_to_loopback(network, tmp_path, hosting_node):
    jobs = []
    for node, host in enumerate(network.hosts("node0", "node1", own_ip="127.0.1.1")):
        options = ["--nnodes=2", f"--node-rank={node}", "--master-addr=node0", f"--nproc-per-node={2 - node}"]
        jobs.append(host.start(*TORCHRUN, *options, RANKS, "two_nodes", tmp_path, hosting_node, cwd=tmp_path))
    for job in jobs:
        job.finish()
    assert passed(tmp_path) == 3
    eventually(lambda: not servers(tmp_path))


def test_two_nodes_that_disagree_on_the_number_of_restarts(network, tmp_path):
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node0", "--rdzv-id=job"]
    command = [*TORCHRUN, *options, RANKS, "uneven_restart", tmp_path]
    for job in [host.start(*command, cwd=tmp_path) for host in network.hosts("node0", "node1")]:
        job.finish()
    assert passed(tmp_path) == 2
    assert sorted(note.read_text() for note in tmp_path.glob("restarts-*")) == ["0", "1"]
    eventually(lambda: not servers(tmp_path))
