"""One micro-batch on one stage, from its forward pass to its backward pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .._torch import buffer_slots
from ._boundary import Gradients, Watch, copy_of, enter, run_backward, trainable
from ._randomness import Stream
from ._replicas import arm

_Buffers = dict[tuple[nn.Module, str], torch.Tensor]


class MicroBatch:
    """Holds the activations, or with `replayed` only what it takes to compute them again.

    Args:
        compute: the stage's work, from its input to its output or loss.
        value: the input.
        places: where the previous stage expects gradients for the input.
        stream: the random numbers, if they are seeded or will be replayed.
        replayed: the modules that `compute` runs, if it is to run them twice.
    """

    def __init__(
        self,
        compute: Callable[[Any], Any],
        value: Any,
        places: Sequence[int],
        stream: Stream | None,
        replayed: Sequence[nn.Module],
    ) -> None:
        self._compute = compute
        self._value = value
        self._places = places
        self._stream = stream
        self._replayed = replayed
        self._buffers: _Buffers = {}
        self._outputs: list[torch.Tensor] = []
        self._output_count = 0
        self._input_gradients: Gradients = ()

    def forward(self) -> Any:
        if self._replayed:
            before = {slot: buffer.clone() for slot, buffer in _buffers_of(self._replayed).items()}
            # With grad mode on, so that it picks the replay's kernels and shows which outputs require grad.
            # On a copy, because the module may change its input in place, and loss_fn its target.
            output = self._run(copy_of(self._value))
            after = _buffers_of(self._replayed)
            self._buffers = {slot: old for slot, old in before.items() if not _is_unchanged(old, after.get(slot))}
            self._output_count, self._outputs = len(self._outputs), []
        else:
            output = self._run(self._value)
            self._output_count, self._value = len(self._outputs), None
        return output

    def backward(self, gradients: Gradients, to_reduce: list[Any], watch: Watch) -> Gradients:
        """Takes the gradients of the outputs that require grad, and returns those of the input.

        The `DistributedDataParallel` wrappers in `to_reduce` reduce during this pass.
        """
        given = {i: gradient for i, gradient in enumerate(gradients[: self._output_count]) if gradient is not None}
        if self._replayed and given:
            with _swapped_in(self._buffers):
                self._run(self._value)
            if len(self._outputs) != self._output_count:
                raise RuntimeError("recompute=True needs a module that gives the same outputs when it is run again")
        roots = [self._outputs[i] for i in given]
        seeds = [gradient.to(root.device) for gradient, root in zip(given.values(), roots, strict=True)]
        extra = arm(to_reduce)
        with self._stream.in_backward() if self._stream else contextlib.nullcontext():
            run_backward(roots + extra, [*seeds, *map(torch.ones_like, extra)], watch)
        return self._input_gradients

    def _run(self, value: Any) -> Any:
        value, self._input_gradients = enter(value, self._places)
        with self._stream.from_the_start() if self._stream else contextlib.nullcontext():
            output = self._compute(value)
        self._outputs = list(trainable(output).values())
        return output


def _buffers_of(modules: Sequence[nn.Module]) -> _Buffers:
    owners = (owner for module in modules for owner in module.modules())
    slots = ((owner, name, buffer) for owner in owners for name, buffer in owner.named_buffers(recurse=False))
    return {(owner, name): buffer for owner, name, buffer in slots if not nn.parameter.is_lazy(buffer)}


def _is_unchanged(old: torch.Tensor, new: torch.Tensor | None) -> bool:
    return new is not None and old.layout is torch.strided and torch.equal(old, new)


@contextlib.contextmanager
def _swapped_in(buffers: _Buffers) -> Iterator[None]:
    """The replay sees the buffers as the first pass did, and batch statistics are not counted twice."""
    current = {(owner, name): buffer_slots(owner)[name] for owner, name in buffers}
    for (owner, name), buffer in buffers.items():
        buffer_slots(owner)[name] = buffer
    try:
        yield
    finally:
        for (owner, name), kept in current.items():
            buffer_slots(owner)[name] = kept
