"""One micro-batch in one chunk, from its forward pass to its backward pass."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._exchange.messages import ChunkInput, seeds_for
from .._exchange.views import Views
from .._hooks.randomness import Stream
from .._tensors.trees import Path, Tree
from .boundary import Entry
from .replay import Replay


class MicroBatch:
    """Holds the activations, or only what it takes to compute them again.

    Args:
        compute: the chunk's work, from a value and its target to the next such pair, or to the loss.
        stream: the random numbers, if they are seeded or will be replayed.
    """

    entry: Entry
    compress: str | None  # for the gradients that go back

    def __init__(self, compute: Callable[[Any, Any], Any], stream: Stream | None) -> None:
        self._compute = compute
        self._stream = stream
        self._places: Sequence[Path] = ()
        self._replay: Replay | None = None
        self._outputs: list[torch.Tensor] = []
        self._output_count = 0

    def forward(self, parcel: ChunkInput, replay: Replay | None) -> tuple[Tree, Views]:
        """The result, and the inputs that shared memory. With a `replay`, the activations are dropped."""
        self._places = parcel.places
        self.compress = parcel.compress
        self._replay = replay
        pair = self._admit(parcel.pair)
        views = Views(parcel.views, Tree(pair).tensors if parcel.views else {})
        # Before a replay too, grad mode stays on. That picks the same kernels, and shows which outputs require grad.
        result = self._run(pair)
        views.check()
        outputs = list(result.trainable().values())
        self._output_count = len(outputs)
        if self._replay:
            self._replay.remember(outputs)
        else:
            self._outputs = outputs
        return result, views

    def roots_and_seeds(self, gradients: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Where the backward pass starts, given the packed gradients of the outputs that require grad."""
        given = {i: gradient for i, gradient in enumerate(gradients[: self._output_count]) if gradient is not None}
        if self._replay and given:
            self._outputs = self._replay.run(lambda pair: list(self._run(self._admit(pair)).trainable().values()))
        roots = [self._outputs[i] for i in given]
        self._outputs, self._replay = [], None
        return roots, seeds_for(roots, given.values())

    def in_backward(self) -> contextlib.AbstractContextManager[Any]:
        return self._stream.in_backward() if self._stream else contextlib.nullcontext()

    def _admit(self, pair: Any) -> Any:
        self.entry = Entry(self._places)
        return self.entry.admit(pair)

    def _run(self, pair: Any) -> Tree:
        with self._stream.from_the_start() if self._stream else contextlib.nullcontext():
            return Tree(self._compute(*pair))
