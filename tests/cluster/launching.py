"""The variables that launchers set, and a script for their ranks."""

SPLIT_SCRIPT = """
import torch, tensorlink as tl
from tensorlink.pipeline import split

torch.manual_seed(0)
model, x = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4))), torch.randn(2, 4)
expected = model(x).sum()
with tl.GroupClient(timeout=60) as client:
    stage = split(model, client, loss_fn=lambda output, _: output.sum())
    loss = stage.step([x], [x]) if client.rank == 0 else stage.step()
    assert client.rank == 0 or torch.allclose(loss, expected)
    print(f"[rank {client.rank} of {client.world_size} is stage {stage.index} of {stage.num_stages}]")
"""


def by_hand(rank, size, port=29500):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def by_torchrun(rank, size, port=29500, nodes=1):
    own = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": True, "GROUP_WORLD_SIZE": nodes}
    return by_hand(rank, size, port) | own


def by_srun(rank, size, step=0, nodes=1):
    job = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_NODES": nodes}
    return job | {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size}


def by_open_mpi(rank, size, namespace="prterun-host-1@1"):
    place = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_SIZE": size}
    return place | {"PMIX_RANK": rank, "PMIX_NAMESPACE": namespace}
