"""Lets a process pass its server's status on to the same user on the same host, who then needs no secret.

The two meet at an abstract Unix socket named after the process, and each checks the other's user. Linux only.
"""

import json
import os
import socket
import struct
from typing import Any

_CREDENTIALS = struct.Struct("iII")


def relay_address(pid: int) -> bytes:
    return f"\0tensorlink-status-{pid}".encode()


def user_of(connection: socket.socket) -> int:
    """The user at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def fetch_relayed_status(pid: int, timeout: float) -> dict[str, Any]:
    """Raises `PermissionError` for another user's process, and `ConnectionError` for any other failure."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(min(timeout, 3600))
        if connection.connect_ex(relay_address(pid)):
            raise ConnectionError(f"process {pid} offers no status; a client does so once it has warned of a long wait")
        if user_of(connection) != os.geteuid():
            raise PermissionError(f"process {pid} belongs to another user")
        try:
            with connection.makefile("rb") as answer:
                return dict(json.load(answer))
        except (OSError, ValueError):
            raise ConnectionError(f"process {pid} got no answer from its server") from None
