"""ZeroMQ sockets that behave as connections: they say when one ends, and never replace it in silence.

Neither class is thread-safe. Their descriptors signal edges, so read until nothing is left, and look at
`readable()` again after a send.
"""

import contextlib
import itertools
import os
import signal
import socket
import struct
import threading
from collections.abc import Iterator

import zmq

from . import descriptors
from .addresses import Address
from .auth import Options, Security
from .liveness import NEVER_MS


# pyzmq's finalizers are Python code, in which a signal's exception would be lost. These are always closed by hand.
class Socket(zmq.Socket[bytes]):
    __del__ = int  # type: ignore[assignment]


class Context(zmq.Context[Socket]):
    __del__ = int  # type: ignore[assignment]
    _socket_class = Socket

    def term(self) -> None:
        """pyzmq gives up if a signal cuts this short, and leaves a thread and five descriptors behind for good.

        Only Ctrl-C may do that, since a slow name lookup can hold it up.
        """
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGINT})
            super().term()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


# Plain ints, because arithmetic on pyzmq's enums costs microseconds.
_EVENTS, _RCVMORE, _POLLIN = int(zmq.EVENTS), int(zmq.RCVMORE), int(zmq.POLLIN)
NOBLOCK, _NOBLOCK_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_send = zmq.backend.Socket.send  # without the wrapper that handles draft options

_MONITOR_EVENT = struct.Struct("=HI")
_monitor_numbers = itertools.count()
_BACKLOG = 1024
_DESCRIPTORS_FOR_A_CONTEXT = 16  # it takes 5, and the rest are a margin for other threads
_starting = threading.RLock()


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


def new_context() -> Context:
    """A context whose threads are running. ZeroMQ aborts the process if it finds no descriptors for them."""
    with _starting:
        descriptors.require_spare(_DESCRIPTORS_FOR_A_CONTEXT)
        try:
            context = Context()
        except zmq.ZMQError as error:
            raise _as_os_error(error) from None
        try:
            context.set(zmq.MAX_SOCKETS, 16384)
            _open(context, zmq.PAIR, {}).close()
        except BaseException:
            context.destroy(linger=0)
            raise
    return context


def _as_os_error(error: zmq.ZMQError) -> OSError:
    return descriptors.explained(OSError(error.errno, zmq.strerror(error.errno or 0)))


def _open(context: Context, kind: int, options: Options) -> Socket:
    try:
        sock = context.socket(kind)
    except zmq.ZMQError as error:
        raise _as_os_error(error) from None
    # No high-water marks: they drop messages and starve heartbeats. Credits bound the traffic.
    for option, value in {zmq.LINGER: 0, zmq.SNDHWM: 0, zmq.RCVHWM: 0, **options}.items():
        sock.set(option, value)
    return sock


def _monitor(sock: Socket, endpoint: str, events: int) -> None:
    while True:
        try:
            return sock.monitor(endpoint, events)
        except InterruptedError:
            continue  # pyzmq repeats its other calls after a signal, but not this one
        except zmq.ZMQError as error:
            raise _as_os_error(error) from None


def _has_input(sock: Socket) -> bool:
    return bool(sock.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


def _source_of(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return -1  # the connection was reset as it began


class _Monitored:
    def __init__(self, context: Context, kind: int, options: Options, events: int) -> None:
        endpoint = f"inproc://monitor-{next(_monitor_numbers)}"
        with contextlib.ExitStack() as on_failure:  # a socket left open would keep its context from ending
            self._monitor = on_failure.enter_context(_open(context, zmq.PAIR, {}))
            self.socket = on_failure.enter_context(_open(context, kind, options))
            _monitor(self.socket, endpoint, events)
            self._monitor.connect(endpoint)
            on_failure.pop_all()
        self._ends: descriptors.Ends | None = None
        self.data_fd: int = self.socket.fileno()
        self.event_fds: list[int] = [self._monitor.fileno()]

    def readable(self) -> bool:
        return _has_input(self.socket)

    def close(self) -> None:
        if self._ends is not None:
            descriptors.owned.discard(self._ends)
        # Stopped first: ZeroMQ's I/O thread would block for ever on a monitor that nobody reads.
        self.socket.monitor(None, 0)
        self._monitor.close()
        self.socket.close()

    def _own(self, ends: descriptors.Ends | None) -> None:
        self._ends = ends
        if ends is not None:
            descriptors.owned.add(ends)

    def _events(self) -> Iterator[tuple[int, int]]:
        while _has_input(self._monitor):
            yield _MONITOR_EVENT.unpack(self._monitor.recv_multipart()[0])


class Dial(_Monitored):
    """One outgoing connection. What is sent before it is established waits for it."""

    def __init__(self, context: Context, address: Address, options: Options, attempt: int = 0) -> None:
        # ZeroMQ resolves a name in one family only, so successive attempts take turns.
        ipv6 = address.is_ipv6 or (address.is_name and attempt % 2 == 1)
        # Switching reconnection off would discard what arrived just before the break, so put it off instead.
        fixed: Options = {zmq.RECONNECT_IVL: NEVER_MS, zmq.HANDSHAKE_IVL: 0, zmq.IPV6: ipv6}
        events = (
            zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
        )
        super().__init__(context, zmq.DEALER, fixed | options, events)
        self.connected = False
        self.established = False
        self.ended = False
        self._fd = -1
        try:
            self.socket.connect(f"tcp://{address}")
        except zmq.ZMQError:
            self.ended = True

    @property
    def local_host(self) -> str | None:
        return None if self._ends is None else self._ends[0].host

    @property
    def remote(self) -> Address | None:
        """The numeric address of the other end, while the connection works."""
        works = self.established and not self.ended and not self.socket.closed
        return self._ends[1] if works and self._ends is not None else None

    def live_fd(self) -> int | None:
        """None before the handshake, during which a busy peer is silent, and after the end."""
        return self._fd if self.established and not self.ended else None

    def has_heard(self) -> bool:
        """Whether the other end has begun its handshake, as ZeroMQ does there even while Python is busy."""
        traffic = descriptors.traffic(self._fd) if self.connected and not self.ended else None
        return self.connected if traffic is None else traffic.received > 0

    def read_events(self) -> None:
        for event, value in self._events():
            if event == zmq.EVENT_CONNECTED:
                self.connected, self._fd = True, value
                ends = descriptors.ends_of(value)
                self._own(ends if ends is not None and ends[1] is not None else None)
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.established = True
            else:
                self.ended = True

    def send(self, data: bytes | bytearray) -> None:
        try:  # noqa: SIM105  (contextlib.suppress is slow for this path)
            _send(self.socket, data, NOBLOCK)
        except zmq.Again:
            pass  # the connection has ended, and `read_events` says so


class Port:
    """A listening socket, on which callers wait until a `Router` takes it over. It costs one descriptor."""

    def __init__(self, bind: Address) -> None:
        bind = bind.resolved()
        try:
            family = socket.AF_INET6 if bind.is_ipv6 else socket.AF_INET
            where = socket.getaddrinfo(*bind, family, socket.SOCK_STREAM)[0][4]  # with the scope of a link-local one
            self.socket = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=bind.is_ipv6)
        except ValueError:
            raise OSError(f"cannot listen on {bind}: IPv6 is not available") from None
        except OSError as error:
            error = descriptors.explained(error)
            reason = str(error.strerror).partition(" (while")[0]
            raise OSError(error.errno, f"cannot listen on {bind}: {reason}") from None
        self.socket.setblocking(False)
        self.address = bind._replace(port=self.socket.getsockname()[1])
        descriptors.owned.add((self.address, None))

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            descriptors.owned.discard((self.address, None))
            self.socket.close()


class Router(_Monitored):
    """Incoming connections, each known by an id that is never used again. It needs a context of its own."""

    def __init__(self, context: Context, port: Port, options: Options, security: Security | None) -> None:
        """If this raises, the port is as it was."""
        fixed: Options = {zmq.ROUTER_MANDATORY: 1, zmq.IPV6: port.address.is_ipv6, zmq.USE_FD: port.socket.fileno()}
        # With a ZAP domain, ZeroMQ also turns away its first protocol, which random bytes can pass for.
        secured: Options = {zmq.ZAP_DOMAIN: b"tensorlink"} if security is None else security.listening()
        super().__init__(context, zmq.ROUTER, fixed | secured | options, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._security = security
        try:
            self._zap = _open(context, zmq.REP, {})
        except BaseException:
            super().close()
            raise
        self._zap.bind("inproc://zeromq.zap.01")
        self.event_fds.append(self._zap.fileno())
        self._open_fds: dict[int, list[bytes]] = {}
        self._fd_of: dict[bytes, int] = {}
        self._ended: list[bytes] = []
        self.address = port.address
        port.socket.detach()
        self.socket.bind(f"tcp://{self.address}")
        self._own((self.address, None))

    def read_events(self) -> None:
        while _has_input(self._zap):
            version, request, _, _, _, _, *credentials = self._zap.recv_multipart()
            admitted = self._security is None or self._security.admits(credentials)
            self._zap.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
        for event, fd in self._events():
            if event == zmq.EVENT_ACCEPTED:
                self._open_fds[fd] = []
            else:
                self._ended += self._open_fds.pop(fd, ())

    def next_connection(self) -> bytes:
        """Whose frame is next. Read it, with `read` if it may be that connection's first, and call `end_frame`."""
        return self.socket.recv(NOBLOCK)

    def read(self, connection: bytes) -> bytes:
        if connection in self._fd_of:
            return self.socket.recv(NOBLOCK)
        frame = self.socket.recv(NOBLOCK, copy=False)
        self._meet(connection, _source_of(frame))
        return frame.bytes

    def end_frame(self, connection: bytes) -> bool:
        """False if the frame has parts that were not expected, which would be taken for connection ids."""
        if not self.socket.get(_RCVMORE):
            return True
        self.socket.recv_multipart()
        self.hang_up(connection)
        return False

    def has_ended(self) -> bool:
        return bool(self._ended)

    def ended(self) -> Iterator[bytes]:
        """The connections that have ended. Call it when nothing is readable, so that no frame is left behind.

        Each is forgotten when the next is asked for, so an exception loses none.
        """
        for connection in list(self._ended):
            yield connection
            self._fd_of.pop(connection, None)
            self._ended.remove(connection)

    def send(self, connection: bytes, data: bytes | bytearray) -> None:
        try:
            try:
                _send(self.socket, connection, _NOBLOCK_MORE)
            except zmq.ZMQError as error:
                if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                    return  # the connection has ended, and `ended` says so
                raise
            _send(self.socket, data, NOBLOCK)
        except BaseException:
            # The next frame, to whomever, would go on where this one stopped. A lone last part is ignored.
            self.hang_up(connection)
            _send(self.socket, b"", NOBLOCK)
            raise

    def hang_up(self, connection: bytes) -> None:
        self.read_events()  # the descriptor may have passed to somebody else
        if (fd := self.live_fd(connection)) is not None:
            descriptors.shut_down(fd)

    def traffic(self, connection: bytes) -> descriptors.Traffic | None:
        fd = self.live_fd(connection)
        return None if fd is None else descriptors.traffic(fd)

    def close(self) -> None:
        with contextlib.suppress(zmq.ZMQError):
            super().close()
        self._zap.close()

    def _meet(self, connection: bytes, fd: int) -> None:
        self.read_events()  # so that the end of an earlier connection on this descriptor comes first
        self._fd_of[connection] = fd
        self._open_fds.get(fd, self._ended).append(connection)

    def live_fd(self, connection: bytes) -> int | None:
        fd = self._fd_of.get(connection, -1)
        return fd if self._open_fds.get(fd, [])[-1:] == [connection] else None
