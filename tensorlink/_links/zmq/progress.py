"""How large payloads are getting on, from the system's counts of a connection's bytes.

ZeroMQ shows neither what it has yet to send nor a record that has partly arrived.
"""

from collections import deque
from itertools import islice
from time import monotonic
from typing import Any, NamedTuple

from tensorlink_server.wire.backlog import Backlog
from tensorlink_server.wire.descriptors import Traffic

_SAMPLES_KEPT = 13  # three seconds
_SIZES_KEPT = 16  # where more records than this cross between two samples, part of one hardly counts
_HEARTBEAT_RATE = 1024  # more bytes a second than heartbeats and acks take
_STREAM_RATE = 64 << 10  # below this, each chunk of a stream is seen while it has partly arrived


class Transfer(NamedTuple):
    incoming: bool
    left: int | None  # bytes; None for a stream, and until an incoming payload's first record has told its size
    rate: float  # bytes a second, lately


class Progress:
    """That of one connection."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Traffic]] = deque(maxlen=_SAMPLES_KEPT)
        self._began = monotonic()
        self._partial = 0.0  # what has arrived of the next record
        self._is_streaming = False  # records of some size are arriving, one after the other
        self._records = 0
        self._gone = 0.0  # what has been delivered of the records that have no ack yet
        self._acknowledged = 0
        self._sizes: list[int] = []  # of the first of those

    def sample(self, traffic: Traffic | None, stream: Backlog[Any]) -> bool:
        """Whether more than heartbeats has arrived since the last sample."""
        if traffic is None:
            return False
        now, records, acknowledged = monotonic(), stream.received, stream.sent - len(stream.kept)
        if not self._samples:  # a send may already have filled the buffers on the way, and then pauses for long
            self._samples.append((self._began, traffic._replace(delivered=0)))
        then, old = self._samples[-1]
        self._samples.append((now, traffic))
        heartbeats = _HEARTBEAT_RATE * (now - then)
        arrived = traffic.received - old.received - heartbeats
        self._partial = max(self._partial + arrived, 0) if records == self._records else 0
        self._is_streaming = arrived > max(traffic.delivered - old.delivered, _STREAM_RATE * (now - then))
        done = acknowledged - self._acknowledged
        before = self._gone - sum(self._sizes[:done]) if done <= len(self._sizes) else 0
        self._gone = max(before + traffic.delivered - old.delivered - heartbeats, 0)
        self._records, self._acknowledged = records, acknowledged
        self._sizes = [*map(len, islice(stream.kept, _SIZES_KEPT))]
        return arrived > 0

    def transfer(self, records: int, unfilled: int, unacknowledged: int) -> Transfer | None:
        """`unfilled` is what the link still lacks of a payload that it has begun to read."""
        if len(self._samples) < 2:
            return None
        (began, first), (ended, last) = self._samples[0], self._samples[-1]
        partial = int(self._partial) if records == self._records else 0
        if unfilled or partial > _HEARTBEAT_RATE or self._is_streaming:
            left = max(unfilled - partial, 1) if unfilled else None
            return Transfer(True, left, (last.received - first.received) / (ended - began))
        rate = (last.delivered - first.delivered) / (ended - began)
        left = max(unacknowledged - int(self._gone), 1)
        return Transfer(False, left, rate) if min(unacknowledged, rate) > _HEARTBEAT_RATE else None
