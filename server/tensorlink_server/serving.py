"""`GroupServer`: the matching core behind a socket, on one thread."""

import logging
import os
import select
import socket
import threading
import time
from typing import Self

import zmq

from .matching import Matcher, Outgoing
from .wire.addresses import parse_address
from .wire.auth import SECRET_VARIABLE, server_security
from .wire.protocol import MAX_CONTROL_BYTES, ProtocolError, pack, unpack
from .wire.sockets import Listener, new_context
from .wire.threads import ServiceThread

log = logging.getLogger("tensorlink.server")

_SWEEP_INTERVAL = 0.5
_STALL = 2.0
_MESSAGES_PER_TURN = 1024


class GroupServer:
    """Matches the senders and receivers of keys, from a background thread, until `close()`.

    Tensors never pass through it. To listen beyond loopback it needs a `secret` (by default
    `TENSORLINK_SECRET`) or `insecure=True`.
    """

    def __init__(self, bind: str = "127.0.0.1:0", *, secret: str | bytes | None = None, insecure: bool = False) -> None:
        address = parse_address(bind).resolved()
        security = server_security(secret)
        if security is None and not insecure and not address.is_loopback:
            raise ValueError(
                f"refusing to listen on {address} without a secret: set {SECRET_VARIABLE}, or pass "
                "insecure=True (--insecure) to admit anybody who can reach the port"
            )
        self._context = new_context()
        try:
            self._listener = Listener(self._context, address, {zmq.MAXMSGSIZE: MAX_CONTROL_BYTES}, security)
        except BaseException:
            self._context.term()
            raise
        self._matcher = Matcher(time.monotonic)
        self._pid = os.getpid()
        self._last_sweep = self._awake_since = time.monotonic()
        self._stop_requests, self._stop_signal = socket.socketpair()
        self._closing = threading.Lock()
        self._thread = ServiceThread(target=self._serve, name="tensorlink-server", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        """Where the server listens, as `host:port`."""
        return str(self._listener.address)

    def close(self) -> None:
        """Stop serving. Keys that are already matched keep working."""
        if os.getpid() != self._pid:
            return
        if self._closing.acquire(blocking=False):
            with self._stop_requests:
                self._stop_requests.send(b"\0")
        if threading.current_thread() is not self._thread:  # as it is for a finalizer that the collector runs there
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"GroupServer({self.address!r})"

    def _serve(self) -> None:
        listener, stop = self._listener, self._stop_signal.fileno()
        poller = select.poll()
        for fd in (stop, listener.data_fd, *listener.event_fds):
            poller.register(fd, select.POLLIN)
        try:
            listener.read_events()
            while True:
                ready = dict(poller.poll(0 if self._turn() else _SWEEP_INTERVAL * 1000))
                if stop in ready:
                    return
                if not ready.keys().isdisjoint(listener.event_fds):
                    listener.read_events()
        finally:
            listener.close()
            self._context.term()
            self._stop_signal.close()

    def _turn(self) -> bool:
        """Do what there is to do. True if there may be more."""
        listener = self._listener
        if time.monotonic() - self._last_sweep >= _SWEEP_INTERVAL:
            self._expel_the_silent()
        for _ in range(_MESSAGES_PER_TURN):
            if listener.readable():
                connection = listener.next_connection()
                data = listener.read(connection)
                self._handle(connection, data if listener.end_frame(connection) else b"")
            elif listener.has_ended():
                for connection in listener.take_ended():
                    self._send(self._matcher.disconnect(connection, "died, or lost its connection"))
            else:
                return False
        return True

    def _handle(self, connection: bytes, data: bytes) -> None:
        try:
            self._send(self._matcher.handle(connection, unpack(data)))
        except ProtocolError as error:
            log.warning("dropped a connection: %s", error)
            self._expel(connection, "sent the server a malformed message")

    def _expel_the_silent(self) -> None:
        now = time.monotonic()
        if now - self._last_sweep > _STALL:
            self._awake_since = now  # if the whole job was suspended, the members need a moment too
        self._last_sweep = now
        for connection, allowed in list(self._matcher.allowed_silences()):
            if min(self._listener.silence(connection), now - self._awake_since) > allowed:
                self._expel(connection, f"is frozen or cut off: it was silent for {allowed:g} s")

    def _expel(self, connection: bytes, cause: str) -> None:
        self._listener.hang_up(connection)
        self._send(self._matcher.disconnect(connection, cause))

    def _send(self, outgoing: Outgoing) -> None:
        for connection, message in outgoing:
            self._listener.send(connection, pack(message))
