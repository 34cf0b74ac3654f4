"""Dialling a server, asking for its state, and finding out why it would not have us."""

import os
import select
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import zmq

from .addresses import Address
from .auth import Curve, Options, Secret
from .descriptors import require_spare
from .liveness import heartbeats, time_to_live
from .protocol import VERSION, pack, printable, unpack
from .sockets import Context, Dial, new_context

_ATTEMPTS = 4  # one for each address family, with the secret and without
_DESCRIPTORS_TO_DIAL = 4
_PROBE_TIMEOUT = 0.5
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISM = slice(12, 32)


@dataclass(eq=False)
class _Shared:
    context: Context
    dials: dict["ServerDialler", Dial | None] = field(default_factory=dict)  # each user's latest


_shared: dict[Address, _Shared] = {}
_sharing = threading.RLock()  # re-entrant, because a finalizer may close a client
_inherited: list[_Shared] = []  # kept, so that a parent's contexts are never finalized in its child


def _start_afresh_in_child() -> None:
    global _sharing
    _sharing = threading.RLock()
    _inherited.extend(_shared.values())
    _shared.clear()


os.register_at_fork(after_in_child=_start_afresh_in_child)


class ServerDialler:
    """Makes one client's connections to its server. Close them before this.

    A process's clients of one server share a context, which has five descriptors and two threads. Nothing else uses
    it, because a slow name lookup stalls all of a context's heartbeats.
    """

    def __init__(self, address: Address, secret: Secret, patience: float) -> None:
        self._address, self._secret, self._patience = address, secret, patience
        self._security: Curve | None = secret

    def dial(self, attempt: int) -> Dial:
        """Raises `OSError` if the process is out of descriptors."""
        require_spare(_DESCRIPTORS_TO_DIAL)
        with _sharing:
            shared = _shared.get(self._address) or _shared.setdefault(self._address, _Shared(new_context()))
            shared.dials[self] = None
            address = self._address
            if address.is_name:  # while a neighbour is connected, it is not looked up
                known = (dial.remote for dial in list(shared.dials.values()) if dial is not None)
                address = next(filter(None, known), address)
            shared.dials[self] = dial = dial_server(shared.context, address, self._security, self._patience, attempt)
        return dial

    def why_refused(self) -> str | None:
        """Explain handshakes that keep failing, or return None if the next one may succeed.

        Only for a client that has never joined: from then on, nobody can talk it out of its secret.
        """
        self._security, reason = _adapt(self._address, self._secret, self._security)
        return reason

    def close(self) -> None:
        with _sharing:
            shared = _shared.get(self._address)
            if shared is None or self not in shared.dials:
                return
            del shared.dials[self]
            if shared.dials:
                return
            del _shared[self._address]
        shared.context.term()


def dial_server(context: Context, address: Address, security: Curve | None, patience: float, attempt: int) -> Dial:
    options: Options = heartbeats(patience) | time_to_live(patience)
    # A server that accepts and then says nothing is given up on, as one that falls silent later is.
    options[zmq.HANDSHAKE_IVL] = max(int(options[zmq.CONNECT_TIMEOUT]), 5000)
    return Dial(context, address, options | ({} if security is None else security.dialling()), attempt)


def _adapt(address: Address, secret: Secret, tried: Curve | None) -> tuple[Curve | None, str | None]:
    """After a failed handshake: what to dial with next, and why that will fail too, if the secret is to blame.

    A refusal looks just like a port forward with nothing behind it yet. The greeting tells them apart.
    """
    try:
        with socket.create_connection(address, _PROBE_TIMEOUT) as probe, probe.makefile("rb") as replies:
            probe.sendall(_GREETING_START)
            mechanism = replies.read(_MECHANISM.stop)[_MECHANISM].rstrip(b"\0")
    except OSError:
        return tried, None
    if mechanism == b"CURVE":
        return secret, None if tried is None else secret.explain_mismatch(str(address))
    if mechanism == b"NULL":
        reason = secret.against_insecure(address)
        return None if reason is None else secret, reason
    return tried, None


def fetch_status(address: Address, secret: Secret, timeout: float) -> dict[str, Any]:
    """Raises `PermissionError` for a wrong secret, and `ConnectionError` for any other failure."""
    deadline = time.monotonic() + timeout
    security: Curve | None = secret
    with new_context() as context:
        for attempt in range(_ATTEMPTS):
            dial = dial_server(context, address, security, timeout, attempt)
            try:
                dial.send(pack(("status", VERSION)))
                reply = _await_reply(dial, deadline)
            finally:
                dial.close()
            if reply is not None:
                if reply[0] != "status":
                    raise ConnectionError(printable(str(reply[1])))
                return dict(reply[1])
            if dial.connected and dial.ended:
                security, reason = _adapt(address, secret, security)
                if reason is not None:
                    raise PermissionError(reason)
    raise ConnectionError(f"no tensorlink server answers at {address}")


def _await_reply(dial: Dial, deadline: float) -> Any:
    poller = select.poll()
    for fd in (dial.data_fd, *dial.event_fds):
        poller.register(fd, select.POLLIN)
    while True:
        dial.read_events()
        if dial.readable():
            return unpack(dial.socket.recv())
        remaining = deadline - time.monotonic()
        if dial.ended or remaining <= 0:
            return None
        poller.poll(min(remaining, 1) * 1000)
