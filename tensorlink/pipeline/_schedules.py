"""What each stage does in a call, and in which order. These are pure functions, which know nothing of torch.

Three stages take four micro-batches. F is a forward pass and B a backward pass, which zero-bubble splits into
the input gradient I and the weight gradient W:

    gpipe         stage 0   F0 F1 F2 F3 B0 B1 B2 B3
    1f1b          stage 0   F0 F1 F2 B0 F3 B1 B2 B3
                  stage 2   F0 B0 F1 B1 F2 B2 F3 B3
    zero-bubble   stage 2   F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "backward", "input gradient", "weight gradient"


class Action(NamedTuple):
    kind: str
    chunk: int
    micro_batch: int


class Position(NamedTuple):
    """A stage's place in its pipeline."""

    stage: int
    num_stages: int
    chunks: int

    def part(self, chunk: int) -> int:
        """Which part of the model one of this stage's chunks is."""
        return chunk * self.num_stages + self.stage

    def begins_model(self, chunk: int) -> bool:
        return self.part(chunk) == 0

    def ends_model(self, chunk: int) -> bool:
        return self.part(chunk) == self.chunks * self.num_stages - 1


def forward_only(position: Position, count: int) -> list[Action]:
    return [action for action in _in_rounds(FORWARD, position, count) if action.micro_batch < count]


def gpipe(position: Position, count: int) -> list[Action]:
    return [Action(kind, 0, number) for kind in (FORWARD, BACKWARD) for number in range(count)]


def one_forward_one_backward(position: Position, count: int) -> list[Action]:
    """With several chunks, this is the interleaved schedule of Narayanan et al. (2021)."""
    forwards, backwards = _in_rounds(FORWARD, position, count), _in_rounds(BACKWARD, position, count)
    later = position.num_stages - position.stage - 1
    # With chunks, running twice as far ahead of the later stages keeps the links' delays off the critical path.
    held = 1 + (later if position.chunks == 1 else 2 * later + (position.chunks - 1) * position.num_stages)
    actions = forwards[:held]
    for done, backward in enumerate(backwards):
        actions += [backward, *forwards[held + done : held + done + 1]]
    # Leaving out the micro-batches that only filled the last round cannot make any stage wait for more.
    return [action for action in actions if action.micro_batch < count]


def zero_bubble(position: Position, count: int) -> list[Action]:
    """ZB-H1 of Qi et al. (2024): 1F1B in which stage `i` lets `i` weight gradients wait. The first splits nothing."""
    actions = []
    for action in one_forward_one_backward(position, count):
        if action.kind == FORWARD or position.stage == 0:
            actions.append(action)
            continue
        actions.append(action._replace(kind=INPUT_GRADIENT))
        if action.micro_batch >= position.stage:
            actions.append(Action(WEIGHT_GRADIENT, 0, action.micro_batch - position.stage))
    return actions + [Action(WEIGHT_GRADIENT, 0, number) for number in range(max(count - position.stage, 0), count)]


@functools.lru_cache(maxsize=64)
def actions_of(schedule: str, position: Position, count: int) -> tuple[Action, ...]:
    """Most steps are like the one before."""
    return tuple(SCHEDULES[schedule](position, count))


def _in_rounds(kind: str, position: Position, count: int) -> list[Action]:
    """A round takes one micro-batch for each stage through all chunks. The last round is filled up."""
    size = position.num_stages
    chunks = range(position.chunks) if kind == FORWARD else range(position.chunks - 1, -1, -1)
    return [Action(kind, chunk, first + i) for first in range(0, count, size) for chunk in chunks for i in range(size)]


SCHEDULES: dict[str, Callable[[Position, int], list[Action]]] = {
    "1f1b": one_forward_one_backward,
    "gpipe": gpipe,
    "interleaved": one_forward_one_backward,
    "zero-bubble": zero_bubble,
}
