"""What the launcher of this process has put in its environment."""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tensorlink_server.wire.addresses import Address

from ..._base.errors import TensorlinkError

TORCHRUN = "torchrun"

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MPI_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
# Open MPI 4 has only 16 bits of chance in its namespace, so its random key counts too.
_MPI_IDS = ("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports", "PMI_JOBID", "I_MPI_HYDRA_UUID", "PALS_APID")
_SLURM_IDS = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Job:
    launcher: str
    rank: int
    size: int
    id: str | None  # the same on all its ranks, and on no other running job's. None if the launcher gives none
    is_on_one_host: bool
    master: Address | None  # MASTER_ADDR and MASTER_PORT, where torch keeps its store

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}, started by {self.launcher},"


def current_job() -> Job | None:
    """The innermost launcher counts: torchrun may run under mpiexec, and mpiexec under Slurm."""
    by_hand = _from_torch_variables()
    if by_hand is not None and by_hand.master is not None:
        return by_hand
    step = _from_slurm()
    job = _from_mpi(step) or step
    if job is not None and job.size > 1:
        return job
    return by_hand or (None if job is step else job)  # a step of one task is how people get a shell


def _from_torch_variables() -> Job | None:
    master = _master()
    if not _get("RANK") or not (_get("WORLD_SIZE") or master):
        return None
    run_id = _get("TORCHELASTIC_RUN_ID")
    launcher = TORCHRUN if run_id else "a launcher that sets RANK"
    rank, size = _place(launcher, "RANK", "WORLD_SIZE")
    if master is None:
        return Job(launcher, rank, size, None, False, None)
    if run_id:
        is_on_one_host = _get("GROUP_WORLD_SIZE") == "1"
    else:
        is_on_one_host = master.is_loopback or size == 1 or _get("LOCAL_WORLD_SIZE") == str(size)
    job_id = _digest([run_id, str(master)], is_on_one_host or master.is_loopback)
    return Job(launcher, rank, size, job_id, is_on_one_host, master)


def _from_mpi(step: Job | None) -> Job | None:
    rank_variable = next(filter(_get, _MPI_RANKS), None)
    if rank_variable is None or _get("PMIX_NAMESPACE").startswith("singleton"):  # which nobody has launched
        return None
    size_variable, local_size = next(filter(_get, _MPI_SIZES), None), _get(*_MPI_LOCAL_SIZES)
    if step and not local_size and _get(rank_variable) == str(step.rank) and _get(*_MPI_SIZES) in ("", str(step.size)):
        return step  # srun --mpi=... has set them
    rank, size = _place("mpiexec", rank_variable, size_variable or "WORLD_SIZE")  # PMIx has no variable for it
    is_on_one_host = size == 1 or local_size == str(size)
    marks = list(filter(None, map(_get, _MPI_IDS))) or _hydra_marks()
    if not marks and (is_on_one_host or not local_size):
        marks = [this_host(), str(_launcher_process(rank_variable))]
    job_id = _digest(marks, is_on_one_host) if marks else None
    return Job("mpiexec", rank, size, job_id, is_on_one_host, _master_beyond_loopback())


def _from_slurm() -> Job | None:
    if not _get("SLURM_PROCID") or not _get("SLURM_STEP_NUM_TASKS"):  # a batch script has only the first
        return None
    launcher = "Slurm's srun"
    rank, size = _place(launcher, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    is_on_one_host = _get("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == "1"
    job_id = _digest(list(map(_get, _SLURM_IDS)), is_on_one_host)
    return Job(launcher, rank, size, job_id, is_on_one_host, _master_beyond_loopback())


def _hydra_marks() -> list[str]:
    """MPICH names its job in no variable. But its proxy, our ancestor, was told where mpiexec listens."""
    with contextlib.suppress(OSError, ValueError):
        for pid in _ancestors():
            words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            if words[0].endswith("hydra_pmi_proxy"):
                return [words[words.index(option) + 1] for option in ("--control-port", "--pgid")]
    return []


def _launcher_process(rank_variable: str) -> int:
    """The nearest ancestor that has no rank. A rank may be a script that has started this process."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        for pid in _ancestors():
            if f"\0{rank_variable}=".encode() not in b"\0" + Path(f"/proc/{pid}/environ").read_bytes():
                break
    return pid


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid:
        yield pid
        pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _place(launcher: str, rank_variable: str, size_variable: str) -> tuple[int, int]:
    rank, size = _get(rank_variable), _get(size_variable)
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise TensorlinkError(
            f"this process was started by {launcher}, with {rank_variable}={rank!r} and {size_variable}={size!r}: "
            f"set {size_variable} to the number of processes, and {rank_variable} to a number below that"
        )
    return int(rank), int(size)


def _master() -> Address | None:
    host, port = _get("MASTER_ADDR").strip("[]").lower(), _get("MASTER_PORT")
    return Address(host, int(port)) if host and port.isdecimal() and int(port) < 65536 else None


def _master_beyond_loopback() -> Address | None:
    master = _master()
    return None if master is None or master.is_loopback else master


def _digest(marks: list[str], is_local: bool) -> str:
    marks = [*marks, this_host()] if is_local else marks
    return hashlib.sha256(os.fsencode("\0".join(marks))).hexdigest()[:12]


def this_host() -> str:
    """Containers may have the same name, and a loopback each."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _get(*variables: str) -> str:
    """The first that is set."""
    return next(filter(None, (os.environ.get(variable, "").strip() for variable in variables)), "")
