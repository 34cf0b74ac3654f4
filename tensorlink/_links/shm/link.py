"""Two processes on one host: the sender lends a block of its pool, and the receiver's tensor is that block.

Pipes or rings carry the rest, in packets of a frame, a small payload and a note, any of which may be empty. The note is
`[loan, dropped, *returned]`: where a lent payload lies, as `[segment, offset, size, is_kept]`, a segment to unmap, and
the loans that this end has finished with. A segment's descriptor travels with the first loan from it.
"""

from collections.abc import Callable

from tensorlink_server.wire.protocol import ProtocolError, pack, unpack

from ..._base.limits import MAX_RING_BYTES
from ..._base.stats import Route
from ..._memory.blocks import Block, Segment
from ..._memory.payload import EMPTY, Inline, Payload
from ..._memory.pool import WORTH_RECLAIMING_BYTES, Pool
from ..base import TetheredLink
from ..reactor import Reactor
from ..zmq.tether import Tether
from .loans import Borrowings, Leftovers
from .pipes import Pipes

NAME = "shm"


class ShmLink(TetheredLink):
    def __init__(self, loop: Reactor, pool: Pool, pipes: Pipes, tether: Tether, leftovers: Leftovers) -> None:
        """The tether carries nothing but heartbeats, which notice a frozen peer."""
        super().__init__(loop, pool, Route(NAME, is_accelerated=pipes.ring is not None), tether)
        self._pipes = pipes
        self._can_send = True

        self._lanes: dict[Segment, int] = {}  # our segments that the peer has mapped, and where it holds their pages
        self._lent: dict[int, tuple[Block, int]] = {}  # by loan, each with its lane
        self._loans_made = 0
        self._borrowed = Borrowings(pipes.take_descriptor, leftovers)
        if pipes.ring is not None:
            self.wire, self.inline_limit = pipes.ring, MAX_RING_BYTES
            self.wire.before_writing.append(self._borrowed.returns)  # only a packet from here has a note for them

    def start(self, on_frame: Callable[[bytes, Payload], None], on_break: Callable[[str], None]) -> None:
        super().start(on_frame, on_break)
        self._tether.on_end = self._finish_reading
        self._pipes.start(self._loop, self._read, self._take, self._fail_to_send)
        self._loop.links.add(self)

    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        self._send(frame, payload, None)

    def tidy(self) -> None:
        self._tether.tidy()
        if self.closed:
            return
        self._borrowed.notice_exits()
        for segment in [segment for segment in self._lanes if segment.dropped]:
            self._send(b"", EMPTY, segment.number)
            del self._lanes[segment]
        self._send_returns()

    def close_in_child(self) -> None:
        self._pipes.close_descriptors()

    def _lend(self, payload: Payload) -> tuple[int, int, int, bool]:
        """Where the peer finds the payload."""
        block = payload.lendable()
        if block is None:  # it was captured for a route that has since changed
            block = self.pool.allocate(payload.size)
            payload.copy_to(block.address)
        segment: Segment = block.mapping
        if segment not in self._lanes:
            fd, self._lanes[segment] = segment.open_for_peer()
            self._pipes.send_descriptor(fd)
        lane = self._lanes[segment]
        block.lease.lanes += (lane,)  # the peer's tensors outlive the link
        self._lent[self._loans_made] = block, lane
        self._loans_made += 1
        if block.size >= WORTH_RECLAIMING_BYTES:
            self._loop.defer(self._send_returns)  # a reply is when a program lets go of what it had received
        return segment.number, block.offset, block.size, block.lease.is_kept

    def _send_returns(self) -> None:
        if self._borrowed.returns:
            self._send(b"", EMPTY, None)

    def _send(self, frame: bytes, payload: Payload, dropped: int | None) -> None:
        try:
            loan = self._lend(payload) if payload.inline is None and self._can_send else None
            if self._can_send:
                has_note = loan is not None or dropped is not None or self._borrowed.returns
                note = pack((loan, dropped, *self._borrowed.take_returns())) if has_note else b""
                self._pipes.send(frame, payload.inline or b"", note)
        except (MemoryError, OSError) as error:
            self._fail_to_send(error)

    def _fail_to_send(self, error: MemoryError | OSError) -> None:
        self._can_send = False
        self._pipes.drop_backlog()
        if self.wire is not None:
            self.wire.before_writing.append([None])  # a queue that never empties
        super()._fail_to_send(error)

    def _read(self) -> int | None:
        try:
            size = self._pipes.read()
        except (ProtocolError, MemoryError, OSError) as error:
            self._fail_to_read(error)
            return 0
        if size == 0:
            self.break_off()
        return size

    def _finish_reading(self) -> None:
        while not self.closed and self._read():
            pass
        self.break_off()

    def _take(self, frame: bytes, data: bytes, note: bytes) -> None:
        block = self._read_note(note) if note else None
        if frame:
            self._on_frame(frame, block or Inline(data))

    def _read_note(self, note: bytes) -> Block | None:
        try:
            loan, dropped, *returned = unpack(note)
            for number in returned:
                block, lane = self._lent.pop(number)
                block.lease.end_loan(lane)
            if dropped is not None:
                self._borrowed.unmap(dropped)
            return None if loan is None else self._borrowed.borrow(*loan)
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(f"not a packet: {error!r:.200}") from None

    def _release(self) -> None:
        self._can_send = False
        self._loop.links.discard(self)
        try:
            self._borrowed.close()  # first, so that a peer that sees the break also sees what we have kept
        finally:
            self._pipes.close()
            self._tether.close()
        self._lent.clear()
        self._lanes.clear()
