"""Every launcher makes one job."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline import Stage, split

from ..support.helpers import in_background
from .launching import SPLIT_SCRIPT, by_hand, by_open_mpi, by_srun, by_torchrun
from .processes import LIMIT

PMIX = {"PMIX_RANK": 1, "PMIX_NAMESPACE": "job"}
STAGES = ["[rank 0 of 2 is stage 0 of 2]", "[rank 1 of 2 is stage 1 of 2]"]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, (0, 1)),
        (by_srun(2, 3), (2, 3)),
        (by_srun(2, 3) | by_open_mpi(3, 4), (3, 4)),
        (by_srun(0, 1) | {"PMI_RANK": 3, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 4}, (3, 4)),
        (by_srun(2, 3) | by_open_mpi(3, 4) | by_hand(4, 5), (4, 5)),
        (by_srun(2, 3) | by_open_mpi(3, 4) | by_torchrun(0, 1), (0, 1)),
        (by_srun(1, 3) | PMIX, (1, 3)),
        (PMIX | {"WORLD_SIZE": 2}, (1, 2)),
        ({"PMIX_RANK": 0, "PMIX_NAMESPACE": "singleton.host.1"}, (0, 1)),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4}, (0, 1)),  # a batch script
        ({"RANK": 1, "WORLD_SIZE": 2}, (1, 2)),
    ],
)
def test_the_innermost_launcher_gives_the_place(launch, join, variables, place):
    launch(variables)
    client = join()
    stage = split(nn.Sequential(*(nn.Linear(2, 2) for _ in range(5))), client)
    assert (client.rank, client.world_size) == (stage.index, stage.num_stages) == place


def test_a_step_of_one_task_is_no_job(launch):
    launch(by_srun(0, 1))
    with tl.GroupClient() as client:
        assert not client.name.startswith("rank")


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "a launcher that sets RANK.* set MASTER_ADDR"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 1}, "mpiexec.* set MASTER_ADDR"),
        (PMIX, "mpiexec.* set WORLD_SIZE"),
        (by_hand(2, 2), "RANK='2' and WORLD_SIZE='2'"),
        (by_hand("first", 2), "RANK='first'"),
    ],
)
def test_a_rank_that_cannot_find_its_job_does_not_go_on_alone(launch, variables, complaint):
    launch(variables)
    with pytest.raises(tl.TensorlinkError, match=complaint):
        tl.GroupClient()


def test_a_rank_0_that_was_told_localhost_hears_that_other_hosts_cannot_reach_it(launch):
    launch(by_hand(0, 2))
    with tl.GroupClient() as client, pytest.raises(tl.LinkTimeout, match="set MASTER_ADDR, on rank 0 too"):
        client.recv("k", timeout=0)


def test_jobs_on_one_host_have_a_server_each(launch):
    launch(by_srun(0, 2, step=0))
    with tl.GroupClient(name="a") as first:
        launch(by_srun(1, 2, step=1))
        with tl.GroupClient(name="b") as second:
            assert (first.members(), second.members()) == (["a"], ["b"])


@pytest.mark.parametrize("launcher", [by_torchrun, by_hand, by_srun, by_open_mpi])
def test_jobs_that_share_a_server_meet_only_under_a_name(launch, join, launcher):
    def client(job, rank):
        launch(launcher(rank, 2, job))
        return join()

    def forward(first, last, value):
        running = in_background(first.forward, [torch.tensor(value)])
        (result,) = last.forward()
        running.result()
        return result.item()

    clients = {(job, rank): client(job, rank) for job in (1, 2) for rank in (0, 1)}
    stages = {place: Stage(nn.Identity(), each, each.rank, 2) for place, each in clients.items()}
    assert [forward(stages[job, 0], stages[job, 1], job) for job in (1, 2)] == [1, 2]
    named = [Stage(nn.Identity(), clients[rank + 1, rank], rank, 2, name="pipeline") for rank in (0, 1)]
    assert forward(*named, 3) == 3
    clients[1, 0].send("plain", 4)
    assert clients[2, 0].recv("plain") == 4


def test_a_stage_whose_neighbour_is_in_another_job_is_told_the_cure(launch, join):
    launch(by_torchrun(0, 1))
    with pytest.raises(tl.LinkTimeout, match="pass each of them the same name="):
        Stage(nn.Identity(), join(timeout=0), 1, 2).forward()


@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
def test_split_needs_no_arguments_under_mpiexec(start):
    mpiexec = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)  # Hydra listens on every interface
    if mpiexec is None:
        pytest.skip("MPICH is not installed")
    wrapper = ["sh", "-c", '"$@"; exit $?', "sh"]  # so that the ranks have different parents
    output = start(mpiexec, "-n", 2, *wrapper, sys.executable, "-c", SPLIT_SCRIPT).finish()
    assert all(line in output for line in STAGES)


@pytest.mark.slow
@pytest.mark.timeout(2 * LIMIT)
@pytest.mark.parametrize("shares_home", [True, False])
def test_split_needs_no_arguments_across_nodes(network, tmp_path, shares_home):
    ranks = []
    for rank, host in enumerate(network.hosts("node0", "node1", own_ip="127.0.1.1")):
        variables = {name: str(value) for name, value in by_srun(rank, 2, nodes=2).items()}
        variables["TENSORLINK_HOME"] = str(tmp_path / ("home" if shares_home else f"home{rank}"))
        if not shares_home:
            variables |= {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "TENSORLINK_SECRET": "ours"}
        ranks.append(host.start(sys.executable, "-c", SPLIT_SCRIPT, variables=variables))
    for rank, line in zip(ranks, STAGES, strict=True):
        assert line in rank.finish()
