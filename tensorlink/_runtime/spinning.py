"""Polling briefly before sleeping, because an answer can come sooner than a sleeper would wake."""

from collections.abc import Callable
from os import sched_yield
from time import monotonic

from .poller import Events

_SPIN = 700e-6
WIRE_SPIN = 600e-6  # of a caller without the lock, which comes first
_MOST_SPINS_SKIPPED = 32
_YIELD_INTERVAL = 100e-6  # while nobody takes the core; a yield slows what follows it
_CORE_WAS_TAKEN = 8e-6  # if a yield lasted this long


class Spinner:
    """Spins less often the more often that is in vain, and gives way while other threads want the core."""

    def __init__(self) -> None:
        self._spins_to_skip = self._penalty = 0
        self._crowded_until = 0.0

    def skip_next(self) -> None:
        self._spins_to_skip = self._spins_to_skip or 1

    def is_promising(self) -> bool:
        return not self._spins_to_skip

    def poll(self, poll: Callable[[float], Events], timeout: float) -> Events:
        if self._spins_to_skip:
            self._spins_to_skip -= 1
            return poll(timeout)
        yielded_at = monotonic()
        give_up = yielded_at + min(timeout, _SPIN)
        while not (events := poll(0)):
            now = monotonic()
            if now > give_up:
                self._spins_to_skip = self._penalty
                self._penalty = min(2 * self._penalty + 1, _MOST_SPINS_SKIPPED)
                return poll(max(timeout - _SPIN, 0))
            if now < self._crowded_until or now > yielded_at + _YIELD_INTERVAL:
                sched_yield()
                yielded_at = monotonic()
                if yielded_at > now + _CORE_WAS_TAKEN:
                    self._crowded_until = yielded_at + _SPIN
        self._penalty = 0
        return events
