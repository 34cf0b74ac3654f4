"""How fast this member sends on each key, worked out from the counts that the channel keeps anyway."""

from collections import deque
from collections.abc import Iterable
from heapq import nlargest
from operator import itemgetter

from .._channel import Counts
from .operation import ENTRIES_REPORTED

_INTERVAL = 1.0
_SAMPLES = 5  # that a rate is averaged over

Rate = tuple[str, float, float]  # a key, with its messages and bytes a second


class Rates:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, dict[str, tuple[int, int]]]] = deque(maxlen=_SAMPLES)
        self._was_busy = False

    def is_due(self, now: float) -> bool:
        return not self._samples or now - self._samples[-1][0] >= _INTERVAL

    def sample(self, now: float, traffic: Iterable[tuple[str, Counts]]) -> tuple[Rate, ...] | None:
        """The busiest keys, or None if this member is as idle as it was."""
        totals = {key: (counts.messages, counts.bytes) for key, counts in traffic}
        then, before = self._samples[0] if self._samples else (now, totals)
        self._samples.append((now, totals))
        rates = []
        for key, (messages, size) in totals.items():
            old_messages, old_size = before.get(key, (0, 0))
            if messages > old_messages:
                rates.append((key, (messages - old_messages) / (now - then), max(size - old_size, 0) / (now - then)))
        was_busy, self._was_busy = self._was_busy, bool(rates)
        return tuple(nlargest(ENTRIES_REPORTED, rates, key=itemgetter(2, 1))) if rates or was_busy else None
