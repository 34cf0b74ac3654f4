"""The two ways of giving ZeroMQ a link's frames: by copying, and through the accelerator, which can lend it memory."""

import functools
import itertools
from typing import TYPE_CHECKING

import zmq

from tensorlink_server.wire import descriptors

from ... import _channel
from .connections import Connection, Indirect

if TYPE_CHECKING:
    from ..._channel.native import Line

CHUNK_BYTES = 1 << 20  # small enough to stay in cache between the copies; also in native.h

_LOOK_INTERVAL = 0.01


class Writer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def write(self, data: bytes) -> None:
        self._connection.send(data)

    def write_chunks(self, header: bytes | None, data: memoryview, may_lend: bool) -> None:
        """The first is attached to the header. However it ends, ZeroMQ no longer reads `data` afterwards."""
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            if header is None or start:
                self._connection.send(chunk)
            else:
                self._connection.send(header, chunk)


class LendingWriter(Writer):
    def __init__(self, connection: Connection, line: "Line") -> None:
        super().__init__(connection)
        self._line = line

    def write(self, data: bytes) -> None:
        self._line.sent += len(data)
        self._connection.send(data)

    def write_chunks(self, header: bytes | None, data: memoryview, may_lend: bool) -> None:
        may_lend = may_lend and self._connection.live_fd() is not None  # else the end could not be told from a delay
        try:
            self._line.send_chunks(header, data, may_lend)
        finally:
            self._await_loans()

    def _await_loans(self) -> None:
        """It takes long only if the connection ends meanwhile, or the system has run out of memory for sockets."""
        connection = self._connection
        for looks in itertools.count():
            if self._line.await_loans(_LOOK_INTERVAL):
                return
            connection.catch_up()
            if (fd := connection.live_fd()) is None:
                return
            if looks * _LOOK_INTERVAL > max(connection.patience, 1):
                descriptors.shut_down(fd)


def line_on(connection: Connection) -> "Line | None":
    """The connection's wire, if there is an accelerator. A frame must have been read from it."""
    connection.catch_up()  # the news of the handshake may not have been read yet
    if isinstance(connection.direct, Indirect) or (fd := connection.live_fd()) is None:
        return None
    # Nothing is lent for encrypting. The result would wait for the socket in a place where it cannot be counted.
    limit = 0 if connection.socket.get(zmq.MECHANISM) == zmq.CURVE else _unsent_limit()
    return _channel.native.Line(connection.direct, connection.identity, fd, limit)


@functools.cache
def _unsent_limit() -> int:
    """The unsent bytes from which Linux calls a socket full. Elsewhere it is 0, so that nothing is lent."""
    try:
        with open("/proc/sys/net/ipv4/tcp_notsent_lowat", "rb") as setting:
            return int(setting.read()) % (1 << 32)  # older kernels show "no limit" as -1
    except OSError:
        return 0
