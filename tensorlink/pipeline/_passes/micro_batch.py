"""One micro-batch in one chunk, from its forward pass to its backward pass."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._exchange.messages import ChunkInput, unpack_gradient
from .._exchange.views import View, Views
from .._hooks.randomness import RandomStream
from .._tensors.trees import Path, Tree
from .boundary import Gradients, enter
from .replay import Replay

_NO_VIEWS = Views({}, {})


class MicroBatch:
    """Holds the activations, or only what it takes to compute them again.

    Args:
        compute: the chunk's work, from a value and its target to the next such pair, or to the loss.
        anchor: the leaf that the received tensors come from.
        stream: the random numbers, unless the caller's will do.
        replay: if there is one, the activations are dropped.
    """

    gradients: Gradients  # of what was received, once the backward pass has run
    compress: str | None  # for those

    def __init__(
        self,
        compute: Callable[[Any, Any], Any],
        anchor: torch.Tensor,
        stream: RandomStream | None,
        replay: Replay | None,
    ) -> None:
        self.stream = stream
        self._compute = compute
        self._anchor = anchor
        self._replay = replay

    def forward(self, source: ChunkInput) -> tuple[Tree, list[Path], Views]:
        """The result, where it requires grad, and the inputs that shared memory."""
        self._places, self.compress = source.places, source.compress
        # Before a replay too, grad mode stays on. That picks the same kernels, and shows which outputs require grad.
        result, views = self._run(source.pair, source.views)
        trainable = result.trainable()
        self._outputs, self._output_count = list(trainable.values()), len(trainable)
        if self._replay:
            self._replay.remember(self._outputs)
            self._outputs = []
        return result, list(trainable), views

    def roots_and_seeds(self, gradients: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Where the backward pass starts, given the packed gradients of the outputs that require grad."""
        gradients = gradients[: self._output_count]  # a loss that requires no grad is offered one too
        outputs, replay, self._outputs, self._replay = self._outputs, self._replay, [], None
        if replay and any(each is not None for each in gradients):
            outputs = replay.run(lambda pair: list(self._run(pair, {})[0].trainable().values()))
        roots, seeds = [], []
        for output, gradient in zip(outputs, gradients, strict=False):
            if gradient is not None:
                roots.append(output)
                is_plain = type(gradient) is type(output) is torch.Tensor and gradient.is_cpu and output.is_cpu
                seeds.append(gradient if is_plain else unpack_gradient(gradient, output))
        return roots, seeds

    def _run(self, pair: Any, shared: Mapping[Path, View]) -> tuple[Tree, Views]:
        self.gradients = [None] * len(self._places)
        if self._places:
            pair = enter(pair, self._places, self._anchor, self.gradients)
        views = Views(shared, Tree(pair).tensors) if shared else _NO_VIEWS
        result = Tree(self.stream.run(self._compute, *pair) if self.stream else self._compute(*pair))
        if shared:
            views.check()
        return result, views
