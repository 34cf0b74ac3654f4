"""Two processes on one host: the sender lends a block of its pool, and the receiver's tensor is that block.

Only payloads lie in shared memory. Pipes carry the rest, as `[frame, payload, returned]`: the payload is bytes or
`[segment, offset, size]`, and `returned` lists the loans that this end has finished with. A segment's descriptor
travels with the first loan from it. With no frame, the payload is nil or a segment to unmap.
"""

import fcntl
import os
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from ..._base.stats import Route
from ..._loop.loop import Loop
from ..._memory.mapping import Mapping
from ..._memory.payload import EMPTY, Inline, Payload
from ..._memory.pool import WORTH_RECLAIMING_BYTES, Block, Pool, Segment
from ..base import Frame, Link
from ..tcp import Connection
from .pipes import Pipes

NAME = "shm"


class ShmLink(Link):
    def __init__(self, loop: Loop, pool: Pool, pipes: Pipes, watch: Connection) -> None:
        """`watch` is the connection that the pair met on. Its heartbeats notice a frozen peer."""
        super().__init__(loop, pool, Route(NAME))
        self._pipes = pipes
        self._watch = watch

        self._shown: dict[int, Segment] = {}  # our segments that the peer has mapped
        self._lent: dict[int, Payload] = {}
        self._loans_made = 0

        self._mapped: dict[int, Mapping] = {}  # the peer's segments
        self._returns: deque[tuple[int, bool]] = deque()
        self._loans_taken = 0

    def start(self, on_frame: Callable[[Frame, Payload], None], on_break: Callable[[str], None]) -> None:
        super().start(on_frame, on_break)
        self._watch.on_readable = self._watch.read
        self._watch.on_end = self._finish_reading
        self._pipes.start(self._loop, self._read, self._take)
        self._loop.links += 1

    def send(self, frame: Frame, payload: Payload = EMPTY) -> None:
        if not self.closed:
            content = self._lend(payload) if payload.inline is None else payload.inline
            self._pipes.send((frame, content, self._take_returns() if self._returns else ()))

    def tidy(self) -> None:
        for number in [number for number, segment in self._shown.items() if segment.dropped]:
            del self._shown[number]
            self._pipes.send((None, number, ()))
        self._send_returns()

    def close_in_child(self) -> None:
        self._pipes.close_descriptors()

    def _lend(self, payload: Payload) -> tuple[int, int, int]:
        """Where the peer finds the payload."""
        place = payload.place()
        if place is None:  # captured for a route that has since changed
            block = self.pool.allocate(payload.size)
            payload.copy_to(block.address)
            return self._lend(block)
        segment, offset = place
        if segment.number not in self._shown:
            self._pipes.send_descriptor(segment.fd)
            self._shown[segment.number] = segment
        self._lent[self._loans_made] = payload
        self._loans_made += 1
        if payload.size >= WORTH_RECLAIMING_BYTES:
            self._loop.defer(self._send_returns)  # a reply is when a program lets go of what it had received
        return segment.number, offset, payload.size

    def _send_returns(self) -> None:
        if self._returns and not self.closed:
            self._pipes.send((None, None, self._take_returns()))

    def _take_returns(self) -> list[tuple[int, bool]]:
        returned = []
        while self._returns:
            returned.append(self._returns.popleft())
        return returned

    def _read(self) -> int | None:
        try:
            size = self._pipes.read()
        except BaseException as error:
            self._break_on(error)
            return 0
        if size == 0:
            self.break_off()
        return size

    def _finish_reading(self) -> None:
        while not self.closed and self._read():
            pass
        self.break_off()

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
            payload = Inline(payload) if type(payload) is bytes else self._borrow(*payload)
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(f"not a packet: {error!r:.200}") from None
        self._on_frame(frame, payload)

    def _borrow(self, number: int, offset: int, size: int) -> Block:
        mapping = self._mapped.get(number)
        if mapping is None:
            mapping = self._mapped[number] = _map_sealed(self._pipes.take_descriptor())
        if type(offset) is not int or type(size) is not int or not 0 <= offset < offset + size <= mapping.size:
            raise ValueError("a block outside its segment")
        loan = self._loans_taken
        self._loans_taken = loan + 1
        return Block(mapping, offset, size, self._returns, loan)

    def _release(self) -> None:
        self._loop.links -= 1
        self._pipes.close()
        self._watch.close()
        for block in self._lent.values():
            block.abandon()  # the peer's tensors outlive the link
        for held in (self._lent, self._shown, self._mapped):
            held.clear()


def _map_sealed(fd: int) -> Mapping:
    try:
        if not fcntl.fcntl(fd, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("a segment that can shrink")
        return Mapping(os.fstat(fd).st_size, fd)
    finally:
        os.close(fd)
