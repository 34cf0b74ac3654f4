"""How the ranks of a group agree on a server, through torch's store. Nothing that is posted admits anybody.

A store outlives groups and restarts, and torch reuses its keys. So a rank believes only what answers a random word of
its own:

    the first rank                          each of the others
    "call" = A               ──────────>
                             <──────────    "A/rank" = B, and its host
    "B" = the server         ──────────>
                             <──────────    "A/rank/joined" = nothing, or why it could not
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tensorlink_server.sidecar import Hold, Whereabouts, hold_sidecar, start_sidecar
from tensorlink_server.wire.addresses import ADDRESS_VARIABLE, from_sockaddr
from tensorlink_server.wire.auth import Secret, find_secret
from tensorlink_server.wire.protocol import printable

from .._base.errors import describe_failure, log
from .._runtime.jobs.boards import everywhere
from .._runtime.jobs.launchers import this_host
from .._runtime.waits import WARN_AFTER
from ._errors import RankLost, RankTimeout, name_of, ranks_that_have

_ANSWER_SECONDS = 15.0
_POLL_SECONDS = 0.01


class StoreRendezvous:
    """One rank's part in it. The first rank starts the server, unless TENSORLINK_ADDRESS names one."""

    hold: Hold | None = None  # on the server that it has started
    is_on_one_host = False
    word = ""  # sets these ranks apart from the server's other jobs

    def __init__(self, store: Any, ranks: Sequence[int], rank: int, timeout: float) -> None:
        self._store, self._ranks, self._own, self._timeout = store, ranks, ranks[rank], timeout
        self._began, self._has_warned = time.monotonic(), False
        has_server = os.environ.get(ADDRESS_VARIABLE, "").strip()
        self.secret = None if has_server else Secret(find_secret(None), f"rank {self._own}")

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Find the server, for the block to join. The first rank then raises if any other could not."""
        if self._own == self._ranks[0]:
            self._lead()
            yield
            for rank, problem in self._collect("/joined").items():
                if problem:
                    raise RankLost(f"{name_of(rank)!r} {printable(problem)}", name_of(rank))
            return
        self.word, self.is_on_one_host, server = self._follow()
        outcome = f"{self.word}/{self._own}/joined"
        try:
            self._reach(server)
            yield
        except BaseException as error:
            self._store.set(outcome, describe_failure(error))
            raise
        self._store.set(outcome, "")

    def release(self) -> None:
        if self.hold is not None:
            self.hold.release()

    def _lead(self) -> None:
        self.word = secrets.token_hex(8)
        server: Any = None
        self._store.set("call", self.word)
        words, hosts = zip(*map(json.loads, self._collect().values()), strict=True)
        self.is_on_one_host = set(hosts) == {_host()}
        if self.secret is not None:
            bind, host = _placement(self._store, self.is_on_one_host)
            started = start_sidecar(bind, self.secret.value)
            server = [host, *started.whereabouts[1:]]
            self.hold = Hold(_whereabouts(self._store, *server), started.connection)
        for word in words:
            self._store.set(word, json.dumps([self.word, self.is_on_one_host, server]))

    def _collect(self, suffix: str = "") -> dict[int, str]:
        keys = self._keys(self.word, suffix)
        while not self._store.check(list(keys.values())):
            self._pause(keys)
        return {rank: self._store.get(key).decode() for rank, key in keys.items()}

    def _follow(self) -> Any:
        store, own_word, answered = self._store, secrets.token_hex(8), ""
        while not store.check([own_word]):
            if store.check(["call"]) and (call := store.get("call").decode()) != answered:
                store.set(f"{call}/{self._own}", json.dumps([own_word, _host()]))
                answered = call
            self._pause(self._keys(answered) if answered else {})
        return json.loads(store.get(own_word))

    def _reach(self, server: Any) -> None:
        first = self._ranks[0]
        if (server is None) != (self.secret is None):
            raise ValueError(f"{ADDRESS_VARIABLE} is set on only one of ranks {first} and {self._own}: set it on all")
        if server is None:
            return
        whereabouts, problem = _whereabouts(self._store, *server), "it is not there"
        try:
            self.hold = hold_sidecar(whereabouts, _ANSWER_SECONDS)
        except OSError as error:
            problem = str(error)
        if self.hold is None:
            raise RankLost(
                f"rank {self._own} cannot reach the server that rank {first} has started on {whereabouts.host} "
                f"({problem}). Let the hosts find each other by that name, and reach each other's ports through the "
                f"firewall, or set {ADDRESS_VARIABLE} to a tensorlink-server",
                name_of(first),
            )

    def _keys(self, word: str, suffix: str = "") -> dict[int, str]:
        return {rank: f"{word}/{rank}{suffix}" for rank in self._ranks[1:]}

    def _pause(self, awaited: dict[int, str]) -> None:
        waited = time.monotonic() - self._began
        if waited >= self._timeout or (waited >= WARN_AFTER and not self._has_warned):
            late = [rank for rank, key in awaited.items() if not self._store.check([key])] or self._ranks[:1]
            text = (
                f"rank {self._own} has waited {waited:.1f} s to make a group, and {ranks_that_have(late)} not arrived"
            )
            if waited >= self._timeout:
                raise RankTimeout(text)
            log.warning("%s", text)
            self._has_warned = True
        time.sleep(_POLL_SECONDS)


def _placement(store: Any, is_on_one_host: bool) -> tuple[str, str | None]:
    """The host on which the server listens, and the one that the others dial. None is their store's."""
    if is_on_one_host:
        return "127.0.0.1", "127.0.0.1"
    if (master := _tcp_store(store)) is None:
        return everywhere(), socket.gethostname()
    with socket.create_connection((master.host, master.port), _ANSWER_SECONDS) as probe:
        interface = from_sockaddr(probe.getsockname())
    # The store's own node cannot tell how others reach it: its name may resolve to 127.0.1.1 here.
    return (everywhere(), None) if interface.is_loopback else (interface.host, interface.host)


def _whereabouts(store: Any, host: str | None, port: int, door: int, token: str) -> Whereabouts:
    return Whereabouts(host or _tcp_store(store).host, port, door, token)


def _tcp_store(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):  # type: ignore[attr-defined]
        store = store.underlying_store
    return store if isinstance(store, dist.TCPStore) else None  # type: ignore[attr-defined]


def _host() -> str:
    """The same for ranks that share a loopback. Cloned machines have the same name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return this_host() + (boot.read_text() if boot.exists() else "")
