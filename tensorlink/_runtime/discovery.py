"""Which server a client joins, and under which name."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tensorlink_server import GroupServer
from tensorlink_server.wire.addresses import ADDRESS_VARIABLE, Address, parse_address
from tensorlink_server.wire.auth import Secret

from .._base.settings import Settings
from .jobs.launchers import Job
from .jobs.meeting import advice_when_alone, find_job_server

_client_numbers = itertools.count()


@dataclass(frozen=True)
class Rendezvous:
    address: Address
    secret: Secret
    release: Callable[[], None] = lambda: None  # called once, when the client has closed
    scope: str | None = None  # the job's id, if other jobs may use this server too
    advice_when_alone: str | None = None


class _EmbeddedServer:
    """One server for the clients of this process, which lives as long as any of them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer or a signal handler may close a client in the middle
        self._server: GroupServer | None = None
        self._clients = 0

    def acquire(self, secret: Secret) -> Rendezvous:
        with self._lock:
            self._clients += 1  # first, so that such a close does not end the server
            try:
                self._server = self._server or GroupServer(secret=secret.value)
                return Rendezvous(parse_address(self._server.address), secret, self._release)
            except BaseException:
                self._release()
                raise

    def _release(self) -> None:
        with self._lock:
            self._clients -= 1
            if not self._clients and self._server is not None:
                server, self._server = self._server, None
                server.close()


_embedded: dict[int, _EmbeddedServer] = {}  # by process id, because a forked child needs its own


def default_name(job: Job | None) -> str:
    number = next(_client_numbers)
    process = f"{socket.gethostname()}:{os.getpid()}" if job is None else f"rank{job.rank}"
    return f"{process}#{number}" if number else process


def find_server(address: str | None, job: Job | None, given_secret: bytes | None, settings: Settings) -> Rendezvous:
    if address is None:
        address = os.environ.get(ADDRESS_VARIABLE, "").strip() or None
    if address is not None:
        parsed = parse_address(address)
        if not parsed.port:
            raise ValueError(f"{address!r} has port 0; use the port that the server reports in its address")
        secret = Secret(given_secret, must_encrypt=bool(settings.encrypt))
        return Rendezvous(parsed, secret, scope=None if job is None else job.id)
    if job is None or (job.id is None and job.size == 1):
        return _embedded.setdefault(os.getpid(), _EmbeddedServer()).acquire(Secret(given_secret))
    secret = Secret(given_secret, str(job))
    hold = find_job_server(job, secret.value, settings.timeout)
    advice = advice_when_alone(job) if job.size > 1 else None
    return Rendezvous(hold.address, secret, hold.release, advice_when_alone=advice)
