"""How the ranks of a group agree on a server, through torch's store. Nothing that is posted admits anybody.

A store outlives groups and restarts, and torch reuses its keys. So a rank believes only what answers a random word of
its own:

    the first rank                          each of the others
    "call" = A               ──────────>
                             <──────────    "A/rank" = B, and its host
    "B" = the server         ──────────>
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from tensorlink_server.sidecar import Hold, Whereabouts, hold_sidecar, start_sidecar
from tensorlink_server.wire.addresses import ADDRESS_VARIABLE, from_sockaddr
from tensorlink_server.wire.auth import Secret, find_secret

from .._base.errors import log
from .._runtime.jobs.boards import everywhere
from .._runtime.jobs.launchers import this_host
from .._runtime.waits import WARN_AFTER
from ._errors import RankLost, RankTimeout, name_of, ranks_that_have

_ANSWER_SECONDS = 15.0
_POLL_SECONDS = 0.01


class Meeting(NamedTuple):
    word: str  # sets these ranks apart from the server's other jobs
    hold: Hold | None = None  # on a server that they have started. Else they use TENSORLINK_ADDRESS
    secret: Secret | None = None

    def release(self) -> None:
        if self.hold is not None:
            self.hold.release()


def meet(store: Any, ranks: Sequence[int], rank: int, timeout: float) -> Meeting:
    has_server = bool(os.environ.get(ADDRESS_VARIABLE, "").strip())
    secret = None if has_server else Secret(find_secret(None), f"rank {ranks[rank]}")
    patience = _Patience(ranks[rank], timeout)
    return _lead(store, ranks, secret, patience) if rank == 0 else _follow(store, ranks, rank, secret, patience)


class _Patience:
    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout, self._began, self._has_warned = rank, timeout, time.monotonic(), False

    def pause(self, explain: Callable[[], str]) -> None:
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            raise RankTimeout(f"rank {self._rank} timed out after {self._timeout:g} s in making a group: {explain()}")
        if waited >= WARN_AFTER and not self._has_warned:
            self._has_warned = True
            log.warning("rank %d has waited %g s in making a group: %s", self._rank, WARN_AFTER, explain())
        time.sleep(_POLL_SECONDS)


def _lead(store: Any, ranks: Sequence[int], secret: Secret | None, patience: _Patience) -> Meeting:
    word = secrets.token_hex(8)
    store.set("call", word)
    keys = {each: f"{word}/{each}" for each in ranks[1:]}
    while not store.check(list(keys.values())):
        patience.pause(lambda: _not_arrived([each for each, key in keys.items() if not store.check([key])]))
    replies = [json.loads(store.get(key)) for key in keys.values()]
    hold = host = None
    if secret is not None:
        bind, host = _placement(store, {host for _, host in replies} == {_host()})
        hold = start_sidecar(bind, secret.value)
    with contextlib.ExitStack() as on_failure:
        if hold is not None:
            on_failure.callback(hold.release)
            hold = hold._replace(whereabouts=_whereabouts(store, host, *hold.whereabouts[1:]))
        for their_word, _ in replies:
            store.set(their_word, json.dumps([word, hold and [host, *hold.whereabouts[1:]]]))
        on_failure.pop_all()
    return Meeting(word, hold, secret)


def _follow(store: Any, ranks: Sequence[int], rank: int, secret: Secret | None, patience: _Patience) -> Meeting:
    own_word, answered = secrets.token_hex(8), None
    while not store.check([own_word]):
        if store.check(["call"]) and (call := store.get("call").decode()) != answered:
            store.set(f"{call}/{ranks[rank]}", json.dumps([own_word, _host()]))
            answered = call
        keys = {each: f"{answered}/{each}" for each in ranks[1:] if answered}
        patience.pause(lambda keys=keys: _not_arrived([r for r in keys if not store.check([keys[r]])] or ranks[:1]))  # type: ignore[misc]
    word, server = json.loads(store.get(own_word))
    if (server is None) != (secret is None):
        raise ValueError(f"{ADDRESS_VARIABLE} is set on only one of ranks {ranks[0]} and {ranks[rank]}: set it on all")
    if server is None:
        return Meeting(word)
    whereabouts = _whereabouts(store, *server)
    try:
        hold, problem = hold_sidecar(whereabouts, _ANSWER_SECONDS), "it is not there"
    except OSError as error:
        hold, problem = None, str(error)
    if hold is None:
        raise RankLost(
            f"rank {ranks[rank]} cannot reach the server that rank {ranks[0]} has started on {whereabouts.host} "
            f"({problem}). Let the hosts find each other by that name, and reach each other's ports through the "
            f"firewall, or set {ADDRESS_VARIABLE} to a tensorlink-server",
            name_of(ranks[0]),
        )
    return Meeting(word, hold, secret)


def _not_arrived(ranks: Sequence[int]) -> str:
    return f"{ranks_that_have(ranks)} not arrived" if ranks else "the last rank came too late"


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
