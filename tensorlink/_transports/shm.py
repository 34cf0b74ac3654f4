"""Two processes on one host: the sender lends a block of its pool, and the receiver's tensor is that block.

Only payloads lie in shared memory. A Unix socket carries the rest, as length-prefixed
`[frame, payload, returned]`: the payload is bytes or `[segment, offset, size]`, and `returned` lists the
loans that this end has finished with. A segment's descriptor travels with the first loan from it.
"""

import array
import ctypes
import fcntl
import os
import socket
import struct
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorlink_server.protocol import ProtocolError, pack, unpack

from .._memory import Block, Mapping, Payload, Pool, Segment
from .._progress import Progress
from .base import MAX_FRAME_BYTES, Frame, Link, Route
from .tcp import Connection

_LENGTH = struct.Struct("<I")
_READ_BYTES = 256 << 10
_SOCKET_BUFFER_BYTES = 1 << 20
_ANCILLARY_BYTES = socket.CMSG_SPACE(4)
_RECEIVE_FLAGS = int(getattr(socket, "MSG_CMSG_CLOEXEC", 0))
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))
_TRUNCATED = int(socket.MSG_CTRUNC)


class ShmLink(Link):
    def __init__(self, progress: Progress, pool: Pool, sock: socket.socket, watch: Connection) -> None:
        """`watch` is the connection that the pair met on. Its heartbeats notice a frozen peer."""
        super().__init__(progress, pool, Route("shm"))
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._socket = sock
        self._watch = watch
        self._backlog: deque[tuple[bytes | memoryview, int]] = deque()  # each with a descriptor, or -1
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()

        self._shown: dict[int, Segment] = {}  # our segments that the peer has mapped
        self._lent: dict[int, Block] = {}
        self._loans_made = 0

        self._mapped: dict[int, Mapping] = {}  # the peer's segments
        self._descriptors: deque[int] = deque()
        self._returns: deque[tuple[int, bool]] = deque()
        self._loans_taken = 0

    def start(self, on_frame: Callable[[Frame, Payload], None], on_break: Callable[[str], None]) -> None:
        super().start(on_frame, on_break)
        self._watch.on_readable = self._watch.read
        self._watch.on_end = self._watch_ended
        self._progress.watch(self._socket.fileno(), self._on_ready)
        self._progress.links += 1

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        if self.closed:
            return
        if not isinstance(payload, Block):
            self._write(frame, payload)
            return
        segment = payload.mapping
        if not isinstance(segment, Segment) or segment.fd < 0:  # captured for a route that has since changed
            original, payload = payload, self.pool.allocate(payload.size)
            ctypes.memmove(payload.address, original.address, original.size)
            segment = payload.mapping
            assert isinstance(segment, Segment)
        self._lent[self._loans_made] = payload
        self._loans_made += 1
        fd = -1 if segment.number in self._shown else segment.fd
        self._shown[segment.number] = segment
        self._write(frame, (segment.number, payload.offset, payload.size), fd)

    def tidy(self) -> None:
        for number in [number for number, segment in self._shown.items() if segment.dropped]:
            del self._shown[number]
            self._write(None, number)
        if self._returns:
            self._write(None, None)

    def _write(self, frame: Frame | None, payload: object, fd: int = -1) -> None:
        returns = self._returns
        returned = [returns.popleft() for _ in range(len(returns))] if returns else ()
        body = pack((frame, payload, returned))
        data = _LENGTH.pack(len(body)) + body
        if self._backlog:
            self._backlog.append((data, fd))
        elif rest := self._try_to_send(data, fd):
            self._backlog.append(rest)
            self._progress.watch(self._socket.fileno(), self._on_ready, writable=True)

    def _try_to_send(self, data: bytes | memoryview, fd: int) -> tuple[bytes | memoryview, int] | None:
        """What is left to send, if anything."""
        try:
            if fd < 0:
                sent = self._socket.send(data, _SEND_FLAGS)
            else:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))
                sent = self._socket.sendmsg([data], [rights], _SEND_FLAGS)
        except BlockingIOError:
            return data, fd
        except OSError:
            # Both ends then read what had arrived, and find the end of the stream.
            self._socket.shutdown(socket.SHUT_RDWR)
            return None
        return (memoryview(data)[sent:], -1) if sent < len(data) else None

    def _on_ready(self) -> None:
        try:
            if self._backlog:
                self._send_backlog()
            self._read()
        except BaseException as error:
            self._break_on(error)

    def _send_backlog(self) -> None:
        while self._backlog:
            if rest := self._try_to_send(*self._backlog.popleft()):
                self._backlog.appendleft(rest)
                return
        self._progress.watch(self._socket.fileno(), self._on_ready)

    def _read(self) -> bool:
        """False if there was nothing to read."""
        try:
            size, rights, flags, _ = self._socket.recvmsg_into([self._scratch], _ANCILLARY_BYTES, _RECEIVE_FLAGS)
        except BlockingIOError:
            return False
        except ConnectionError:
            size, rights, flags = 0, [], 0
        for _, _, packed in rights:
            self._descriptors.extend(array.array("i", packed))
        if flags & _TRUNCATED:
            raise OSError("too many open files to take a shared memory segment")
        if not size:
            self.break_off()
            return False
        if not self._partial and size > _LENGTH.size and _LENGTH.unpack_from(self._scratch)[0] == size - _LENGTH.size:
            self._take(unpack(self._scratch[_LENGTH.size : size]))  # exactly one frame, as there mostly is
            return True
        data: Any = self._scratch[:size]
        if self._partial:
            self._partial += data
            data = self._partial
        start = 0
        while len(data) - start >= _LENGTH.size and not self.closed:
            (length,) = _LENGTH.unpack_from(data, start)
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {length} bytes")
            end = start + _LENGTH.size + length
            if end > len(data):
                break
            self._take(unpack(data[start + _LENGTH.size : end]))
            start = end
        if data is self._partial:
            del self._partial[:start]
        elif start < size:
            self._partial += data[start:]
        return True

    def _take(self, packet: Any) -> None:
        try:
            frame, payload, returned = packet
            for loan, reusable in returned:
                block = self._lent.pop(loan)
                if not reusable:
                    block.abandon()
            if frame is None:
                self._mapped.pop(payload, None)
                return
            if type(payload) is not bytes:
                payload = self._borrow(*payload)
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(f"not a packet: {error!r:.200}") from None
        self._on_frame(frame, payload)

    def _borrow(self, number: int, offset: int, size: int) -> Block:
        mapping = self._mapped.get(number)
        if mapping is None:
            mapping = self._mapped[number] = _map_sealed(self._descriptors.popleft())
        if type(offset) is not int or type(size) is not int or not 0 <= offset < offset + size <= mapping.size:
            raise ValueError("a block outside its segment")
        self._loans_taken += 1
        return Block(mapping, offset, size, self._returns, self._loans_taken - 1)

    def _watch_ended(self) -> None:
        try:
            while not self.closed and self._read():
                pass
        except BaseException as error:
            self._break_on(error)
        self.break_off()

    def close_in_child(self) -> None:
        self._socket.close()

    def _release(self) -> None:
        self._progress.links -= 1
        self._progress.unwatch(self._socket.fileno())
        self._socket.close()
        self._watch.close()
        for block in self._lent.values():
            block.abandon()  # the peer's tensors outlive the link
        while self._descriptors:
            os.close(self._descriptors.pop())
        for held in (self._lent, self._shown, self._mapped, self._backlog):
            held.clear()


def _map_sealed(fd: int) -> Mapping:
    try:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("a segment that can shrink")
        return Mapping(os.fstat(fd).st_size, fd)
    finally:
        os.close(fd)
