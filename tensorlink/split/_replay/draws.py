"""Python's and NumPy's random numbers. The code between units really draws them in a replay, and must get the same."""

import os
import random
import secrets
from typing import Any

import numpy as np

_TOKEN = secrets.token_hex(8)


class Draws:
    def __init__(self) -> None:
        self._start: Any = None
        self._own: Any = None  # while the generators are in an earlier part's state

    def go_live(self) -> None:
        self.restore()
        self._start = _states()

    def hand_on(self) -> Any:
        """None unless this part has drawn any."""
        return None if _states() == self._start else (_process(), self._start)

    def repeat(self, process: str, start: Any) -> None:
        """A stage on another thread may be drawing from these very generators, so then they are left alone."""
        if process != _process() and (own := _states()) != start:
            self._own = self._own or own
            _set_states(start)

    def restore(self) -> None:
        if self._own is not None:
            _set_states(self._own)
            self._own = None


def _process() -> str:
    return f"{_TOKEN} {os.getpid()}"


def _states() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), (state[0], state[1].tobytes(), *state[2:]) if type(state) is tuple else None


def _set_states(states: Any) -> None:
    random.setstate(states[0])
    if states[1] is not None:
        kind, key, position, has_gauss, gauss = states[1]
        np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))
