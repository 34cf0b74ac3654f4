"""Sends the caller's own memory over ZeroMQ, for as long as the network keeps up.

A loan cannot be recalled, and `send` must not wait for a slow or frozen peer. So a chunk is lent only if the system's
buffer has room for it and for all that is queued before it. ZeroMQ's thread then writes it whatever the network does.
"""

import itertools
import time
from typing import TYPE_CHECKING

from tensorlink_server.wire import descriptors

from .tcp import Connection

if TYPE_CHECKING:
    from .._accelerator.native import Line

_WORTH_LENDING = 256 << 10  # a smaller copy costs less than the wait for ZeroMQ's thread
_LEAST_RATE = 350e6  # in bytes a second; a slower network is not waited for
_PAUSE = 50e-6
_LOOK_INTERVAL = 0.01


class Lender:
    def __init__(self, connection: Connection, line: "Line") -> None:
        self._connection = connection
        self._line = line

    def send(self, header: bytes | None, chunk: memoryview, may_lend: bool) -> None:
        """However it ends, ZeroMQ no longer reads the chunk afterwards."""
        if not (may_lend and len(chunk) >= _WORTH_LENDING and self._find_room(len(chunk))):
            self._line.send_chunk(header, chunk, False)
            return
        try:
            self._line.send_chunk(header, chunk, True)
            self._await_return()
        except BaseException:
            self._await_return()
            raise

    def _find_room(self, size: int) -> bool:
        fd, line = self._connection.live_fd(), self._line
        if fd is None:
            return False
        limit, used = descriptors.send_buffer(fd)
        unconfirmed = line.queued if line.wait(0) else 0  # only a chunk's return shows that the queue has emptied
        is_worth_waiting = unconfirmed + size <= limit and line.queued <= 2 * size
        deadline = time.monotonic() + size / _LEAST_RATE
        while used + line.queued + size > limit:
            if not is_worth_waiting or time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE)
            limit, used = descriptors.send_buffer(fd)
        return True

    def _await_return(self) -> None:
        """It takes long only if the connection ends meanwhile, or the system has run out of memory for sockets."""
        connection = self._connection
        for looks in itertools.count():
            if self._line.wait(_LOOK_INTERVAL):
                return
            connection.look_for_end()
            if (fd := connection.live_fd()) is None:
                return
            if looks * _LOOK_INTERVAL > max(connection.patience, 1):
                descriptors.shut_down(fd)
