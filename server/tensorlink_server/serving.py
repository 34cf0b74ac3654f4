"""`GroupServer`: the matcher behind a socket, on one thread."""

import contextlib
import logging
import math
import os
import select
import socket
import threading
import time
from typing import Self

import zmq

from .matching import Matcher
from .notices import Addressed
from .sessions import DIED, Sessions
from .wire.addresses import parse_address
from .wire.auth import SECRET_VARIABLE, Secret, find_secret
from .wire.descriptors import explained, require_spare
from .wire.liveness import heartbeats
from .wire.protocol import MAX_CONTROL_BYTES, ProtocolError, unpack
from .wire.sockets import Port, Router, new_context
from .wire.threads import ServiceThread

log = logging.getLogger("tensorlink.server")

_SWEEP_INTERVAL = 0.25
_MESSAGES_PER_TURN = 1024


class GroupServer:
    """Matches the senders and receivers of keys, from a background thread, until `close()`.

    It listens at `bind`, which is `host:port` with 0 for any free port, and clients connect to its `address`.
    Tensors never pass through it. Without a `secret` (by default `TENSORLINK_SECRET`) it admits only its own user,
    and listens only on loopback. With `insecure=True` instead, it listens anywhere and admits anybody.
    """

    def __init__(self, bind: str = "127.0.0.1:0", *, secret: str | bytes | None = None, insecure: bool = False) -> None:
        address = parse_address(bind).resolved()
        given = find_secret(secret)
        if given is None and not insecure and not address.is_loopback:
            raise ValueError(
                f"refusing to listen on {address} without a secret: set {SECRET_VARIABLE}, or pass "
                "insecure=True (--insecure) to admit anybody who can reach the port"
            )
        security = None if insecure and given is None else Secret(given)
        self._matcher = Matcher(time.monotonic, time.time, log.info)
        self._pid = os.getpid()
        self._next_sweep = time.monotonic()
        self._is_full = False
        self._closing = threading.Lock()
        self._thread = ServiceThread(target=self._serve, name="tensorlink-server", daemon=True)
        with contextlib.ExitStack() as on_failure:
            self._context = new_context()
            on_failure.callback(self._context.term)
            port = on_failure.enter_context(contextlib.closing(Port(address)))
            # It pings too, because a client's own pings may be stuck behind its data on a slow link.
            options = heartbeats(math.inf) | {zmq.MAXMSGSIZE: MAX_CONTROL_BYTES}
            self._listener = on_failure.enter_context(
                contextlib.closing(Router(self._context, port, options, security))
            )
            self._sessions = Sessions(self._listener)
            try:
                self._stop_requests, self._stop_signal = map(on_failure.enter_context, socket.socketpair())
            except OSError as error:
                raise explained(error) from None
            self._thread.start()
            on_failure.pop_all()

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
                pause = (
                    0 if self._turn() else max(min(self._next_sweep, self._sessions.next_look) - time.monotonic(), 0)
                )
                ready = dict(poller.poll(pause * 1000))
                if stop in ready:
                    return
                if not ready.keys().isdisjoint(listener.event_fds):
                    listener.read_events()
        finally:
            self._sessions.close()
            listener.close()
            self._context.term()
            self._stop_signal.close()

    def _turn(self) -> bool:
        """Do what there is to do. True if there may be more."""
        listener = self._listener
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_INTERVAL
            self._expel_the_silent()
            self._warn_if_full()
        for _ in range(_MESSAGES_PER_TURN):
            if listener.readable():
                connection = listener.next_connection()
                data = listener.read(connection)
                self._handle(connection, data if listener.end_frame(connection) else b"")
            elif listener.has_ended():
                for connection in filter(self._sessions.on_end, listener.ended()):
                    self._send(self._matcher.disconnect(connection, DIED))
            else:
                for member in self._sessions.dead():  # only now, since a hello that was waiting proves the opposite
                    self._expel(member, DIED)
                return False
        return True

    def _handle(self, connection: bytes, data: bytes) -> None:
        try:
            message = unpack(data)
            if (member := self._sessions.receive(connection, message)) is not None:
                outgoing = self._matcher.handle(member, message)
                if message[0] == "join" and (info := self._matcher.info_of(member)):
                    self._sessions.begin(connection, info.bound)
                self._send(outgoing)
        except ProtocolError as error:
            log.warning("dropped a connection: %s", error)
            self._expel(connection, "sent the server a malformed message")

    def _expel_the_silent(self) -> None:
        for member, allowed in self._sessions.silent(dict(self._matcher.allowed_silences())):
            self._expel(member, f"is frozen or cut off: it was silent for {allowed:g} s")

    def _warn_if_full(self) -> None:
        try:
            require_spare(1)
        except OSError as error:
            if not self._is_full:
                log.warning("new clients must wait: %s", error.strerror)
            self._is_full = True
        else:
            self._is_full = False

    def _expel(self, connection: bytes, cause: str) -> None:
        self._send(self._matcher.disconnect(self._sessions.expel(connection), cause))

    def _send(self, outgoing: Addressed) -> None:
        for connection, message in outgoing:
            self._sessions.send(connection, message)
