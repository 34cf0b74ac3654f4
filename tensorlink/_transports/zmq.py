"""Any two clients that can reach each other: ZeroMQ over TCP.

A frame is `[frame, payload]` for a small payload. For a large one it is `[frame, size]`, and chunks follow.
"""

from time import monotonic

from tensorlink_server.protocol import ProtocolError, pack, unpack

from .._memory import IDLE_SECONDS, Block, Payload, Pool, trim_heap
from .._progress import Progress
from .._values.layout import MAX_PAYLOAD_BYTES
from .base import Frame, Link, Route
from .tcp import Connection

ONE_FRAME_BYTES = 96 << 10  # up to here, a second frame costs more than the copies that it saves
# Small enough to stay in cache between the copies, and for heartbeats to pass between two on a slow network.
CHUNK_BYTES = 1 << 20
_WORTH_TRIMMING = 16 << 20


class ZmqLink(Link):
    streams = True

    def __init__(self, progress: Progress, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(progress, pool, Route("zmq", reason))
        self._connection = connection
        self._arriving: tuple[Frame, Block] | None = None
        self._unfilled = memoryview(b"")
        self._chunked_bytes, self._chunked_at = 0, 0.0
        connection.on_readable = self._read
        connection.on_end = self.break_off
        progress.links += 1

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        connection = self._connection
        view = payload.view() if isinstance(payload, Block) else payload
        if isinstance(view, memoryview) and len(view) > ONE_FRAME_BYTES:
            connection.send(pack((frame, len(view))))
            for start in range(0, len(view), CHUNK_BYTES):
                connection.send(view[start : start + CHUNK_BYTES])
            self._note_chunks(len(view))
        else:
            connection.send(pack((frame, view)))
        connection.after_sending()

    def tidy(self) -> None:
        if self._chunked_bytes >= _WORTH_TRIMMING and monotonic() - self._chunked_at > IDLE_SECONDS:
            self._chunked_bytes = 0
            trim_heap()  # ZeroMQ's queues of chunks were on it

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
