"""A step of the protocol happens completely or not at all."""

import inspect
from collections import Counter, deque

import pytest

from tensorlink._core.core import Core
from tensorlink._core.step import Step

from ..support.injection import Injected, injecting
from .simulation.cluster import simulate

TRIES_FOR_EACH_LINE = 3


def state_of(*roots):
    """The fields of every protocol object within reach, with such objects named by their identity."""
    state, unvisited = {}, []

    def describe(thing):
        kind = type(thing)
        if isinstance(thing, dict):  # by content: the protocol does not rely on a table's order
            return {describe(key): describe(value) for key, value in thing.items()}
        if kind in (list, tuple, deque):
            return tuple(map(describe, thing))
        if kind is not Step and kind.__module__.startswith("tensorlink._core") and hasattr(thing, "__dict__"):
            if id(thing) not in state:
                state[id(thing)] = None
                unvisited.append(thing)
            return id(thing)
        return thing

    describe(roots)
    while unvisited:
        record = unvisited.pop()
        state[id(record)] = describe(vars(record))
    return state


class Interrupter:
    """Before it lets a step run, cuts it short at its end and at each line that has seldom been tried."""

    def __init__(self):
        self.tries = Counter()
        self.actions = Counter()

    def try_step(self, core, now, action, arguments):
        self.actions[action.__name__] += 1
        before = state_of(core, arguments)
        is_at_end = False
        while not is_at_end:
            is_at_end = self.cut_short(core, now, action, arguments)
            assert state_of(core, arguments) == before, action.__name__
            assert not core.effects

    def run_shortcut(self, core, shortcut, arguments):
        before = state_of(core)
        while True:
            try:
                with injecting(self.is_due):
                    return shortcut(*arguments)
            except Injected:
                assert state_of(core) == before, shortcut.__name__

    def is_due(self, *place):
        self.tries[place] += 1
        return self.tries[place] <= TRIES_FOR_EACH_LINE

    def cut_short(self, core, now, action, arguments):
        """True if no line was due, so that the exception came after the last."""

        def doomed(*arguments):
            with injecting(self.is_due):
                action(*arguments)
            raise Injected

        with pytest.raises(Injected) as caught:
            core.step(now, doomed, arguments)
        return not caught.value.args


@pytest.mark.slow
def test_a_step_that_is_cut_short_at_any_line_changes_nothing():
    interrupter = Interrupter()
    counts = simulate(0, interrupter=interrupter) + simulate(1, interrupter=interrupter)
    news = {name for name, _ in inspect.getmembers(Core) if name.startswith("on_")}
    assert news - set(interrupter.actions) <= {"on_join_answered", "on_unreachable"}
    assert len(interrupter.tries) > 500
    assert all(counts[f"fast {name}"] for name in ("steady_peer", "deliver", "take", "send by permit"))
