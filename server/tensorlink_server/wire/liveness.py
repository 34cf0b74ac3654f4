"""Telling a frozen or cut-off peer from one that is busy, slow, or was suspended together with this process.

ZeroMQ's threads send the heartbeats, so they need no GIL. Its own timeouts wait for a whole frame and run on through a
suspension, so where the system says when a connection's last byte arrived, we judge the silence ourselves.
"""

import math
from time import monotonic

import zmq

from .auth import Options
from .descriptors import Traffic, reports_traffic

NEVER_MS = 1 << 29

_LONGEST_INTERVAL = 0.5
_LEAST_PATIENCE = 0.7  # the other end may ping at the longest interval
_FAINT = 1.25  # two heartbeats have been missed
_TIME_TO_DIAL = 0.2
_STALL = 0.6  # a longer time between two looks means that this process was suspended, or busy
_MAX_TTL_MS = 65_500  # ZeroMQ's receiving end keeps it in 16 bits


def heartbeat_interval(patience: float) -> float:
    return min(_LONGEST_INTERVAL, max(patience, _LEAST_PATIENCE) / 4)


def heartbeats(patience: float) -> Options:
    """Options for a connection that is to end after `patience` seconds of silence."""
    limit = _milliseconds(patience)
    options: Options = {zmq.HEARTBEAT_IVL: math.ceil(heartbeat_interval(patience) * 1000), zmq.CONNECT_TIMEOUT: limit}
    if reports_traffic() or limit == NEVER_MS:
        return options | {zmq.HEARTBEAT_TIMEOUT: 0}
    # TCP_MAXRT covers a frozen peer whose full window keeps our ping from being sent at all.
    return options | {zmq.HEARTBEAT_TIMEOUT: limit, zmq.TCP_MAXRT: limit}


def time_to_live(patience: float) -> Options:
    """An option that asks a server on a system like this one to hang up on us if our heartbeats stop."""
    limit = -(-_milliseconds(patience) // 100) * 100
    return {} if reports_traffic() or limit > _MAX_TTL_MS else {zmq.HEARTBEAT_TTL: limit}


def _milliseconds(patience: float) -> int:
    return math.ceil(min(max(patience, _LEAST_PATIENCE) * 1000, NEVER_MS))


class Pulse:
    """Judges the other end's silence, from a look at it four times a second.

    One stall of this process in each silence is excused, since the whole job may have been suspended. Excusing every
    one would blind a program that often holds the GIL.
    """

    is_faint = False  # the connection may be cut, and TCP's own retries would be slow to notice its return
    round_trip = 0.0

    def __init__(self) -> None:
        self._looked_at = self._woke_at = self._heard_at = monotonic()
        self._stall = 0.0

    def beat(self) -> None:
        self._heard_at, self.is_faint = monotonic(), False

    def has_stopped(self, traffic: Traffic | None, patience: float, is_connected: bool = True) -> bool:
        """A cut begins up to a heartbeat after the last sign of life, and a dial comes a moment after its end."""
        now, patience = monotonic(), max(patience, _LEAST_PATIENCE) + heartbeat_interval(patience) + _TIME_TO_DIAL
        gap, self._looked_at = now - self._looked_at, now
        if traffic is not None:
            # A socket that has just been disconnected, or whose descriptor is in new use, has never heard anything.
            self._heard_at, self.round_trip = max(self._heard_at, now - traffic.silence), traffic.round_trip
        elif is_connected:  # and ZeroMQ judges
            self._heard_at = now
        silence = now - self._heard_at
        self.is_faint = silence > min(_FAINT, patience / 2) + 2 * self.round_trip
        if silence < gap:
            self._stall = 0.0
        if gap > max(_STALL, 2 * self._stall):
            self._stall, self._woke_at = gap, now
        if self._stall > patience:  # the other end gets all its time again, to be resumed in
            return min(silence, now - self._woke_at) > patience
        return silence - self._stall > patience
