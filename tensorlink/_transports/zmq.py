"""Any two clients that can reach each other: ZeroMQ over TCP.

A frame is `[frame, payload]` for a small payload. For a large one it is `[frame, size]`, and chunks follow.
The first is attached to the frame, which saves ZeroMQ's threads a wake-up at each end.
"""

from collections.abc import Iterator
from time import monotonic

from tensorlink_server.wire.protocol import ProtocolError, pack, unpack

from .._loop.loop import Progress
from .._memory.pool import IDLE_SECONDS, MEMORY, Block, Borrowed, Payload, Pool, Segment, trim_heap
from .._values.layout import MAX_PAYLOAD_BYTES
from .base import Frame, Link, Route
from .tcp import Connection

# Small enough to stay in cache between the copies, and for heartbeats to pass between two on a slow network.
CHUNK_BYTES = 1 << 20
_WORTH_TRIMMING = 16 << 20
_TOO_LARGE_TO_HOLD_TWICE = 256 << 20


class ZmqLink(Link):
    def __init__(self, progress: Progress, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(progress, pool, Route("zmq", reason))
        self._connection = connection
        self._arriving: tuple[Frame, Block] | None = None
        self._unfilled = memoryview(b"")
        self._chunked_bytes, self._chunked_at = 0, 0.0
        connection.on_readable = self._read
        connection.on_end = self.break_off
        progress.links += 1

    @property
    def streams(self) -> bool:
        return True

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        if type(payload) is list:
            self._send_chunks(frame, sum(map(len, payload)), _chunks(payload))
        elif type(payload) is Block:
            self._send_chunks(frame, payload.size, _chunks_of_block(payload))
        else:
            self._connection.send(pack((frame, payload)))
        self._connection.after_sending()

    def tidy(self) -> None:
        if self._chunked_bytes >= _WORTH_TRIMMING and monotonic() - self._chunked_at > IDLE_SECONDS:
            self._chunked_bytes = 0
            trim_heap()  # ZeroMQ's queues of chunks were on it

    def _send_chunks(self, frame: Frame, size: int, chunks: Iterator[memoryview]) -> None:
        send = self._connection.send
        send(pack((frame, size)), next(chunks))
        for chunk in chunks:
            send(chunk)
        if size >= CHUNK_BYTES and self._progress.spinner:
            self._progress.spinner.skip_next()  # ZeroMQ's threads need the cores now
        self._note_chunks(size)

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
            self._on_frame(frame, payload)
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
        if not self._unfilled:
            self._arriving, self._unfilled = None, memoryview(b"")
            self._note_chunks(block.size)
            self._on_frame(frame, block)

    def _release(self) -> None:
        self._progress.links -= 1
        self._arriving, self._unfilled = None, memoryview(b"")
        self._connection.close()


def _chunks(pieces: Borrowed) -> Iterator[memoryview]:
    for piece in pieces:
        for start in range(0, len(piece), CHUNK_BYTES):
            yield piece[start : start + CHUNK_BYTES]


def _chunks_of_block(block: Block) -> Iterator[memoryview]:
    """A very large block's pages go back to the system as fast as ZeroMQ's queue grows."""
    segment, start = block.mapping, block.offset
    assert isinstance(segment, Segment)
    for chunk in _chunks([block.view()]):
        yield chunk
        if block.size >= _TOO_LARGE_TO_HOLD_TWICE:
            segment.release_pages(start, start + len(chunk))
        start += len(chunk)
