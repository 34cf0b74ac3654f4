"""State by key that stays flat when a program makes up a new key for every step."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._base.keys import RECENT_KEYS
from .._base.stats import KeyStats, Route
from .step import Step

if TYPE_CHECKING:
    from .mailboxes import Message

_BATCH = 128
_NO_ROUTE = Route(None)

T = TypeVar("T")


class RecentKeys(Generic[T], OrderedDict[str, T]):
    """Least recently used first. That order only guides the forgetting, so it is no part of a step's log."""

    def __init__(self, step: Step, is_idle: Callable[[T], bool], on_forgotten: Callable[[list[T]], None]) -> None:
        super().__init__()
        self._step = step
        self._is_idle = is_idle
        self._on_forgotten = on_forgotten
        self._trim_at = RECENT_KEYS + _BATCH

    def add(self, key: str, state: T) -> T:
        if len(self) >= self._trim_at:
            self.trim()
        self._step.put(self, key, state)
        return state

    def trim(self) -> None:
        """Forget the keys that are old and idle."""
        old = zip(range(len(self) - RECENT_KEYS), self.items(), strict=False)
        idle = {key: state for _, (key, state) in old if self._is_idle(state)}
        for key in idle:
            self._step.pop(self, key)
        states = list(idle.values())
        for start in range(0, len(states), _BATCH):
            self._on_forgotten(states[start : start + _BATCH])
        self._step.save(self)
        # Growing in proportion keeps the scans linear when many old keys are still busy.
        self._trim_at = max(len(self), RECENT_KEYS) + max(_BATCH, (len(self) - RECENT_KEYS) // 2)


@dataclass(eq=False)
class Counts:
    route: Route
    messages: int = 0
    bytes: int = 0
    wire_bytes: int = 0


def size_on_wire(payload: Any) -> int:
    return int(payload.size + (payload.device.size if payload.device else 0))


class Traffic:
    """The counts behind `GroupClient.stats`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.by_key: RecentKeys[Counts] = RecentKeys(step, lambda _: True, lambda _: None)

    def count(self, key: str, route: Route | None, messages: int, nbytes: int, wire_bytes: int) -> None:
        counts = self.by_key.get(key)
        if counts is None:
            self.by_key.add(key, Counts(route or _NO_ROUTE, max(messages, 0), max(nbytes, 0), max(wire_bytes, 0)))
            return
        self.by_key.move_to_end(key)
        self._step.save(counts)
        counts.route = route or counts.route
        counts.messages += messages
        counts.bytes += nbytes
        counts.wire_bytes += wire_bytes

    def count_received(self, key: str, message: "Message", sign: int) -> None:
        """A sign of -1 is for a message that is put back."""
        if not message.peer.is_self:  # else it was counted as it was sent
            layout = message.layout
            sizes = (sign * layout.nbytes, sign * size_on_wire(message.payload)) if layout else (0, 0)
            self.count(key, message.peer.route_of(layout and layout.has_cuda), sign, *sizes)

    def snapshot(self) -> dict[str, KeyStats]:
        return {
            key: KeyStats(counts.route.transport, counts.messages, counts.bytes, counts.route.reason, counts.wire_bytes)
            for key, counts in self.by_key.items()
        }
