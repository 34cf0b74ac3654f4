"""A link over ZeroMQ.

A packet is the sizes of a frame and its payload, the frame, and the payload if that is no larger than a chunk. A larger
one follows in chunks. Each is one record of the link's tether, which sees to it that all arrive once and in order.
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
from ..._memory.payload import EMPTY, Inline, Payload
from ..._memory.pool import IDLE_SECONDS, Pool
from ..base import Handshake, TetheredLink, Transport
from ..reactor import Reactor
from .progress import Transfer
from .stream import CHUNK, CHUNK_BYTES, PACKET, Bytes
from .tether import NO_ROOM, Tether

_SIZES = struct.Struct("<IQ")
_SLICE_BYTES = 2 * CHUNK_BYTES  # other threads get their turn between two slices
_WINDOW = 8  # chunks on their way, beyond which a fast network gains nothing
_WORTH_TRIMMING = 4 << 20


class ZmqTransport(Transport):
    name = "zmq"
    title = "ZeroMQ"

    def accept(self, handshake: Handshake, has_fallback: bool) -> "ZmqLink":
        return self.complete(handshake)

    def complete(self, handshake: Handshake) -> "ZmqLink":
        return ZmqLink(self._loop, self.pool, handshake.tether, handshake.reason)


class ZmqLink(TetheredLink):
    def __init__(self, loop: Reactor, pool: Pool, tether: Tether, reason: str | None) -> None:
        route = Route(ZmqTransport.name, reason, crosses_network=True, is_accelerated=tether.line is not None)
        super().__init__(loop, pool, route, tether)
        self._unsent: deque[Iterator[int]] = deque()  # each sends a frame, or a chunk of its payload, at every step
        self._arriving: list[tuple[bytes, Block]] = []  # the frame whose chunks are coming, if any
        self._chunked_bytes, self._chunked_at = 0, 0.0
        self._can_send = True
        self.wire = tether.line
        if self.wire is not None:
            self.wire.before_writing.append(self._unsent)
            self.wire.before_reading.append(self._arriving)
        tether.on_record, tether.on_failure, tether.on_end = self._on_record, self._fail_to_read, self.break_off
        loop.links.add(self)

    @property
    def streams(self) -> bool:
        return not self._unsent

    @property
    def is_ahead(self) -> bool:
        return len(self._tether.stream.kept) > _WINDOW

    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        if not self._can_send:
            return
        if payload.size > CHUNK_BYTES or self._unsent:
            self._unsent.append(self._records(frame, payload))
            if len(self._unsent) == 1:
                self._keep_sending(is_lent=payload.is_borrowed)
            return
        try:
            self._write_whole(frame, payload)
        except (MemoryError, OSError) as error:
            self._fail_to_send(error)

    def send_more(self) -> bool:
        try:
            sent = 0
            while self._unsent and sent < _SLICE_BYTES:
                size = next(self._unsent[0], 0)
                if not size:
                    self._unsent.popleft()
                sent += max(size, INLINE_BYTES)
        except (MemoryError, OSError) as error:
            self._fail_to_send(error)
        return bool(self._unsent)

    def transfer(self) -> Transfer | None:
        tether, stream = self._tether, self._tether.stream
        if tether.is_resuming:
            return None
        return tether.progress.transfer(stream.received, len(tether.unfilled), sum(map(len, stream.kept)))

    def tidy(self) -> None:
        self._tether.tidy()
        if self._chunked_bytes and monotonic() - self._chunked_at > IDLE_SECONDS and not self._tether.stream.awaits_ack:
            self._tether.stream.spare.clear()
            if self._chunked_bytes >= _WORTH_TRIMMING:
                trim_heap()  # the records were on it, and ZeroMQ's queues
            self._chunked_bytes = 0

    def close_in_child(self) -> None:
        self._stop_sending()

    def _stop_sending(self) -> None:
        self._can_send = False
        self._unsent.clear()
        if self.wire is not None:
            self.wire.before_writing.append([None])  # a queue that never empties

    def _fail_to_send(self, error: MemoryError | OSError) -> None:
        self._stop_sending()
        super()._fail_to_send(error)

    def _keep_sending(self, is_lent: bool = False) -> None:
        """Whoever has lent the memory sends the rest at its own pace, and then what has queued up behind."""
        if self.send_more() and not is_lent:
            self._loop.post(self._keep_sending)

    def _write_whole(self, frame: bytes, payload: Payload) -> None:
        pieces = payload.pieces() if payload.inline is None else (payload.inline,)
        self._tether.write(PACKET, (_SIZES.pack(len(frame), payload.size), frame, *pieces))

    def _records(self, frame: bytes, payload: Payload) -> Iterator[int]:
        """Yields the size of what it has sent, unless that was the last."""
        if payload.size <= CHUNK_BYTES:
            self._write_whole(frame, payload)
            return
        self._tether.write(PACKET, (_SIZES.pack(len(frame), payload.size), frame))
        left = payload.size
        for chunk in payload.chunks(CHUNK_BYTES):
            self._tether.write(CHUNK, (chunk,))
            if left := left - len(chunk):
                yield len(chunk)
        self._loop.leave_the_cores()
        self._note_chunks(payload.size)

    def _note_chunks(self, size: int) -> None:
        self._chunked_bytes += size
        self._chunked_at = monotonic()

    def _on_record(self, kind: int, body: Bytes) -> None:
        if kind == CHUNK:
            self._on_chunk(len(body))
            return
        frame_size, size = _SIZES.unpack_from(body) if len(body) >= _SIZES.size else (0, 0)
        end = _SIZES.size + frame_size
        is_whole = len(body) == end + size
        if self._arriving or not (is_whole or (len(body) == end and size <= MAX_PAYLOAD_BYTES)):
            raise ProtocolError("not a packet")
        frame = bytes(body[_SIZES.size : end])
        if is_whole and size <= INLINE_BYTES:
            self._on_frame(frame, Inline(bytes(body[end:])))
            return
        block = self.pool.allocate(size)
        memory = MEMORY[block.address : block.address + size]
        if is_whole:
            memory[:] = body[end:]
            self._on_frame(frame, block)
        else:
            self._arriving[:], self._tether.unfilled = [(frame, block)], memory

    def _on_chunk(self, size: int) -> None:
        self._tether.unfilled = self._tether.unfilled[size:]
        if self._tether.unfilled:
            self._loop.leave_the_cores()
        else:
            (frame, block), self._tether.unfilled = self._arriving.pop(), NO_ROOM
            self._note_chunks(block.size)
            self._on_frame(frame, block)

    def _release(self) -> None:
        self._loop.links.discard(self)
        self._stop_sending()
        self._tether.close()
        self._arriving.clear()
