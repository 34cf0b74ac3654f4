"""How large payloads are getting on, from the system's counts of a connection's bytes.

ZeroMQ shows neither what it has yet to send nor a frame that has partly arrived.
"""

from collections import deque
from time import monotonic
from typing import NamedTuple

from .connections import Connection

_SAMPLES_KEPT = 13  # three seconds
_HEARTBEAT_RATE = 1024  # more bytes a second than heartbeats take


class Transfer(NamedTuple):
    incoming: bool
    left: int | None  # bytes; None while an incoming payload's first chunk, which tells its size, is on its way
    rate: float  # bytes a second, lately


class _Sample(NamedTuple):
    time: float
    delivered: int
    received: int


class Progress:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES_KEPT)
        self._undelivered = self._just_sent = 0
        self._partial = 0.0  # what has arrived of the next frame
        self._frames_read = 0
        self.sample()

    def note_sent(self, size: int) -> None:
        self._just_sent += size

    def sample(self) -> None:
        traffic = self._connection.traffic()
        if traffic is None:
            return
        new = _Sample(monotonic(), traffic.delivered, traffic.received)
        old = self._samples[-1] if self._samples else new
        self._samples.append(new)
        self._undelivered = max(self._undelivered + self._just_sent - (new.delivered - old.delivered), 0)
        self._just_sent = 0
        arrived = new.received - old.received - _HEARTBEAT_RATE * (new.time - old.time)
        self._partial = max(self._partial + arrived, 0) if self._frames_read == self._connection.frames_read else 0
        self._frames_read = self._connection.frames_read

    def transfer(self, unfilled: int) -> Transfer | None:
        """`unfilled` is what the link still lacks of a payload that it has begun to read."""
        if len(self._samples) < 2:
            return None
        first, last = self._samples[0], self._samples[-1]
        seconds = last.time - first.time
        partial = int(self._partial) if self._frames_read == self._connection.frames_read else 0
        if unfilled or partial > _HEARTBEAT_RATE:
            left = max(unfilled - partial, 1) if unfilled else None
            return Transfer(True, left, (last.received - first.received) / seconds)
        if self._undelivered:
            return Transfer(False, self._undelivered, (last.delivered - first.delivered) / seconds)
        return None
