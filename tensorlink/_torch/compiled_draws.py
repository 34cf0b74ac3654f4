"""Where a compiled checkpoint on a GPU gets its random numbers."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator

from torch._functorch import config

_SWITCH = "graphsafe_rng_functionalization"
# Older versions have one configuration for all threads.
_IS_PER_THREAD = isinstance(config._config[_SWITCH].user_override, contextvars.ContextVar)  # type: ignore[attr-defined]

_lock = threading.Lock()
_shared_befores: list[bool] = []


@contextlib.contextmanager
def compiling_for_default_generators() -> Iterator[None]:
    """What this thread compiles meanwhile draws from the default generators, whose state a replay can restore.

    Otherwise a checkpoint gets generators of its own, which are seeded once and are out of anybody's reach.
    """
    befores = [] if _IS_PER_THREAD else _shared_befores
    with _lock:
        befores.append(getattr(config, _SWITCH))
        setattr(config, _SWITCH, False)
    try:
        yield
    finally:
        with _lock:
            setattr(config, _SWITCH, befores.pop())  # the last thread to leave gets what the first one found
