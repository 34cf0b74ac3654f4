"""Packets between two processes of one host: a pipe each way, and a Unix socket for passing descriptors.

The socket could carry the packets too, but takes nearly twice as long over each.
"""

import array
import contextlib
import fcntl
import socket
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from tensorlink_server.wire.descriptors import out_of_descriptors
from tensorlink_server.wire.protocol import ProtocolError

from ..._base.descriptor import Descriptor
from ..._base.limits import MAX_FRAME_BYTES
from ..reactor import Reactor

# The sizes of a packet's frame, payload and note, which follow in that order. It is `Packet` in native.h.
SIZES = struct.Struct("<III")
_HEAD = SIZES.size
_FD_BYTES = array.array("i").itemsize
_READ_BYTES = 256 << 10
_BUSY_PIPE_BYTES = 256 << 10  # given only to a pipe that has filled, because a user's pipes share an allowance


def send_descriptors(sock: socket.socket, data: bytes, fds: Sequence[int]) -> None:
    sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))], socket.MSG_NOSIGNAL)


def receive_descriptors(sock: socket.socket, modes: list[str], size: int) -> tuple[bytes, list[Descriptor]]:
    """Fewer come than there are `modes` if fewer were sent, or if this process has too many files open."""
    data, rights, _, _ = sock.recvmsg(size, socket.CMSG_LEN(len(modes) * _FD_BYTES), socket.MSG_CMSG_CLOEXEC)
    return data, list(map(Descriptor, array.array("i", rights[0][2] if rights else b""), modes))


class Pipes:
    """One end. It holds its outgoing pipe's reading end too, so that a write can never raise SIGPIPE."""

    ring: Any = None

    def __init__(
        self, sock: socket.socket, incoming: Descriptor, outgoing: Descriptor, outgoing_reader: Descriptor
    ) -> None:
        self._socket = sock
        self._incoming, self._outgoing = incoming, outgoing
        self._outgoing_reader = outgoing_reader
        self._read_into: Callable[[memoryview], int | None] = incoming.readinto  # None where they would block
        self._write: Callable[[bytes | memoryview], int | None] = outgoing.write
        self._backlog: deque[bytes | memoryview | Descriptor] = deque()  # data and descriptors
        self._awaited: int | None = None  # what the backlog is waiting for room in
        self._scratch = memoryview(bytearray(_READ_BYTES))
        self._partial = bytearray()
        self._loop: Reactor | None = None
        self._on_readable: Callable[[], object]
        self._on_packet: Callable[[bytes, bytes, bytes], None]
        self._on_failure: Callable[[MemoryError | OSError], None]

    def start(
        self,
        loop: Reactor,
        on_readable: Callable[[], object],
        on_packet: Callable[[bytes, bytes, bytes], None],
        on_failure: Callable[[MemoryError | OSError], None],
    ) -> None:
        """`on_readable` is to call `read`, which calls `on_packet`. `on_failure` hears why sending failed."""
        self._loop, self._on_readable, self._on_packet, self._on_failure = loop, on_readable, on_packet, on_failure
        self._watch(loop)

    def send(self, frame: bytes, payload: bytes, note: bytes) -> None:
        data = b"".join((SIZES.pack(len(frame), len(payload), len(note)), frame, payload, note))
        if self._backlog:
            self._backlog.append(data)
        elif (sent := self._write(data) or 0) < len(data):
            self._backlog.append(memoryview(data)[sent:])
            self._flush()

    def send_descriptor(self, file: Descriptor) -> None:
        """It is there for the next packet's reader to take. It is closed here once it has gone."""
        self._backlog.append(file)
        if len(self._backlog) == 1:
            self._flush()

    def take_descriptor(self) -> Descriptor:
        try:
            _, files = receive_descriptors(self._socket, ["r+"], 1)
        except BlockingIOError:
            raise ProtocolError("a descriptor is missing") from None
        if not files:
            raise out_of_descriptors()
        return files[0]

    def read(self) -> int | None:
        """The number of bytes read: 0 at the end of the stream, and None if nothing has come."""
        size = self._read_into(self._scratch)
        if size and self._partial:
            self._partial += self._scratch[:size]
            with memoryview(self._partial) as data:
                used = self._split(data)
            del self._partial[:used]
        elif size and (used := self._split(self._scratch[:size])) < size:
            self._partial += self._scratch[used:size]
        return size

    def close(self) -> None:
        if self._loop is not None:
            self._loop.unwatch(self._incoming.fileno())
        self.drop_backlog()
        self.close_descriptors()

    def drop_backlog(self) -> None:
        self._await_room(None)
        while self._backlog:
            if isinstance(item := self._backlog.pop(), Descriptor):
                item.close()  # now, since the traceback of a failure may keep it

    def close_descriptors(self) -> None:
        for each in (self._socket, self._incoming, self._outgoing, self._outgoing_reader):
            each.close()

    def _watch(self, loop: Reactor) -> None:
        loop.watch(self._incoming.fileno(), self._on_readable)

    def _split(self, data: memoryview) -> int:
        """Hand on the packets that are whole, and return their size."""
        start = 0
        while len(data) - start >= _HEAD and not self._incoming.closed:
            frame, payload, note = SIZES.unpack_from(data, start)
            if frame + payload + note > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {frame + payload + note} bytes")
            payload_at = start + _HEAD + frame
            note_at = payload_at + payload
            if (end := note_at + note) > len(data):
                break
            self._on_packet(
                data[start + _HEAD : payload_at].tobytes(),
                data[payload_at:note_at].tobytes(),
                data[note_at:end].tobytes() if note else b"",
            )
            start = end
        return start

    def _flush(self) -> None:
        try:
            self._await_room(self._send_backlog())
        except (MemoryError, OSError) as error:
            self._on_failure(error)

    def _send_backlog(self) -> int | None:
        """The descriptor of what is full, if anything is."""
        backlog = self._backlog
        while backlog:
            item = backlog[0]
            if isinstance(item, Descriptor):
                try:
                    send_descriptors(self._socket, b"\0", [item.fileno()])
                except BlockingIOError:
                    return self._socket.fileno()
                except ConnectionError:
                    return None  # the peer has gone, and reading tells why, after its last packets
                backlog.popleft()
                item.close()
            elif (sent := self._write(item) or 0) < len(item):
                backlog[0] = memoryview(item)[sent:]
                return self._on_full()
            else:
                backlog.popleft()
        return None

    def _on_full(self) -> int | None:
        """The descriptor that becomes writable when there is room."""
        if self._awaited is None:
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._outgoing, fcntl.F_SETPIPE_SZ, _BUSY_PIPE_BYTES)
        return self._outgoing.fileno()

    def _await_room(self, fd: int | None) -> None:
        if fd != self._awaited and self._loop is not None:
            if self._awaited is not None:
                self._loop.unwatch(self._awaited)
            if fd is not None:
                self._loop.watch(fd, self._flush, writable=True)
            self._awaited = fd
