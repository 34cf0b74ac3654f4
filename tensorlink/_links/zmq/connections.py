"""One ZeroMQ connection to a peer, dialled or accepted, as the reactor sees it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from tensorlink_server.wire import descriptors
from tensorlink_server.wire.auth import Options, Security
from tensorlink_server.wire.sockets import NOBLOCK, Context, Dial, Port, Router, Socket

from ... import _channel
from ..._base.errors import log
from ..reactor import Reactor

if TYPE_CHECKING:
    from ..._channel import native

_TURN_SECONDS = 0.002  # so that a flood cannot keep a caller past its deadline, or other threads out
_FIRST_RETRY, _LAST_RETRY = 0.01, 0.25


def retry_delay(failures: int) -> float:
    return min(_FIRST_RETRY * (1 << min(failures, 10)), _LAST_RETRY)


class Indirect:
    """Stands in for the accelerator's way into a socket, where there is none."""

    def __init__(self, readable: Callable[[], bool]) -> None:
        self.readable = readable

    def held(self) -> bytes | None:
        return None

    def close(self) -> None:
        pass

    pop = held


def _way_into(owner: Dial | Router, on_input: Callable[[], object]) -> "native.Socket | Indirect":
    if not _channel.REACHES_ZMQ:
        return Indirect(owner.readable)
    return _channel.native.Socket(owner.socket.underlying, owner.data_fd, on_input)


class Connection(ABC):
    """Its user sets `on_readable`, which must read exactly one frame, and `on_end`, which comes after the last."""

    socket: Socket
    direct: "native.Socket | Indirect"
    identity = b""  # on a socket that has many connections

    def __init__(self) -> None:
        self.closed = False
        self.on_readable: Callable[[], object] = self.read
        self.on_end: Callable[[], object] = self.close

    def ends(self) -> descriptors.Ends | None:
        fd = self.live_fd()
        return None if fd is None else descriptors.ends_of(fd)

    def traffic(self) -> descriptors.Traffic | None:
        fd = self.live_fd()
        return None if fd is None else descriptors.traffic(fd)

    @abstractmethod
    def live_fd(self) -> int | None:
        """ZeroMQ's TCP descriptor, until the end of the connection has been noticed."""

    @abstractmethod
    def read(self) -> bytes: ...

    def read_view(self) -> bytes | memoryview:
        """Without a copy, for any frame but the connection's first."""
        held = self.direct.pop()
        return self.socket.recv(NOBLOCK, copy=False).buffer if held is None else held

    def send(self, *records: Any) -> None:
        """Bytes are copied, and the accelerator's records are not."""
        if not self.closed:
            for record in records:
                if isinstance(record, bytes | bytearray):
                    self._send(record)
                else:
                    self.direct.send(self.identity, record)  # type: ignore[union-attr]
            self.look_for_input()

    @abstractmethod
    def _send(self, data: bytes | bytearray) -> None: ...

    @abstractmethod
    def look_for_input(self) -> None:
        """Have it read, if there is any. A send may swallow the socket's signal for it."""

    @abstractmethod
    def close(self) -> None: ...


class Dialled(Connection):
    def __init__(self, loop: Reactor, dial: Dial) -> None:
        super().__init__()
        self.dial = dial
        self.on_event: Callable[[], object] = lambda: None
        self._loop = loop
        self.socket, self.direct = dial.socket, _way_into(dial, partial(loop.post, self._read_frames))
        loop.watch(dial.data_fd, self._read_frames)
        loop.watch(dial.event_fds[0], self.catch_up)
        loop.post(self.catch_up)

    def live_fd(self) -> int | None:
        return self.dial.live_fd()

    def has_stalled(self, waited: float, round_trip: float, times: int) -> bool:
        """Whether a fresh dial would do better, since TCP waits ever longer before it tries again.

        It has stalled that many times before with the other end there, which may be busy and so gets longer each time.
        """
        if self.dial.has_heard():
            return waited > (1.5 + 8 * round_trip) * (1 << min(times, 10))
        return waited > (0.5 if self.dial.connected else 0.2) + 4 * round_trip

    def read(self) -> bytes:
        held = self.direct.pop()
        return self.socket.recv(NOBLOCK) if held is None else held

    def _send(self, data: bytes | bytearray) -> None:
        self.dial.send(data)

    def look_for_input(self) -> None:
        if not self.closed and self._has_input():
            self._loop.post(self._read_frames)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for fd in (self.dial.data_fd, *self.dial.event_fds):
                self._loop.unwatch(fd)
            self.direct.close()
            self.dial.close()

    def _has_input(self) -> bool:
        return self.direct.held() is not None or self.direct.readable()

    def catch_up(self) -> None:
        if not self.closed:
            self.dial.read_events()
            self.on_event()
            self._read_frames()

    def _read_frames(self) -> None:
        deadline = monotonic() + _TURN_SECONDS
        while monotonic() < deadline:
            if self.closed:
                return
            if not self._has_input():
                if self.dial.ended:
                    self.on_end()
                return
            self.on_readable()
        self._loop.post(self._read_frames)


class PeerPort:
    """A client's port for peers. ZeroMQ takes it over only when one is expected, since most clients never need that."""

    def __init__(
        self,
        loop: Reactor,
        port: Port,
        context: Callable[[], Context],
        options: Options,
        security: Security,
        on_new: Callable[[Connection], None],
    ) -> None:
        self._loop = loop
        self._port = port
        self._make_acceptor: Callable[[], Acceptor] = lambda: Acceptor(
            loop, Router(context(), port, options, security), on_new
        )
        self._acceptor: Acceptor | None = None
        self._is_watching = self._has_warned = False
        self.tidy()

    def open(self) -> None:
        """Raises `OSError` if the process is out of descriptors."""
        if self._acceptor is None:
            self._stop_watching()
            self._acceptor = self._make_acceptor()

    def tidy(self) -> None:
        if self._acceptor is None and not self._is_watching and self._port.socket.fileno() >= 0:
            self._loop.watch(self._port.socket.fileno(), self._on_first_call)
            self._is_watching = True

    def close(self) -> None:
        self._stop_watching()
        self._port.close()
        if self._acceptor is not None and not self._acceptor.router.socket.closed:
            self._acceptor.close()

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._loop.unwatch(self._port.socket.fileno())
            self._is_watching = False

    def _on_first_call(self) -> None:
        try:
            self.open()
        except OSError as error:
            if not self._has_warned:
                log.warning("a peer cannot connect to %s: %s", self._port.address, error)
            self._has_warned = True
            with contextlib.suppress(OSError):  # turned away, the callers try again and then report it
                while True:
                    self._port.socket.accept()[0].close()


class Acceptor:
    """Sorts the frames of one listening socket into `Accepted` connections."""

    def __init__(self, loop: Reactor, router: Router, on_new: Callable[[Connection], None]) -> None:
        self.router = router
        self._loop = loop
        self._on_new = on_new
        self._connections: dict[bytes, Accepted] = {}
        self.direct = _way_into(router, partial(loop.post, self._read_frames))
        loop.watch(router.data_fd, self._read_frames)
        for fd in router.event_fds:
            loop.watch(fd, self._read_events)
        loop.post(self._read_events)

    def look_for_input(self) -> None:
        if self.direct.held() or self.direct.readable():
            self._loop.post(self._read_frames)

    def hang_up(self, identity: bytes) -> None:
        self.router.hang_up(identity)
        self._loop.post(self._read_frames)  # that call may have noted other connections' ends

    def close(self) -> None:
        for connection in self._connections.values():
            connection.closed = True
        for fd in (self.router.data_fd, *self.router.event_fds):
            self._loop.unwatch(fd)
        self.direct.close()
        self.router.close()

    def _read_events(self) -> None:
        self.router.read_events()
        self._read_frames()

    def _read_frames(self) -> None:
        router, direct = self.router, self.direct
        if router.socket.closed:
            return
        deadline = monotonic() + _TURN_SECONDS
        while monotonic() < deadline:
            if (held := direct.held()) or direct.readable():
                identity = held or router.next_connection()
                connection = self._connections.get(identity)
                if connection is None:
                    connection = self._connections[identity] = Accepted(self, identity)
                    self._on_new(connection)
                (connection.read if connection.closed else connection.on_readable)()
                direct.pop()
                router.end_frame(identity)
            elif router.has_ended():
                for identity in router.ended():
                    if (connection := self._connections.get(identity)) and not connection.closed:
                        connection.on_end()
                    self._connections.pop(identity, None)
            else:
                return
        self._loop.post(self._read_frames)


class Accepted(Connection):
    def __init__(self, acceptor: Acceptor, identity: bytes) -> None:
        super().__init__()
        self._acceptor = acceptor
        self._router = acceptor.router
        self.socket, self.direct, self.identity = acceptor.router.socket, acceptor.direct, identity

    def live_fd(self) -> int | None:
        return self._router.live_fd(self.identity)

    def read(self) -> bytes:
        held = self.direct.pop()
        return self._router.read(self.identity) if held is None else held

    def _send(self, data: bytes | bytearray) -> None:
        self._router.send(self.identity, data)

    def look_for_input(self) -> None:
        if not self.closed:
            self._acceptor.look_for_input()

    def close(self) -> None:
        if not self.closed:
            self._acceptor.hang_up(self.identity)
            self.closed = True
