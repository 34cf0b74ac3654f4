"""Dialling a server, asking for its state, and finding out why it would not have us."""

import select
import socket
import time
from typing import Any

import zmq

from .addresses import Address
from .auth import SECRET_VARIABLE, Curve, Options
from .protocol import VERSION, pack, printable, unpack
from .sockets import Context, Dial, heartbeats, new_context, time_to_live

_ATTEMPTS = 2  # one for each address family
_PROBE_TIMEOUT = 0.5
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_MECHANISM = slice(12, 32)


def dial_server(context: Context, address: Address, security: Curve | None, patience: float, attempt: int) -> Dial:
    options: Options = heartbeats(patience) | time_to_live(patience)
    # A server that accepts and then says nothing is given up on, as one that falls silent later is.
    options[zmq.HANDSHAKE_IVL] = max(int(options[zmq.HEARTBEAT_TIMEOUT]), 5000)
    return Dial(context, address, options | ({} if security is None else security.dialling()), attempt)


def why_refused(address: Address, has_secret: bool) -> str | None:
    """Explain handshakes that keep failing, or return None if the secret is not to blame.

    A refusal looks just like a port forward with nothing behind it yet. The greeting tells them apart.
    """
    try:
        with socket.create_connection(address, _PROBE_TIMEOUT) as probe, probe.makefile("rb") as replies:
            probe.sendall(_GREETING_START)
            mechanism = replies.read(_MECHANISM.stop)[_MECHANISM].rstrip(b"\0")
    except OSError:
        return None
    if mechanism == b"CURVE":
        if has_secret:
            return f"the server at {address} has a different secret"
        return f"the server at {address} needs a secret: set {SECRET_VARIABLE} or pass secret="
    if mechanism == b"NULL" and has_secret:
        return f"a secret is set here, but the server at {address} runs without one"
    return None


def fetch_status(address: Address, security: Curve | None, timeout: float) -> dict[str, Any]:
    """Raises `PermissionError` for a wrong secret, and `ConnectionError` for any other failure."""
    deadline = time.monotonic() + timeout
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
            if dial.connected and dial.ended and (reason := why_refused(address, security is not None)):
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
