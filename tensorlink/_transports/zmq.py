"""Any two clients that can reach each other: ZeroMQ over TCP.

A frame is `[frame, payload]` for a small payload. For a large one it is `[frame, size]`, and chunks follow.
"""

from time import monotonic

from tensorlink_server.protocol import ProtocolError, pack, unpack

from .._memory import IDLE_SECONDS, Block, Borrowed, Payload, Pool, Segment, trim_heap
from .._progress import Progress
from .._values.layout import MAX_PAYLOAD_BYTES
from .base import Frame, Link, Route
from .tcp import Connection

ONE_FRAME_BYTES = 96 << 10  # up to here, a second frame costs more than the copies that it saves
# Small enough to stay in cache between the copies, and for heartbeats to pass between two on a slow network.
CHUNK_BYTES = 1 << 20
_WORTH_TRIMMING = 16 << 20
_TOO_LARGE_TO_HOLD_TWICE = 256 << 20


class ZmqLink(Link):
    def __init__(self, progress: Progress, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(progress, pool, Route("zmq", reason))
        self.streams = True
        self._connection = connection
        self._arriving: tuple[Frame, Block] | None = None
        self._unfilled = memoryview(b"")
        self._chunked_bytes, self._chunked_at = 0, 0.0
        connection.on_readable = self._read
        connection.on_end = self.break_off
        progress.links += 1

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        if type(payload) is list:
            self._send_pieces(frame, payload)
        elif type(payload) is not Block:
            self._connection.send(pack((frame, payload)))
        elif payload.size < _TOO_LARGE_TO_HOLD_TWICE:
            self._send_pieces(frame, [payload.view()])
        else:
            self._send_and_discard(frame, payload)
        self._connection.after_sending()

    def tidy(self) -> None:
        if self._chunked_bytes >= _WORTH_TRIMMING and monotonic() - self._chunked_at > IDLE_SECONDS:
            self._chunked_bytes = 0
            trim_heap()  # ZeroMQ's queues of chunks were on it

    def _send_pieces(self, frame: Frame, pieces: Borrowed) -> None:
        send, size = self._connection.send, sum(map(len, pieces))
        if size <= ONE_FRAME_BYTES and len(pieces) == 1:
            send(pack((frame, pieces[0])))
            return
        send(pack((frame, size)))
        for piece in pieces:
            for start in range(0, len(piece), CHUNK_BYTES):
                send(piece[start : start + CHUNK_BYTES])
        self._note_chunks(size)

    def _send_and_discard(self, frame: Frame, block: Block) -> None:
        """The block's pages go back to the system as fast as ZeroMQ's queue grows."""
        view, segment = block.view(), block.mapping
        assert isinstance(segment, Segment)
        self._connection.send(pack((frame, block.size)))
        for start in range(0, block.size, CHUNK_BYTES):
            chunk = view[start : start + CHUNK_BYTES]
            self._connection.send(chunk)
            segment.release_pages(block.offset + start, block.offset + start + len(chunk))
        self._note_chunks(block.size)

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
        elif type(payload) is int and 0 < payload <= MAX_PAYLOAD_BYTES:
            block = self.pool.allocate(payload)
            self._arriving, self._unfilled = (frame, block), block.view()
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
