"""The C channel and its twin run the same random programs, and must stay alike after every step."""

import contextlib
import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlink._channel.twin import TABLE_SIZE

from .parts import Rings
from .trial import STEPS, Trial

UNLOCKED = ["try_send", "try_reply", "try_post", "try_take", "peek", "wait"]
REFUSALS = [
    "a frame without a header",
    "an unknown frame",
    "a frame out of sequence",
    "an ack for a message that was not sent",
    "an unknown layout",
    "a message without a key or a layout",
    "a reply that nobody expects",
    "a payload of another size",
]

# A program is drawn as seeds, each for a stretch of steps, which is far quicker than drawing every choice.
programs = st.lists(st.integers(0, 1 << 32), min_size=1, max_size=12)


def run(program, tally, crowd=0, stretch=15):
    with contextlib.closing(Rings()) as rings:
        trial = Trial(rings, tally)
        if crowd:
            trial.crowd(crowd)
        for place, seed in enumerate(program):
            rng = random.Random(seed * 16 + place)
            for name in rng.choices(STEPS, k=stretch):
                trial.run(name, rng.random())


@settings(max_examples=15)
@given(programs)
def test_both_forms_behave_alike(program):
    run(program, Counter())


@pytest.mark.slow
def test_the_programs_reach_every_outcome():
    tally = Counter()
    for start in range(0, 180, 12):
        run(range(start, start + 12), tally)
    assert [each for each in [*itertools.product(UNLOCKED, [True, False]), *REFUSALS] if not tally[each]] == []


@pytest.mark.parametrize("crowd", [TABLE_SIZE - 1, pytest.param(2 * TABLE_SIZE + 3, marks=pytest.mark.slow)])
@settings(max_examples=2)
@given(program=programs.filter(any))
def test_they_stay_alike_when_the_tables_overflow(crowd, program):
    run(program, Counter(), crowd, stretch=3)
