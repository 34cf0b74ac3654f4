"""What the parts of the core share: the time and the effects of the current step."""

from collections import deque
from collections.abc import Callable

from .._channel import Ledger
from .effects import Effect, Later


class Step:
    def __init__(self, ledger: Ledger) -> None:
        self.now = 0.0
        self.ledger = ledger
        self.next_number = ledger.next_number
        self.effects: deque[Effect] = deque()
        self.emit = self.effects.append

    def later(self, delay: float, action: Callable[[], None]) -> None:
        self.emit(Later(delay, action))
