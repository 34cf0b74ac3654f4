"""What joins two members over TCP, through any number of connections, one after another.

    connected ──silent or stuck──> still connected, and both ends dial ──hello──> connected anew, and both replay
        └──────────ended─────────> not connected, and both ends dial ─────┘

It ends when the other end says so, is known to have died, or has been silent for too long. It also ends if for that
long connections are made and none of them gets a record through.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol

from tensorlink_server.wire.liveness import Pulse
from tensorlink_server.wire.protocol import ProtocolError

from ... import _channel
from ..reactor import Reactor
from .connections import Connection
from .progress import Progress
from .stream import ACK, CHUNK_BYTES, END, Bytes, Garbled, Stream

_ACK_BYTES = 2 * CHUNK_BYTES  # less than this waits for another record, or for the next look
_STUCK_SECONDS = 3.0  # without an answer to what was sent, on a connection whose heartbeats go on
_FUTILE_CONNECTIONS = 5  # one or two may bring nothing only because the other end is busy
_OBITUARY_SECONDS = 2.0  # a member whose connection outlasts the news of its death by this is alive after all
NO_ROOM = memoryview(bytearray())


class Operator(Protocol):
    """Whoever makes the connections."""

    def on_change(self, tether: "Tether") -> None:
        """It may want a connection now, or no longer."""

    def retire(self, connection: Connection) -> None:
        """Close it, once its last record has had time to leave."""


class Tether:
    """Its user sets `on_end`, and `on_record` and `on_failure` if it expects any packets."""

    connection: Connection | None = None
    closed = False
    unfilled = NO_ROOM  # where the next chunks go

    def __init__(self, loop: Reactor, operator: Operator, stream: Stream, patience: float) -> None:
        self.stream = stream
        self.progress = Progress()
        self.line = _channel.native.Line(stream, *loop.gate) if _channel.REACHES_ZMQ else None
        self.on_end: Callable[[], object] = self.close
        self.on_record: Callable[[int, Bytes], object] = _refuse
        self.on_failure: Callable[[Any], object] = lambda _: self.on_end()
        self._loop, self._operator, self._patience = loop, operator, patience
        self._pulse = Pulse()
        self._answered_at = monotonic()
        self._records_seen = 0
        self._reported_dead_at = -_OBITUARY_SECONDS
        self._replayed = -1, 0, 0.0  # the first record of the last replay: its number, how often, and since when

    @property
    def is_resuming(self) -> bool:
        return self.connection is None or self._pulse.is_faint

    @property
    def wants_connection(self) -> bool:
        """Bytes that a faulty network has dropped may leave ZeroMQ waiting for the rest of a record for ever."""
        return not self.closed and (self.is_resuming or monotonic() > self._answered_at + _STUCK_SECONDS)

    @property
    def round_trip(self) -> float:
        return self._pulse.round_trip

    def attach(self, connection: Connection, their_count: int) -> None:
        """Go on over this connection. The other end has received that many records, and has been told our count."""
        self.connection, self._answered_at = connection, monotonic()
        self._pulse.beat()
        self.progress = Progress()
        connection.on_readable, connection.on_end = partial(self._read, connection), self._on_lost
        try:
            connection.send(*self.stream.missed(their_count))
        except (ProtocolError, MemoryError, OSError) as error:
            self._loop.post(partial(self.on_failure, error))
            self.detach()
            return
        if self._is_futile(their_count):
            self._loop.post(self.on_end)
        if self.line is not None:
            self.line.attach(connection.direct, connection.identity)

    def detach(self) -> int:
        """Read no more from the present connection. Returns our count, which then stands still."""
        if (connection := self._let_go()) is not None:
            connection.close()
        return self.stream.received

    def write(self, kind: int, pieces: Sequence[Bytes] = ()) -> None:
        record = self.stream.write(kind, pieces)
        if self.connection is not None:
            self.connection.send(record)

    def on_reported_dead(self) -> None:
        """The server may only have lost touch with it, so a connection that works counts for more."""
        self._reported_dead_at = monotonic()
        if self.connection is None:
            self.on_end()

    def tidy(self) -> None:
        connection, stream = self.connection, self.stream
        traffic = None if connection is None else connection.traffic()
        if self.line is not None and self.line.has_failed:
            self.on_failure(MemoryError())
        elif self._pulse.has_stopped(traffic, self._patience, is_connected=connection is not None):
            self.detach()
            self.on_end()
        elif connection is not None:
            is_arriving = self.progress.sample(traffic, stream)
            if is_arriving or stream.received != self._records_seen or not stream.awaits_ack:
                self._answered_at, self._records_seen = monotonic(), stream.received
            if stream.owed or is_arriving:  # even part of a record, so that a slow link is not taken for a stuck one
                self._try_to_write(ACK)
            connection.look_for_input()  # a signal may have kept the line from reporting input
            self._operator.on_change(self)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self.connection is not None:
                self._try_to_write(END)
            if (connection := self._let_go()) is not None:
                self._operator.retire(connection)
            self.stream.kept.clear()
            self.stream.spare.clear()
            self.unfilled = NO_ROOM
            self._operator.on_change(self)

    def _is_futile(self, their_count: int) -> bool:
        """A network may let greetings through and never some record, say for its size."""
        number, times, since = self._replayed
        if number != their_count:
            times, since = 0, monotonic()
        self._replayed = their_count if self.stream.kept else -1, times + 1, since
        return times >= _FUTILE_CONNECTIONS and monotonic() > since + self._patience

    def _let_go(self) -> Connection | None:
        connection, self.connection = self.connection, None
        if self.line is not None:
            self.line.close()
        return connection

    def _try_to_write(self, kind: int) -> None:
        try:
            self.write(kind)
        except (MemoryError, OSError):
            self.detach()
            self._operator.on_change(self)

    def _on_lost(self) -> None:
        self.detach()
        if monotonic() < self._reported_dead_at + _OBITUARY_SECONDS:
            self.on_end()
        else:
            self._operator.on_change(self)

    def _read(self, connection: Connection) -> None:
        try:
            kind, body = self.stream.read(connection.read_view(), self.unfilled)
            if kind == END:
                self.detach()
                self.on_end()
            elif kind != ACK:
                self.on_record(kind, body)
                if self.stream.owed >= _ACK_BYTES and not self.closed:
                    self.write(ACK)
        except Garbled:
            self._on_lost()
        except (ProtocolError, MemoryError, OSError) as error:
            self.on_failure(error)


def _refuse(kind: int, body: Bytes) -> None:
    raise ProtocolError("a packet where none belongs")
