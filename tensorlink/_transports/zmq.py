"""Any two clients that can reach each other: ZeroMQ over TCP.

A frame is `[frame, payload]` for a small payload. For a large one it is `[frame, size]`, and chunks follow.
The first is attached to the frame, which saves ZeroMQ's threads a wake-up at each end.
"""

from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import TYPE_CHECKING, Any

from tensorlink_server.wire.protocol import ProtocolError, pack, unpack

from .._base.errors import describe_failure
from .._base.limits import MAX_PAYLOAD_BYTES
from .._base.stats import Route
from .._loop.loop import Loop
from .._memory.blocks import Block
from .._memory.mapping import MEMORY, trim_heap
from .._memory.payload import EMPTY, Inline, Payload
from .._memory.pool import IDLE_SECONDS, Pool
from .base import Frame, Handshake, Link, Transport
from .chunks import CHUNK_BYTES, LendingWriter, Writer
from .progress import Progress, Transfer
from .tcp import Connection

if TYPE_CHECKING:
    from .._accelerator.native import Line

_SLICE_BYTES = 8 * CHUNK_BYTES  # other threads get their turn between two slices
_WORTH_REPORTING = 32 << 10  # as a transfer
_WORTH_TRIMMING = 16 << 20


class ZmqTransport(Transport):
    name = "zmq"
    title = "ZeroMQ"

    def accept(self, handshake: Handshake, has_fallback: bool) -> Link:
        return self.complete(handshake)

    def complete(self, handshake: Handshake) -> Link:
        return ZmqLink(self._loop, self.pool, handshake.connection, handshake.reason)


class ZmqLink(Link):
    def __init__(self, loop: Loop, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(loop, pool, Route(ZmqTransport.name, reason, crosses_network=True))
        self._connection = connection
        self._unsent: deque[Iterator[int]] = deque()  # each sends a frame, or a slice of its payload, at every step
        self._arriving: tuple[Frame, Block] | None = None
        self._unfilled = memoryview(b"")
        self._chunked_bytes, self._chunked_at = 0, 0.0
        self._progress = Progress(connection)
        self._line = connection.open_line()
        self._writer = LendingWriter(connection, self._line) if self._line else Writer(connection)
        connection.on_readable = self._read
        connection.on_end = self.break_off
        loop.links.add(self)

    @property
    def streams(self) -> bool:
        return not self._unsent

    def send(self, frame: Frame, payload: Payload = EMPTY) -> None:
        if payload.inline is not None and not self._unsent:
            self._writer.write(pack((frame, payload.inline)))
            self._connection.after_sending()
        elif not self.closed:
            self._unsent.append(self._messages(frame, payload))
            if len(self._unsent) == 1:
                self._keep_sending()

    def send_more(self) -> bool:
        if not self._unsent:
            return False
        try:
            sent = 0
            while self._unsent and sent < _SLICE_BYTES:
                size = next(self._unsent[0], 0)
                if not size:
                    self._unsent.popleft()
                sent += max(size, CHUNK_BYTES)
            self._connection.after_sending()
        except BaseException as error:
            self._unsent.clear()
            self.break_off(f"was cut off, because writing to it {describe_failure(error)}")
            raise
        return bool(self._unsent)

    def channel_to_write(self) -> Any:
        return None if self._unsent else self._line

    def channel_to_read(self) -> Any:
        return None if self._arriving else self._line

    def transfer(self) -> Transfer | None:
        return self._progress.transfer(len(self._unfilled))

    def tidy(self) -> None:
        self._connection.check_pulse()
        if self._line is not None:
            self._catch_up_with(self._line)
        self._progress.sample()
        if self._chunked_bytes >= _WORTH_TRIMMING and monotonic() - self._chunked_at > IDLE_SECONDS:
            self._chunked_bytes = 0
            trim_heap()  # ZeroMQ's queues of chunks were on it

    def close_in_child(self) -> None:
        self._close_line()

    def _catch_up_with(self, line: "Line") -> None:
        self._connection.frames_read += line.taken
        if line.sent_by_permits > _WORTH_REPORTING:
            self._progress.note_sent(line.sent_by_permits)
        line.taken = line.sent_by_permits = 0
        self._connection.after_sending()  # an exception may have kept a permit from reporting input

    def _close_line(self) -> None:
        if self._line is not None:
            self._line.close()

    def _keep_sending(self) -> None:
        if self.send_more():
            self._loop.post(self._keep_sending)

    def _messages(self, frame: Frame, payload: Payload) -> Iterator[int]:
        """Yields the size of what it has sent, unless that was the last."""
        if payload.inline is not None:
            self._writer.write(pack((frame, payload.inline)))
            return
        self._progress.note_sent(payload.size)
        header: bytes | None = pack((frame, payload.size))
        left = payload.size
        for data in payload.chunks(_SLICE_BYTES):
            self._writer.write_chunks(header, data, payload.is_borrowed)
            header, left = None, left - len(data)
            if left:
                yield len(data)
        if payload.size >= CHUNK_BYTES:
            self._leave_the_cores()
        self._note_chunks(payload.size)

    def _leave_the_cores(self) -> None:
        """To ZeroMQ's threads, which need them now."""
        if self._loop.spinner:
            self._loop.spinner.skip_next()

    def _note_chunks(self, size: int) -> None:
        self._chunked_bytes += size
        self._chunked_at = monotonic()

    def _read(self) -> None:
        try:
            if self._arriving is None:
                self._read_header()
            else:
                self._read_chunk(*self._arriving)
        except BaseException as error:
            self._break_on(error)

    def _read_header(self) -> None:
        header = unpack(self._connection.read())
        frame, payload = header if type(header) is tuple and len(header) == 2 else ((), None)
        if type(payload) is bytes:
            self._on_frame(frame, Inline(payload))
        elif type(payload) is int and 0 < payload <= MAX_PAYLOAD_BYTES and self._connection.has_attachment():
            block = self.pool.allocate(payload)
            self._arriving, self._unfilled = (frame, block), MEMORY[block.address : block.address + payload]
            self._read_chunk(frame, block)
        else:
            raise ProtocolError("not a header")

    def _read_chunk(self, frame: Frame, block: Block) -> None:
        size = self._connection.read_into(self._unfilled[:CHUNK_BYTES])
        if not 0 < size <= min(len(self._unfilled), CHUNK_BYTES):
            raise ProtocolError(f"a chunk of {size} bytes")
        self._unfilled = self._unfilled[size:]
        if self._unfilled:
            self._leave_the_cores()
        else:
            self._arriving, self._unfilled = None, memoryview(b"")
            self._note_chunks(block.size)
            self._on_frame(frame, block)

    def _release(self) -> None:
        self._loop.links.discard(self)
        self._unsent.clear()
        self._arriving, self._unfilled = None, memoryview(b"")
        self._close_line()
        self._connection.close()
