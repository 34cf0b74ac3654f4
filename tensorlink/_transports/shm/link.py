"""Two processes on one host: the sender lends a block of its pool, and the receiver's tensor is that block.

Pipes or rings carry the rest, as `[frame, payload, *returned]`: the payload is bytes or
`[segment, offset, size, is_kept]`, and `returned` lists the loans that this end has finished with. A segment's
descriptor travels with the first loan from it. With no frame, the payload is nil or a segment to unmap.
"""

from collections.abc import Callable
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from ..._base.errors import describe_failure
from ..._base.limits import MAX_RING_BYTES
from ..._base.stats import Route
from ..._loop.loop import Loop
from ..._memory.blocks import Block, Segment
from ..._memory.payload import EMPTY, Inline, Payload
from ..._memory.pool import WORTH_RECLAIMING_BYTES, Pool
from ..base import Frame, Link
from ..tcp import Connection
from .loans import Borrowings, Leftovers
from .pipes import Pipes

NAME = "shm"


class ShmLink(Link):
    def __init__(self, loop: Loop, pool: Pool, pipes: Pipes, watch: Connection, leftovers: Leftovers) -> None:
        """`watch` is the connection that the pair met on. Its heartbeats notice a frozen peer."""
        super().__init__(loop, pool, Route(NAME))
        self._pipes = pipes
        self._watch = watch
        self._can_send = True

        self._lanes: dict[Segment, int] = {}  # our segments that the peer has mapped, and where it holds their pages
        self._lent: dict[int, tuple[Block, int]] = {}  # by loan, each with its lane
        self._loans_made = 0
        self._borrowed = Borrowings(pipes.take_descriptor, leftovers)

    def start(self, on_frame: Callable[[Frame, Payload], None], on_break: Callable[[str], None]) -> None:
        super().start(on_frame, on_break)
        self._watch.on_readable = self._watch.read
        self._watch.on_end = self._finish_reading
        self._pipes.start(self._loop, self._read, self._take, self._fail_to_send)
        self._loop.links.add(self)

    def send(self, frame: Frame, payload: Payload = EMPTY) -> None:
        try:
            content = self._lend(payload) if payload.inline is None and self._can_send else payload.inline
            if self._can_send:
                returned = self._borrowed.take_returns() if self._borrowed.returns else ()
                self._pipes.send((frame, content, *returned))
        except BaseException as error:
            self._fail_to_send(error)

    def channel_to_write(self) -> Any:
        # Only an ordinary frame returns loans. Small ones can wait, or two peers could keep each other lending.
        returns = tuple(self._borrowed.returns)
        if not self._can_send or any(lease.end - lease.start > MAX_RING_BYTES for lease in returns):
            return None
        return self._pipes.channel_to_write()

    def channel_to_read(self) -> Any:
        return self._pipes.channel_to_read()

    def tidy(self) -> None:
        self._watch.check_pulse()
        self._borrowed.notice_exits()
        for segment in [segment for segment in self._lanes if segment.dropped]:
            self._send_news(segment.number)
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
        return segment.number, block.offset, block.size, block.is_kept

    def _send_returns(self) -> None:
        if self._borrowed.returns:
            self._send_news(None)

    def _send_news(self, dropped: int | None) -> None:
        try:
            if self._can_send:
                self._pipes.send((None, dropped, *self._borrowed.take_returns()))
        except BaseException as error:
            self._fail_to_send(error)

    def _fail_to_send(self, error: BaseException) -> None:
        """A packet may be missing or half written, so no other may follow it."""
        self._can_send = False
        self._pipes.drop_backlog()
        cause = f"was cut off, because sending to it {describe_failure(error)}"
        self._loop.post(lambda: self.break_off(cause))
        if not isinstance(error, MemoryError | OSError):
            raise error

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
            frame, payload, *returned = packet
            for loan in returned:
                block, lane = self._lent.pop(loan)
                block.lease.end_loan(lane)
            if frame is None:
                self._borrowed.unmap(payload)
                return
            payload = Inline(payload) if type(payload) is bytes else self._borrowed.borrow(*payload)
        except (TypeError, ValueError, LookupError) as error:
            raise ProtocolError(f"not a packet: {error!r:.200}") from None
        self._on_frame(frame, payload)

    def _release(self) -> None:
        self._can_send = False
        self._loop.links.discard(self)
        try:
            self._borrowed.close()  # first, so that a peer that sees the break also sees what we have kept
        finally:
            self._pipes.close()
            self._watch.close()
        self._lent.clear()
        self._lanes.clear()
