"""The rules for keys, and for how many of them a client remembers."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

from tensorlink_server.wire.protocol import MAX_KEY_LENGTH

GRAD_SUFFIX = ":grad"
RESERVED_PREFIX = "tensorlink/"

RECENT_KEYS = 1024
ANNOUNCEMENT_SECONDS = 5.0  # how long a sender may rely on a claim that the receiver announced itself
_BATCH = 128

T = TypeVar("T")


def check_label(what: str, label: object) -> str:
    if not isinstance(label, str):
        raise TypeError(f"{what} must be a str, not {type(label).__name__}")
    if not 0 < len(label) <= MAX_KEY_LENGTH:
        raise ValueError(f"{what} must have 1 to {MAX_KEY_LENGTH:,} characters, not {len(label):,}")
    return str.__str__(label)


def parse_key(key: str) -> tuple[str, bool]:
    """The key without any `:grad`, and whether it had one."""
    is_gradient = isinstance(key, str) and key.endswith(GRAD_SUFFIX)
    base = check_label("a key", key.removesuffix(GRAD_SUFFIX) if is_gradient else key)
    if base.startswith(RESERVED_PREFIX):
        raise ValueError(f"key {key!r}: the prefix {RESERVED_PREFIX!r} is reserved")
    if is_gradient and base.endswith(GRAD_SUFFIX):
        raise ValueError(f"key {key!r}: a gradient has no gradient of its own")
    return base, is_gradient


class RecentKeys(Generic[T], OrderedDict[str, T]):
    """State by key, least recently used first. Idle old keys are forgotten, so memory stays flat."""

    def __init__(self, is_idle: Callable[[T], bool], forget: Callable[[list[str]], None]) -> None:
        super().__init__()
        self._is_idle = is_idle
        self._forget = forget
        self._trim_at = RECENT_KEYS + _BATCH

    def add(self, key: str, state: T) -> T:
        if len(self) >= self._trim_at:
            self.trim()
        self[key] = state
        return state

    def trim(self) -> None:
        old = zip(range(len(self) - RECENT_KEYS), self.items(), strict=False)
        idle = [key for _, (key, state) in old if self._is_idle(state)]
        for key in idle:
            del self[key]
        for start in range(0, len(idle), _BATCH):
            self._forget(idle[start : start + _BATCH])
        # Growing in proportion keeps the scans linear when many old keys are still busy.
        self._trim_at = max(len(self), RECENT_KEYS) + max(_BATCH, (len(self) - RECENT_KEYS) // 2)
