"""The server of a torchrun job. The first rank that needs it starts it, and tells the others through the job's store.

The store outlives restarts, and the nodes do not agree on the number of an attempt. So an announcement is
believed for as long as its server answers, and is then replaced by compare-and-set.
"""

import contextlib
import json
import logging
import os
import secrets
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import torch.distributed as dist

from tensorlink_server.sidecar import Sidecar
from tensorlink_server.wire.addresses import Address, from_sockaddr
from tensorlink_server.wire.auth import Curve
from tensorlink_server.wire.dialling import fetch_status

from .._base.errors import LinkTimeout, TensorlinkError, log

if TYPE_CHECKING:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

_CLAIM_PREFIX = b"starting "
_CLAIM_SECONDS = 15.0  # a rank that takes longer to start a server is taken for dead
_ANSWER_SECONDS = 15.0  # generous, because replacing a server that is only slow would split the job
_STORE_TIMEOUT = timedelta(seconds=60)
_CONNECT_SECONDS = 5.0
_RETRY_SECONDS = 0.05


@dataclass(frozen=True)
class TorchrunJob:
    """What torchrun tells a worker."""

    run_id: str
    rank: int
    node: int
    nodes: int
    restarts: int  # of this node
    store: Address
    agent_has_store: bool

    @classmethod
    def current(cls) -> Self | None:
        env = os.environ
        try:
            return cls(
                run_id=env["TORCHELASTIC_RUN_ID"],
                rank=int(env["RANK"]),
                node=int(env["GROUP_RANK"]),
                nodes=int(env["GROUP_WORLD_SIZE"]),
                restarts=int(env["TORCHELASTIC_RESTART_COUNT"]),
                store=Address(env["MASTER_ADDR"].strip("[]"), int(env["MASTER_PORT"])),
                agent_has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
            )
        except KeyError:
            return None

    @property
    def store_key(self) -> str:
        """A job that grows beyond one node must not find the server that listens on loopback."""
        return f"tensorlink/{self.run_id}/{'loopback' if self.nodes == 1 else 'network'}"


_announcements: dict[TorchrunJob, bytes] = {}  # remembered, because the store may end before this rank does
_hosted_stores: dict[TorchrunJob, "TCPStore"] = {}


def find_job_server(job: TorchrunJob, own_secret: bytes | None, timeout: float) -> tuple[Address, bytes | None]:
    """The server's address and secret. A secret of the user's own is used, and kept out of the store."""
    if job in _announcements and (found := _try_server(job, _announcements[job], own_secret)):
        return found
    _host_store_if_ours(job)
    with _reach_store(job, timeout) as lifeline:
        try:
            store = _open_store(job, host=False)
            return _agree_on_server(job, store, lifeline, own_secret)
        except dist.DistError as error:
            raise TensorlinkError(f"lost torchrun's store at {job.store}: {error}") from error


def _host_store_if_ours(job: TorchrunJob) -> None:
    """Where the agent shares no store, rank 0 holds one, which `init_process_group` can share."""
    if job.rank == 0 and not job.agent_has_store and job not in _hosted_stores:
        with contextlib.suppress(dist.DistNetworkError):  # another process of this rank has the port
            _hosted_stores[job] = _open_store(job, host=True)


def _open_store(job: TorchrunJob, host: bool) -> "TCPStore":
    from torch.distributed import TCPStore  # type: ignore[attr-defined]  # some builds lack it, and torchrun too

    return TCPStore(*job.store, is_master=host, timeout=_STORE_TIMEOUT, wait_for_workers=False, multi_tenant=host)


def _reach_store(job: TorchrunJob, timeout: float) -> socket.socket:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection(job.store, _CONNECT_SECONDS)
        except OSError as error:
            if time.monotonic() >= deadline:
                raise LinkTimeout(
                    f"rank {job.rank} timed out after {timeout:g} s waiting for torchrun's store at {job.store} "
                    f"(MASTER_ADDR and MASTER_PORT): {error}"
                ) from None
        time.sleep(_RETRY_SECONDS)


def _agree_on_server(
    job: TorchrunJob, store: "TCPStore", lifeline: socket.socket, own_secret: bytes | None
) -> tuple[Address, bytes | None]:
    def swap(old: bytes, new: bytes) -> bytes:
        return store.compare_set(job.store_key, old.decode(), new.decode())

    claim = _CLAIM_PREFIX + secrets.token_hex(8).encode()
    entry = swap(b"", claim)
    while True:
        if entry == claim:
            bind, host = _placement(job, lifeline)
            secret = own_secret or secrets.token_hex(32).encode()
            with Sidecar(bind, secret, lifeline) as server:
                shared = None if own_secret else secret.decode()
                announcement = json.dumps({"host": host, "port": server.address.port, "secret": shared}).encode()
                if (entry := swap(claim, announcement)) == announcement:
                    server.keep()
                    log.info("rank %d started the job's server at %s", job.rank, server.address)
                    _announcements[job] = entry
                    return Address(host or job.store.host, server.address.port), secret
        elif entry.startswith(_CLAIM_PREFIX):
            deadline = time.monotonic() + _CLAIM_SECONDS
            while store.get(job.store_key) == entry and time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
            entry = swap(entry, claim)
        elif found := _try_server(job, entry, own_secret):
            _announcements[job] = entry
            return found
        else:
            entry = swap(entry, claim)


def _placement(job: TorchrunJob, lifeline: socket.socket) -> tuple[Address, str | None]:
    """Where to listen, and the host to announce. None stands for the store's host, by each rank's name for it."""
    if job.nodes == 1:
        return Address("127.0.0.1", 0), "127.0.0.1"
    interface = from_sockaddr(lifeline.getsockname())._replace(port=0)
    if job.node == 0 or interface.is_loopback:
        # The store's own node cannot tell how others reach it: its name may resolve to 127.0.1.1 here.
        return Address("::" if socket.has_dualstack_ipv6() else "0.0.0.0", 0), None
    return interface, interface.host


def _try_server(job: TorchrunJob, announcement: bytes, own_secret: bytes | None) -> tuple[Address, bytes | None] | None:
    fields = json.loads(announcement)
    address = Address(fields["host"] or job.store.host, fields["port"])
    shared = None if own_secret or not fields["secret"] else fields["secret"].encode()
    secret = own_secret or shared
    try:
        fetch_status(address, Curve.from_secret(secret) if secret else None, _ANSWER_SECONDS)
    except ConnectionError:
        log.log(
            logging.INFO if job.restarts else logging.WARNING,
            "rank %d gets no answer from the job's server at %s, and looks for a newer one or starts one. "
            "Unless the job has just restarted, let the nodes reach each other's ports through the firewall",
            job.rank,
            address,
        )
        return None
    except PermissionError:
        if shared:
            return None  # some other server has the port by now
        # The ranks were given different secrets, and joining will say so.
    return address, secret
