"""Any two clients that can reach each other: ZeroMQ over TCP.

A frame is `[frame, payload]` for a small payload. For a large one it is `[frame, size]`, and chunks follow.
"""

from tensorlink_server.protocol import ProtocolError, pack, unpack

from .._memory import Block, Payload, Pool
from .._progress import Progress
from .._values.layout import MAX_PAYLOAD_BYTES
from .base import Frame, Link, Route
from .tcp import Connection

# Small enough to stay in cache between the copies, and for heartbeats to pass between two on a slow network.
CHUNK_BYTES = 256 << 10


class ZmqLink(Link):
    def __init__(self, progress: Progress, pool: Pool, connection: Connection, reason: str | None) -> None:
        super().__init__(progress, pool, Route("zmq", reason))
        self._connection = connection
        self._arriving: tuple[Frame, Block] | None = None
        self._unfilled = memoryview(b"")
        connection.on_readable = self._read
        connection.on_end = self.break_off

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        connection = self._connection
        if not isinstance(payload, Block):
            connection.send(pack((frame, payload)))
        else:
            connection.send(pack((frame, payload.size)))
            view = payload.view()
            for start in range(0, payload.size, CHUNK_BYTES):
                connection.send(view[start : start + CHUNK_BYTES])
        connection.after_sending()

    def _read(self) -> None:
        try:
            if self._arriving is None:
                self._read_header()
            else:
                self._read_chunk(*self._arriving)
        except BaseException as error:
            self._break_on(error)

    def _read_header(self) -> None:
        match unpack(self._connection.read()):
            case (tuple() as frame, bytes() as payload):
                self._on_frame(frame, payload)
            case (tuple() as frame, int() as size) if 0 < size <= MAX_PAYLOAD_BYTES:
                block = self.pool.allocate(size)
                self._arriving, self._unfilled = (frame, block), block.view()
            case _:
                raise ProtocolError("not a header")

    def _read_chunk(self, frame: Frame, block: Block) -> None:
        size = self._connection.read_into(self._unfilled[:CHUNK_BYTES])
        if not 0 < size <= min(len(self._unfilled), CHUNK_BYTES):
            raise ProtocolError(f"a chunk of {size} bytes")
        self._unfilled = self._unfilled[size:]
        if not self._unfilled:
            self._arriving, self._unfilled = None, memoryview(b"")
            self._on_frame(frame, block)

    def _release(self) -> None:
        self._arriving, self._unfilled = None, memoryview(b"")
        self._connection.close()
