"""How much a member may have sent that nobody has read: on each key, and on all of them together."""

import heapq
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .effects import Log
from .sends import Outbox
from .step import Step

if TYPE_CHECKING:
    from .._base.settings import Settings

_KEYS_NAMED = 5


class Credit:
    def __init__(self, step: Step, settings: "Settings") -> None:
        self.total_limit = settings.max_total_pending_bytes
        self._ledger = ledger = step.ledger
        ledger.limit = settings.max_pending_bytes
        # Past this total, a channel leaves messages to the core: to be blocked or, without a limit, for one warning.
        ledger.threshold = settings.usable_memory / 4 if self.total_limit == math.inf else self.total_limit
        self._step = step
        self._name = settings.name

    def allows(self, box: Outbox) -> bool:
        return box.unread_bytes <= self._ledger.limit and self._ledger.total <= self.total_limit

    def lift(self) -> None:
        self._ledger.limit = self._ledger.threshold = self.total_limit = math.inf

    def warn_if_high(self, boxes: Iterable[Outbox]) -> None:
        if self._ledger.total <= self._ledger.threshold or self._ledger.threshold == self.total_limit:
            return
        self._ledger.threshold = math.inf
        largest = heapq.nlargest(_KEYS_NAMED, (box for box in boxes if box.unread), lambda box: box.unread_bytes)
        keys = ", ".join(f"{box.key!r} ({box.unread_bytes:,} bytes)" for box in largest)
        self._step.emit(
            Log(
                f"{self._name!r} has sent {self._ledger.total:,} bytes that nobody has read, over a quarter of the "
                f"memory that it may use. The largest keys are {keys}. GroupClient(max_total_pending_bytes=...) sets "
                "a limit"
            )
        )

    def explain(self, box: Outbox) -> str:
        if box.unread_bytes <= self._ledger.limit and self._ledger.total > self.total_limit:
            return f"{self._ledger.total:,} bytes are unread on all keys together, above max_total_pending_bytes."
        return f"{box.unread} messages of {box.unread_bytes:,} bytes are unread, above max_pending_bytes."
