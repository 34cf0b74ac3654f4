"""How two processes find out that they can share memory: by reaching each other's Unix socket.

The dialling client opens a socket with a random abstract name, and the other tries to connect to it.
Abstract sockets have no permissions, so the visitor checks the owner and the host checks a token.
"""

import contextlib
import hmac
import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def _abstract_name(nonce: bytes) -> bytes:
    return b"\0tensorlink-" + nonce.hex().encode()


class Door:
    def __init__(self, nonce: bytes) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.setblocking(False)
            self._socket.bind(_abstract_name(nonce))
            self._socket.listen()
        except OSError:
            self._socket.close()
            raise

    def admit(self, token: bytes) -> socket.socket | None:
        """The visitor that has left this token, if there is one."""
        while True:
            try:
                visitor, _ = self._socket.accept()
            except OSError:
                return None
            visitor.setblocking(False)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(visitor.recv(len(token)), token):
                    return visitor
            visitor.close()

    def close(self) -> None:
        self._socket.close()


def visit(nonce: bytes, token: bytes) -> socket.socket:
    """Raises `OSError`, saying why, if the door is out of reach."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.setblocking(False)
        if sock.connect_ex(_abstract_name(nonce)):
            raise OSError("the peers are on different hosts or in different network namespaces")
        _, uid, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid != os.geteuid():
            raise OSError("the peers run as different users")
        sock.send(token)
    except OSError:
        sock.close()
        raise
    return sock
