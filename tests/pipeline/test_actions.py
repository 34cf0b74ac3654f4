"""The schedules as data: played through on a clock, with no model."""

import itertools

import pytest

from tensorlink.pipeline._schedules import (
    BACKWARD,
    FORWARD,
    INPUT_GRADIENT,
    SCHEDULES,
    WEIGHT_GRADIENT,
    Position,
    forward_only,
)

UNITS = {FORWARD: 1, BACKWARD: 2, INPUT_GRADIENT: 1, WEIGHT_GRADIENT: 1}


def sizes(name):
    return itertools.product(range(1, 8), range(1, 5) if name == "interleaved" else [1], range(1, 18))


def lists_of(schedule, stages, chunks, count):
    return [schedule(Position(stage, stages, chunks), count) for stage in range(stages)]


def duration(lists, chunks):
    """When the last action ends, if a whole stage's forward pass takes 1. Fails on a deadlock."""
    stages, ends = len(lists), {}
    clocks, remaining = [0] * stages, [list(reversed(actions)) for actions in lists]
    while any(remaining):
        done = len(ends)
        for stage, actions in enumerate(remaining):
            while actions:
                kind, chunk, number = actions[-1]
                part = chunk * stages + stage
                needs = {
                    FORWARD: [(FORWARD, part - 1)] * (part > 0),
                    WEIGHT_GRADIENT: [(BACKWARD, part)],
                }.get(kind, [(FORWARD, part)] + [(BACKWARD, part + 1)] * (part < stages * chunks - 1))
                if not all((*need, number) in ends for need in needs):
                    break
                clocks[stage] = max([clocks[stage], *(ends[*need, number] for need in needs)]) + UNITS[kind]
                ends[BACKWARD if kind == INPUT_GRADIENT else kind, part, number] = clocks[stage]
                actions.pop()
        assert len(ends) > done, "deadlock"
    return max(clocks) / chunks


def most_held(actions):
    changes = {FORWARD: 1, BACKWARD: -1, INPUT_GRADIENT: 0, WEIGHT_GRADIENT: -1}
    return max(itertools.accumulate(changes[action.kind] for action in actions))


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_pass_runs_once_and_in_order_without_a_deadlock(name):
    for stages, chunks, count in sizes(name):
        lists = lists_of(SCHEDULES[name], stages, chunks, count)
        assert duration(lists, chunks) >= 3 * count
        for stage, actions in enumerate(lists):
            is_split = name == "zero-bubble" and stage > 0
            kinds = [FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT] if is_split else [FORWARD, BACKWARD]
            assert len(actions) == len(kinds) * chunks * count
            for kind, chunk in itertools.product(kinds, range(chunks)):
                assert [each.micro_batch for each in actions if each[:2] == (kind, chunk)] == list(range(count))


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_link_is_read_in_the_order_in_which_it_is_written(name):
    for stages, chunks, count in sizes(name):
        lists = lists_of(SCHEDULES[name], stages, chunks, count)
        for stage, kinds in itertools.product(range(stages), [[FORWARD], [BACKWARD, INPUT_GRADIENT]]):
            one, other = (
                [(each.chunk * stages + index + shift, each.micro_batch) for each in lists[index] if each.kind in kinds]
                for index, shift in [(stage, 1), ((stage + 1) % stages, 0)]
            )
            assert [each for each in one if each[0] < stages * chunks] == [each for each in other if each[0] > 0]


@pytest.mark.parametrize("name", SCHEDULES)
def test_how_many_activations_are_held(name):
    for stages, chunks, count in sizes(name):
        for stage, actions in enumerate(lists_of(SCHEDULES[name], stages, chunks, count)):
            limit = {"gpipe": count, "zero-bubble": stages}.get(name, stages - stage)
            if chunks > 1:
                limit = (chunks + 1) * stages - 2 * stage - 1
            assert most_held(actions) <= limit


@pytest.mark.parametrize("name", SCHEDULES)
def test_the_idle_time_is_that_of_the_theory(name):
    for stages, chunks, count in sizes(name):
        if count % stages == 0:
            idle = (stages - 1) * (1 if name == "zero-bubble" else 3 / chunks)
            assert duration(lists_of(SCHEDULES[name], stages, chunks, count), chunks) == pytest.approx(3 * count + idle)


def test_forward_passes_alone_never_deadlock():
    for stages, chunks, count in sizes("interleaved"):
        lists = lists_of(forward_only, stages, chunks, count)
        assert duration(lists, chunks) >= count
        assert {len(set(actions)) for actions in lists} == {chunks * count}


def test_a_deadlock_would_be_found():
    first, last = lists_of(SCHEDULES["1f1b"], 2, 1, 2)
    with pytest.raises(AssertionError, match="deadlock"):
        duration([last, first], 1)
