"""How ranks find each other: by any store, under any launcher, and on several hosts."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import tensorlink as tl

from ..cluster.conftest import namespaces_work, network, start  # noqa: F401
from ..cluster.launching import by_hand
from ..cluster.processes import LIMIT, TORCHRUN, run
from ..cluster.wiring import reset
from ..docs.pages import blocks
from ..support.proxy import free_port
from .ranks import PATIENCE, on_ranks

PROGRAM = Path(__file__).with_name("program.py")


def add_up(size, group=None):
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == size


def by_each_store(rank, port, folder, address):
    os.environ["RANK"] = "not what torch is told"
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    dist.init_process_group("tensorlink", f"tcp://127.0.0.1:{port}", PATIENCE, 2, rank)
    assert dist.get_backend() == dist.group.WORLD.name() == "tensorlink"
    for _ in range(2):  # torch gives both the same name
        add_up(2, group := dist.new_group(use_local_synchronization=True))
        dist.destroy_process_group(group)
    dist.destroy_process_group()

    os.environ["TENSORLINK_ADDRESS"] = address
    store = dist.FileStore(str(folder / "store"))
    for _ in range(2):  # the second finds the keys of the first
        dist.init_process_group("tensorlink", store=store, rank=rank, world_size=2, timeout=PATIENCE)
        add_up(2)
        assert repr(address) in repr(dist.group.WORLD._client)
        dist.destroy_process_group()

    dist.init_process_group("gloo", store=dist.PrefixStore("gloo", store), rank=rank, world_size=2)
    add_up(2, dist.new_group(backend="tensorlink"))
    if rank == 0:
        with pytest.raises(tl.LinkTimeout, match="rank 1 has not arrived"):
            dist.new_group(backend="tensorlink", timeout=timedelta(seconds=0.05))
    dist.barrier()


def test_ranks_meet_by_any_store_and_again(server, tmp_path):
    on_ranks(2, by_each_store, free_port(), tmp_path, server.address, backend=None)


def with_another_secret(rank, folder):
    os.environ["TENSORLINK_HOME"] = str(folder / f"home{rank}")
    with pytest.raises(tl.PeerLost if rank == 0 else tl.AuthError, match="set TENSORLINK_SECRET to the same"):
        dist.init_process_group("tensorlink", f"file://{folder}/store", PATIENCE, 2, rank)


def test_the_store_admits_no_rank_that_lacks_the_secret(tmp_path):
    on_ranks(2, with_another_secret, tmp_path, backend=None)


def as_in_the_manual(rank, port):
    os.environ.update({name: str(value) for name, value in by_hand(rank, 2, port).items()})
    (code,) = blocks("docs/distributed.md", "python")
    exec(code, {})


def test_the_example_of_the_manual():
    on_ranks(2, as_in_the_manual, free_port(), backend=None)


@pytest.mark.slow
def test_importing_needs_no_distributed_support():
    code = "import sys, torch.distributed as d; d.is_available = bool; del d.Backend; import tensorlink"
    run(sys.executable, "-c", code + "; assert 'tensorlink.distributed._group' not in sys.modules")


@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
def test_under_torchrun_beside_a_client(start):  # noqa: F811
    job = start(*TORCHRUN, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), PROGRAM)
    output = job.finish()
    assert "[rank 0 of 2 by shm]" in output and "[rank 1 of 2 by shm]" in output


@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
@pytest.mark.parametrize("method", ["tcp://head:29500", "file://{}/store"])
def test_on_two_hosts_whose_connections_are_reset(network, tmp_path, method):  # noqa: F811
    head, other = network.hosts("head", "other", own_ip="127.0.1.1")
    hosts = [head, other, other] if method.startswith("tcp") else [other, head]
    ranks = [
        host.start(sys.executable, PROGRAM, method.format(tmp_path), rank, len(hosts))
        for rank, host in enumerate(hosts)
    ]
    for each in ranks:
        each.expect("linked")
    for host in hosts:
        assert reset(host)
    for each in ranks:
        each.proceed()
    assert all("zmq]" in each.finish() for each in ranks)
