"""Which server a client joins, and under which name."""

import itertools
import os
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from tensorlink_server import GroupServer
from tensorlink_server.wire.addresses import ADDRESS_VARIABLE, Address, parse_address

from .torchrun import TorchrunJob, find_job_server

_client_numbers = itertools.count()


@dataclass(frozen=True)
class Rendezvous:
    address: Address
    secret: bytes | None = field(repr=False)
    release: Callable[[], None] = lambda: None  # called once, when the client has closed


class _EmbeddedServer:
    """One server for the clients of this process, which lives as long as any of them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer or a signal handler may close a client in the middle
        self._server: GroupServer | None = None
        self._clients = 0

    def acquire(self, secret: bytes | None) -> Rendezvous:
        with self._lock:
            self._clients += 1  # first, so that such a close does not end the server
            try:
                self._server = self._server or GroupServer(secret=secret)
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


def default_name() -> str:
    job, number = TorchrunJob.current(), next(_client_numbers)
    process = f"{socket.gethostname()}:{os.getpid()}" if job is None else f"rank{job.rank}"
    return f"{process}#{number}" if number else process


def find_server(address: str | None, secret: bytes | None, timeout: float) -> Rendezvous:
    if address is None:
        address = os.environ.get(ADDRESS_VARIABLE, "").strip() or None
    if address is None:
        if job := TorchrunJob.current():
            return Rendezvous(*find_job_server(job, secret, timeout))
        return _embedded.setdefault(os.getpid(), _EmbeddedServer()).acquire(secret)
    parsed = parse_address(address)
    if not parsed.port:
        raise ValueError(f"{address!r} has port 0; use the port that the server reports in its address")
    return Rendezvous(parsed, secret)
