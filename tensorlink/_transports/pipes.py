"""Packets between two processes of one host: a pipe each way, and a Unix socket for passing descriptors.

The socket could carry the packets too, but takes nearly twice as long over each.
"""

import array
import contextlib
import fcntl
import io
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tensorlink_server.protocol import ProtocolError, pack, unpack

from .._progress import Progress
from .base import MAX_FRAME_BYTES

_LENGTH = struct.Struct("<I")
_HEAD = _LENGTH.size
_BUSY_PIPE_BYTES = 256 << 10  # given only to a pipe that has filled, because a user's pipes share an allowance


def send_descriptors(sock: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))], socket.MSG_NOSIGNAL)


def receive_descriptors(sock: socket.socket, size: int, count: int) -> tuple[bytes, Sequence[int]]:
    """Fewer than `count` come if fewer were sent, or if this process has too many files open."""
    fds = array.array("i")
    data, rights, _, _ = sock.recvmsg(size, socket.CMSG_LEN(count * fds.itemsize), socket.MSG_CMSG_CLOEXEC)
    for _, _, packed in rights:
        fds.frombytes(packed)
    return data, fds


class Pipes:
    """One end. It holds its outgoing pipe's reading end too, so that a write can never raise SIGPIPE."""

    def __init__(self, sock: socket.socket, incoming: int, outgoing: int, outgoing_reader: int) -> None:
        self._socket = sock
        self._files = io.FileIO(incoming), io.FileIO(outgoing, "w"), io.FileIO(outgoing_reader)
        self._read_into, self._write = self._files[0].readinto, self._files[1].write  # None where they would block
        self._backlog: deque[bytes | memoryview] = deque()
        self._scratch = memoryview(bytearray(_BUSY_PIPE_BYTES))
        self._partial = bytearray()
        self._progress: Progress | None = None
        self._on_packet: Callable[[Any], None]

    def start(self, progress: Progress, on_readable: Callable[[], object], on_packet: Callable[[Any], None]) -> None:
        """`on_readable` is to call `read`, which calls `on_packet`."""
        self._progress, self._on_packet = progress, on_packet
        progress.watch(self._files[0].fileno(), on_readable)

    def send(self, packet: object) -> None:
        body = pack(packet)
        data = _LENGTH.pack(len(body)) + body
        if self._backlog:
            self._backlog.append(data)
        elif (sent := self._write(data) or 0) < len(data):
            self._begin_backlog(memoryview(data)[sent:])

    def send_descriptor(self, fd: int) -> None:
        """Before the packet that needs it. Raises `OSError` if the peer has gone, or has hundreds yet to take."""
        send_descriptors(self._socket, b"\0", [fd])

    def take_descriptor(self) -> int:
        try:
            _, fds = receive_descriptors(self._socket, 1, 1)
        except BlockingIOError:
            raise ProtocolError("a descriptor is missing") from None
        if not fds:
            raise OSError("too many open files to take a shared memory segment")
        return fds[0]

    def read(self) -> int | None:
        """The number of bytes read: 0 at the end of the stream, and None if nothing has come."""
        scratch = self._scratch
        size = self._read_into(scratch)
        if size:
            if self._partial or size < _HEAD or _LENGTH.unpack_from(scratch)[0] != size - _HEAD:
                self._split(scratch[:size])
            else:  # exactly one packet, as there mostly is
                self._on_packet(unpack(scratch[_HEAD:size]))
        return size

    def close(self) -> None:
        if self._progress is not None:
            self._progress.unwatch(self._files[0].fileno())
            self._progress.unwatch(self._files[1].fileno())
        self._backlog.clear()
        self.close_descriptors()

    def close_descriptors(self) -> None:
        for each in (self._socket, *self._files):
            each.close()

    def _split(self, arrived: memoryview) -> None:
        data, start = self._partial, 0
        data += arrived
        while len(data) - start >= _HEAD and not self._files[0].closed:
            (length,) = _LENGTH.unpack_from(data, start)
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {length} bytes")
            end = start + _HEAD + length
            if end > len(data):
                break
            self._on_packet(unpack(data[start + _HEAD : end]))
            start = end
        del data[:start]

    def _begin_backlog(self, rest: memoryview) -> None:
        assert self._progress is not None
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._files[1], fcntl.F_SETPIPE_SZ, _BUSY_PIPE_BYTES)
        if rest := rest[self._write(rest) or 0 :]:
            self._backlog.append(rest)
            self._progress.watch(self._files[1].fileno(), self._send_backlog, writable=True)

    def _send_backlog(self) -> None:
        assert self._progress is not None
        while self._backlog:
            data = self._backlog.popleft()
            if (sent := self._write(data) or 0) < len(data):
                self._backlog.appendleft(memoryview(data)[sent:])
                return
        self._progress.unwatch(self._files[1].fileno())
