"""Dialling a server, and finding out why it would not have us."""

import socket

import zmq

from .addresses import Address
from .auth import SECRET_VARIABLE, Curve, Options
from .sockets import Context, Dial, heartbeats, time_to_live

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
