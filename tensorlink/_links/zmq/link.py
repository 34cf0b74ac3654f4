"""A link on one ZeroMQ connection.

A packet is the sizes of a frame and its payload, the frame, and the payload if that is small. A large one follows in
chunks. The first is attached to the packet, which saves ZeroMQ's threads a wake-up at each end. A payload that fits
in one chunk must come in one, since a channel takes the attachment for all of it.
"""

import struct
from collections import deque
from collections.abc import Iterator
from time import monotonic

from tensorlink_server.wire.protocol import ProtocolError

from ..._base.limits import INLINE_BYTES, MAX_PAYLOAD_BYTES
from ..._base.stats import Route
from ..._memory.blocks import Block
from ..._memory.mapping import MEMORY, trim_heap
from ..._memory.payload import EMPTY, Borrowed, Inline, Payload
from ..._memory.pool import IDLE_SECONDS, Pool
from ..base import Handshake, Link, Transport
from ..reactor import Reactor
from .chunks import CHUNK_BYTES, LendingWriter, Writer, line_on
from .connections import Connection
from .progress import Progress, Transfer

_SIZES = struct.Struct("<IQ")
_SLICE_BYTES = 8 * CHUNK_BYTES  # other threads get their turn between two slices
_WORTH_TRIMMING = 16 << 20


class ZmqTransport(Transport):
    name = "zmq"
    title = "ZeroMQ"

    def accept(self, handshake: Handshake, has_fallback: bool) -> Link:
        return self.complete(handshake)

    def complete(self, handshake: Handshake) -> Link:
        return ZmqLink(self._loop, self.pool, handshake.connection, handshake.reason)


class ZmqLink(Link):
    def __init__(self, loop: Reactor, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(loop, pool, Route(ZmqTransport.name, reason, crosses_network=True))
        self._connection = connection
        self._unsent: deque[Iterator[int]] = deque()  # each sends a frame, or a slice of its payload, at every step
        self._arriving: list[tuple[bytes, Block]] = []  # the frame whose chunks are coming, if any
        self._unfilled = memoryview(b"")
        self._chunked_bytes, self._chunked_at = 0, 0.0
        self._progress = Progress(connection)
        self.wire = line = line_on(connection)
        self._writer = LendingWriter(connection, line) if line else Writer(connection)
        if line is not None:
            line.before_writing.append(self._unsent)
            line.before_reading.append(self._arriving)
            self.route.is_accelerated = True
        self._can_send = True
        connection.on_readable = self._read
        connection.on_end = self.break_off
        loop.links.add(self)

    @property
    def streams(self) -> bool:
        return not self._unsent

    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        if not self._can_send:
            return
        if payload.inline is None or self._unsent:
            self._unsent.append(self._messages(frame, payload))
            if len(self._unsent) == 1:
                self._keep_sending()
            return
        try:
            self._writer.write(b"".join((_SIZES.pack(len(frame), payload.size), frame, payload.inline)))
            self._connection.after_sending()
        except (MemoryError, OSError) as error:
            self._fail_to_send(error)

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
        except (MemoryError, OSError) as error:
            self._fail_to_send(error)
        return bool(self._unsent)

    def transfer(self) -> Transfer | None:
        return self._progress.transfer(len(self._unfilled))

    def tidy(self) -> None:
        self._connection.check_pulse()
        if (line := self.wire) is not None:
            self._connection.frames_read += line.taken
            self._progress.note_sent(line.sent_directly if line.sent_directly > INLINE_BYTES else 0)
            line.taken = line.sent_directly = 0
            self._connection.after_sending()  # a signal may have kept the line from reporting input
        self._progress.sample()
        if self._chunked_bytes >= _WORTH_TRIMMING and monotonic() - self._chunked_at > IDLE_SECONDS:
            self._chunked_bytes = 0
            trim_heap()  # ZeroMQ's queues of chunks were on it

    def close_in_child(self) -> None:
        self._stop_sending()

    def _stop_sending(self) -> None:
        self._can_send = False
        self._unsent.clear()
        if self.wire is not None:
            self.wire.close()

    def _fail_to_send(self, error: MemoryError | OSError) -> None:
        self._stop_sending()
        super()._fail_to_send(error)

    def _keep_sending(self) -> None:
        if self.send_more():
            self._loop.post(self._keep_sending)

    def _messages(self, frame: bytes, payload: Payload) -> Iterator[int]:
        """Yields the size of what it has sent, unless that was the last."""
        packet = _SIZES.pack(len(frame), payload.size) + frame
        if payload.inline is not None:
            self._writer.write(packet + payload.inline)
            return
        self._progress.note_sent(payload.size)
        if payload.size <= CHUNK_BYTES and len(pieces := payload.pieces()) > 1:
            payload = Borrowed([memoryview(b"".join(pieces))], None)  # lent, so as not to be copied again
        header: bytes | None = packet
        left = payload.size
        for data in payload.chunks(_SLICE_BYTES):
            self._writer.write_chunks(header, data, payload.is_borrowed)
            header, left = None, left - len(data)
            if left:
                yield len(data)
        if payload.size >= CHUNK_BYTES:
            self._loop.leave_the_cores()
        self._note_chunks(payload.size)

    def _note_chunks(self, size: int) -> None:
        self._chunked_bytes += size
        self._chunked_at = monotonic()

    def _read(self) -> None:
        try:
            if not self._arriving:
                self._read_packet()
            else:
                self._read_chunk(*self._arriving[0])
        except (ProtocolError, MemoryError, OSError) as error:
            self._fail_to_read(error)

    def _read_packet(self) -> None:
        packet = self._connection.read()
        frame_size, size = _SIZES.unpack_from(packet) if len(packet) >= _SIZES.size else (0, 0)
        end = _SIZES.size + frame_size
        frame = packet[_SIZES.size : end]
        if len(packet) == end + size:
            self._on_frame(frame, Inline(packet[end:]))
        elif len(packet) == end and size <= MAX_PAYLOAD_BYTES and self._connection.has_attachment():
            block = self.pool.allocate(size)
            self._arriving[:], self._unfilled = [(frame, block)], MEMORY[block.address : block.address + size]
            self._read_chunk(frame, block)
        else:
            raise ProtocolError("not a packet")

    def _read_chunk(self, frame: bytes, block: Block) -> None:
        size = self._connection.read_into(self._unfilled[:CHUNK_BYTES])
        if not 0 < size <= min(len(self._unfilled), CHUNK_BYTES):
            raise ProtocolError(f"a chunk of {size} bytes")
        self._unfilled = self._unfilled[size:]
        if self._unfilled:
            self._loop.leave_the_cores()
        else:
            self._arriving[:], self._unfilled = [], memoryview(b"")
            self._note_chunks(block.size)
            self._on_frame(frame, block)

    def _release(self) -> None:
        self._loop.links.discard(self)
        self._arriving[:], self._unfilled = [], memoryview(b"")
        self._stop_sending()
        self._connection.close()
