"""One order for all transfers, agreed pair by pair and without the server (Skeen's algorithm).

NCCL has no tags, and a transfer holds its device until the other end posts the matching one. So all
processes must post in an order that they share. The sender offers its Lamport clock, the receiver answers
with a later stamp, and each posts in stamp order once none of its open offers could come earlier.
"""

import heapq
import itertools
from typing import Generic, TypeVar

T = TypeVar("T")


class Sequencer(Generic[T]):
    def __init__(self, name: bytes) -> None:
        self.name = name  # breaks ties between stamps that different receivers chose
        self._clock = 0
        self._offers: dict[T, int] = {}  # oldest first, which is lowest first
        self._agreed: list[tuple[int, bytes, int, T]] = []
        self._arrivals = itertools.count()

    def offer(self, transfer: T) -> int:
        self._clock += 1
        self._offers[transfer] = self._clock
        return self._clock

    def accept(self, transfer: T, offered: int) -> int:
        self._agree(transfer, max(self._clock, offered) + 1, self.name)
        return self._clock

    def confirm(self, transfer: T, stamp: int, receiver: bytes) -> None:
        del self._offers[transfer]
        self._agree(transfer, stamp, receiver)

    def retract(self, transfer: T) -> None:
        """Forget an offer that will never be answered."""
        self._offers.pop(transfer, None)

    def pop(self) -> T | None:
        """The next transfer to post, if it is certain to be the next."""
        lowest_offer = next(iter(self._offers.values()), None)
        if not self._agreed or (lowest_offer is not None and lowest_offer < self._agreed[0][0]):
            return None
        return heapq.heappop(self._agreed)[-1]

    def _agree(self, transfer: T, stamp: int, receiver: bytes) -> None:
        self._clock = max(self._clock, stamp)
        heapq.heappush(self._agreed, (stamp, receiver, next(self._arrivals), transfer))
