"""A limit on the share of the server's time that optional work may take."""

import contextlib
from collections.abc import Callable, Iterator


class Budget:
    """A token bucket of seconds. It fills by `share` of the time that passes, up to `burst`."""

    def __init__(self, clock: Callable[[], float], share: float, burst: float) -> None:
        self._clock = clock
        self._share = share
        self._burst = burst
        self._seconds = burst
        self._filled_at = clock()

    def is_spent(self) -> bool:
        now = self._clock()
        self._seconds = min(self._burst, self._seconds + (now - self._filled_at) * self._share)
        self._filled_at = now
        return self._seconds <= 0

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        began = self._clock()
        yield
        # Capped, since the server may have been frozen meanwhile, and should not pay that off for minutes.
        self._seconds -= min(self._clock() - began, self._burst)
