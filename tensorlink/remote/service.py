"""`serve`, and the life of a service."""

import atexit
import contextlib
import copy
import math
import operator
import os
import threading
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

import torch

from .._base.errors import Aborted, KeyConflict, LinkTimeout, TensorlinkError, log
from .._base.settings import check_amount
from .._client import GroupClient
from .._torch import gpus_of
from .accumulators import Tenant
from .handlers import Handler
from .reading import read_handler
from .target import Target
from .turns import Threads

if TYPE_CHECKING:
    from .._calls.requests import Sender

_SWEEP_SECONDS = 0.25  # how soon the service notices that a caller, or its own client, has gone
_FINISHING_SECONDS = 5.0

_live: "WeakSet[Service]" = WeakSet()  # its threads keep a service alive
os.register_at_fork(after_in_child=_live.clear)


def serve(
    key: str,
    client: GroupClient,
    target: Any,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    methods: Iterable[str] = (),
    threads: int = 1,
) -> "Service":
    """Answer the calls of any number of `RemoteModule`s on `key`, in the background, until the service is closed.

    Args:
        key: this client claims it, as a receiver does.
        client: this process's client.
        target: a module, a function or any object.
        optimizer: with one, each caller's gradients are kept apart until its `step()`. Without, they go to `.grad`.
        methods: the names of the target's methods that are offered too.
        threads: how many calls may run at once.
    """
    if not isinstance(client, GroupClient):
        raise TypeError(f"serve() takes a key, a GroupClient and then the target, not {client!r:.80}")
    if operator.index(threads) < 1:
        raise ValueError(f"threads must be 1 or more, not {threads}")
    return Service(key, client, Target(target, methods, optimizer, threads), threads)


class Service:
    """A target that is being served. `serve` makes it, and it is a context manager."""

    __module__ = "tensorlink"

    def __init__(self, key: str, client: GroupClient, target: Target, threads: int) -> None:
        self.key = key
        self._target = target
        self._tenants: dict[Sender, Tenant] = {}
        self._next_sweep = 0.0
        self._ended = threading.Event()
        self._failure: Exception | None = None
        own = gpus_of(parameter for root in target.roots for parameter in root.parameters())
        with torch.cuda.device(own[0]) if own else contextlib.nullcontext():
            self._threads = Threads(f"tensorlink-service-{key}", threads, self._read)
            self._listener = client.listen(key)
        self._target.watch_optimizer()
        _live.add(self)
        self._threads.start()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the service or its client is closed. By default there is no limit. An abort raises `Aborted`."""
        limit = math.inf if timeout is None else check_amount("timeout", timeout)
        if not self._ended.wait(min(limit, threading.TIMEOUT_MAX)):
            raise LinkTimeout(f"the service {self.key!r} is still serving after {limit:g} s")
        self._threads.join(_FINISHING_SECONDS)
        if self._failure is not None:
            raise copy.copy(self._failure)

    def close(self, *, timeout: float = _FINISHING_SECONDS) -> None:
        """Refuse further calls, and wait up to `timeout` for those that are running. They reply whenever they end."""
        timeout = check_amount("timeout", timeout)
        self._end()
        self._threads.join(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Service on {self.key!r}, {'closed' if self._ended.is_set() else 'serving'}>"

    def _read(self) -> Handler | None:
        try:
            request = self._listener.next(_SWEEP_SECONDS)
        except Exception as error:
            if isinstance(error, KeyConflict) or not isinstance(error, TensorlinkError):
                log.exception("the service %r has stopped", self.key)
                self._failure = error
            elif isinstance(error, Aborted) and not self._ended.is_set():
                self._failure = error
            self._end()
            return None
        tenants = self._tenants
        if monotonic() >= self._next_sweep:
            self._next_sweep = monotonic() + _SWEEP_SECONDS
            for sender in [each for each in tenants if each.has_gone]:
                del tenants[sender]
        if request is None:
            return None
        tenant = tenants.get(request.sender) or tenants.setdefault(request.sender, Tenant())
        return read_handler(request, tenant, self._target)

    def _end(self) -> None:
        self._threads.stop()
        self._listener.close()
        self._tenants = {}
        self._target.unwatch_optimizer()
        self._ended.set()


@atexit.register  # after the clients' own hook, so it runs before that
def _close_all() -> None:
    """A thread that is inside torch while the interpreter ends would abort the process."""
    for service in list(_live):
        service.close(timeout=0)
    deadline = monotonic() + _FINISHING_SECONDS
    for service in list(_live):
        service.close(timeout=max(deadline - monotonic(), 0))
