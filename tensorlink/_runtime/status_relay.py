"""Answers `tensorlink status --pid`. The secret of a program or of a launched job may not be at hand in a shell."""

import contextlib
import json
import os
import socket
import sys
import threading

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Secret
from tensorlink_server.wire.dialling import fetch_status
from tensorlink_server.wire.relay import relay_address, user_of
from tensorlink_server.wire.threads import ServiceThread

_TIMEOUT = 5.0


class StatusRelay:
    """One for the process. It listens from the first warning of a long wait until those who warned have closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: dict[object, tuple[Address, Secret]] = {}  # by client, the latest to warn last
        self._listener: socket.socket | None = None

    def command(self, client: object, address: Address, secret: Secret) -> str:
        """A command that shows the status of this client's server to its user on this host."""
        if not secret.is_optional and sys.platform == "linux":
            self._offer(client, address, secret)
        return f"tensorlink status {f'--pid {os.getpid()}' if client in self._servers else address}"

    def withdraw(self, client: object) -> None:
        with self._lock:
            if self._servers.pop(client, None) and not self._servers and self._listener is not None:
                with contextlib.suppress(OSError):  # it has ended already, if the process ran out of descriptors
                    self._listener.shutdown(socket.SHUT_RDWR)  # ends the thread, which closes it
                self._listener = None

    def forget_in_child(self) -> None:
        if self._listener is not None:
            self._listener.close()
        self._lock, self._servers, self._listener = threading.Lock(), {}, None

    def _offer(self, client: object, address: Address, secret: Secret) -> None:
        with self._lock, contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            if self._listener is None:
                listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                listener.settimeout(None)  # whatever default the program has set
                listener.bind(relay_address(os.getpid()))
                listener.listen()
                ServiceThread(target=self._serve, args=(listener,), name="tensorlink-status", daemon=True).start()
                self._listener = listener
                on_failure.pop_all()
            self._servers.pop(client, None)
            self._servers[client] = address, secret

    def _serve(self, listener: socket.socket) -> None:
        with listener, contextlib.suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection, contextlib.suppress(OSError, IndexError):
                    if user_of(connection) == os.geteuid():
                        connection.settimeout(_TIMEOUT)
                        status = fetch_status(*list(self._servers.values())[-1], _TIMEOUT)
                        connection.sendall(json.dumps(status).encode())


status_relay = StatusRelay()
os.register_at_fork(after_in_child=status_relay.forget_in_child)
