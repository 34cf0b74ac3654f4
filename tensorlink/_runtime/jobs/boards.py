"""Where the ranks of a job post their server's whereabouts. Nothing that is posted admits anybody."""

import contextlib
import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch.distributed as dist

from tensorlink_server.wire.addresses import Address, from_sockaddr
from tensorlink_server.wire.home import HOME_VARIABLE, private_folders

from ..._base.errors import TensorlinkError
from .launchers import Job

if TYPE_CHECKING:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

_KEPT_SECONDS = 30 * 24 * 3600
_STORE_TIMEOUT = timedelta(seconds=60)
_CONNECT_SECONDS = 5.0


class NotYet(Exception):
    """Another rank must act first. The text says what is missing, and what to do if it stays so."""


class Board(Protocol):
    def read(self) -> str:
        """The present post, or "" if there is none and this rank may make the first."""

    def replace(self, old: str, new: str) -> str:
        """Post `new`, unless another rank has replaced `old` since it was read. Returns the present post."""

    def placement(self) -> tuple[str, str | None]:
        """The host on which a server of this rank listens, and the one that others dial. None is MASTER_ADDR."""


def open_board(job: Job) -> Board:
    if job.master is not None and not job.is_on_one_host:
        return StoreBoard(job, job.master)
    return FolderBoard(job)


class FolderBoard:
    """A post is a symbolic link, which appears whole and only once, on NFS too. The highest number counts."""

    def __init__(self, job: Job) -> None:
        self._job, self._number = job, -1
        for home in private_folders(on_this_host=job.is_on_one_host):
            if os.access(home, os.W_OK):
                self._folder = home / "jobs"
                self._folder.mkdir(exist_ok=True)
                return
        raise TensorlinkError(f"{job} can write to no folder in which to meet the others: set {HOME_VARIABLE} to one")

    def read(self) -> str:
        while numbers := self._numbers():
            self._number = max(numbers)
            with contextlib.suppress(FileNotFoundError):  # it has just been replaced
                return os.readlink(self._path(self._number))
        # If any rank could begin, nodes that share no folder would each start a server, and never know.
        if self._job.rank and not self._job.is_on_one_host:
            raise NotYet(
                f"rank 0 to make its first client, which leaves word in {self._folder}. If the nodes do not share "
                f"that folder, set {HOME_VARIABLE} to one that they do. If they share none, set MASTER_ADDR to "
                "rank 0's host, MASTER_PORT to a free port, and TENSORLINK_SECRET to one random value"
            )
        return ""

    def replace(self, old: str, new: str) -> str:
        with contextlib.suppress(FileExistsError):
            os.symlink(new, self._path(self._number + 1))
        present = self.read()  # the number may have been free only because a higher one has taken its place
        if present == new:
            self._tidy()
        return present

    def placement(self) -> tuple[str, str | None]:
        return ("127.0.0.1", "127.0.0.1") if self._job.is_on_one_host else (everywhere(), socket.gethostname())

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._job.id}.{number}"

    def _numbers(self) -> list[int]:
        names = (name.partition(".") for name in os.listdir(self._folder))
        return [int(number) for job_id, _, number in names if job_id == self._job.id and number.isdecimal()]

    def _tidy(self) -> None:
        """A job's last post stays, since no rank knows that it is the last. Later jobs clear it away."""
        replaced = {self._path(number) for number in self._numbers() if number < self._number}
        for path in self._folder.iterdir():
            with contextlib.suppress(OSError):
                if path in replaced or path.lstat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()


_hosted_stores: dict[Address, "TCPStore"] = {}


class StoreBoard:
    """torch's store at MASTER_PORT, for which the nodes need share no folder."""

    def __init__(self, job: Job, master: Address) -> None:
        self._job, self._master = job, master
        self._key = f"tensorlink/{os.environ.get('TORCHELASTIC_RUN_ID', '')}"
        # Where torchrun holds no store, rank 0 does, in such a way that `init_process_group` can share it.
        if job.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" and master not in _hosted_stores:
            with contextlib.suppress(dist.DistNetworkError):  # another process of this rank has the port
                _hosted_stores[master] = _open_store(master, host=True)
        try:
            with socket.create_connection(master, _CONNECT_SECONDS) as probe:
                self._interface = from_sockaddr(probe.getsockname())
            self._store = _open_store(master, host=False)
        except (OSError, dist.DistError) as error:
            raise NotYet(
                f"the job's store at {master} ({error}). Set MASTER_ADDR and MASTER_PORT to where rank 0 can be "
                "reached, and let that rank make a client and run until the others have theirs"
            ) from None

    def read(self) -> str:
        return self.replace("", "")  # unlike `get`, it does not wait for a post

    def replace(self, old: str, new: str) -> str:
        try:
            return self._store.compare_set(self._key, old, new).decode()
        except dist.DistError as error:
            raise TensorlinkError(f"{self._job} lost the job's store at {self._master}: {error}") from error

    def placement(self) -> tuple[str, str | None]:
        if self._job.rank == 0 or os.environ.get("GROUP_RANK") == "0" or self._interface.is_loopback:
            # The store's own node cannot tell how others reach it: its name may resolve to 127.0.1.1 here.
            return everywhere(), None
        return self._interface.host, self._interface.host


def _open_store(master: Address, host: bool) -> "TCPStore":
    from torch.distributed import TCPStore  # type: ignore[attr-defined]  # some builds lack it

    return TCPStore(*master, is_master=host, timeout=_STORE_TIMEOUT, wait_for_workers=False, multi_tenant=host)


def everywhere() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
