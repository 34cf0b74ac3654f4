"""The `torch.Generator`s that a pass draws from. A replay draws nothing, so their states are handed on."""

from typing import Any

import torch

from .._errors import SplitError
from .._placeholders import current
from .snapshots import state_of


class Generators:
    def __init__(self) -> None:
        self._starts: dict[torch.Generator, int] = {}  # in the order in which the pass has met them
        self._stale: dict[torch.Generator, tuple[int, Any]] = {}

    def meet(self, generator: torch.Generator, start: int | None = None) -> None:
        if generator not in self._starts:
            self._starts[generator] = state_of(generator) if start is None else start

    def take_over(self, earlier: Any) -> None:
        """One that did not start as the earlier part's has gone on by itself, in an earlier micro-batch."""
        for (generator, start), (its_start, state) in zip(self._starts.items(), earlier, strict=True):
            if start == its_start:
                generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            else:
                self._stale[generator] = state_of(generator), (its_start, state)

    def check(self) -> None:
        if any(state_of(generator) != state for generator, (state, _) in self._stale.items()):
            raise SplitError(
                f"{current.module} draws from one torch.Generator on both sides of a cut and keeps it between "
                "micro-batches, which would repeat its numbers. Leave out generator=, or seed it in each forward pass"
            )

    def hand_on(self) -> list[Any]:
        return [
            self._stale[each][1] if each in self._stale else (start, each.get_state().numpy().tobytes())
            for each, start in self._starts.items()
        ]
