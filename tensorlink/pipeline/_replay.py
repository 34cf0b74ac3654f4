"""What `recompute=True` keeps of a forward pass, so that running it again computes the same."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import GradientError
from .._torch import buffer_slots
from ._backward import inside_a_backward_pass
from ._fingerprints import are_alike, fingerprint
from ._trees import copy_of

_Buffers = dict[tuple[nn.Module, str], torch.Tensor]

_CPU_TOLERANCE = 1e-5
_GPU_TOLERANCE = 2e-2  # some kernels add in another order each time, in half precision


class Replay:
    """Made before the first pass, which alone gets the real input and the real buffers."""

    def __init__(self, value: Any, modules: Sequence[nn.Module]) -> None:
        self._value = copy_of(value, into_objects=True)
        self._modules = modules
        self._buffers = {slot: buffer.clone() for slot, buffer in _buffers_of(modules).items()}
        self._fingerprints: list[torch.Tensor] = []

    def remember(self, outputs: Sequence[torch.Tensor]) -> None:
        """Note what the first pass gave, and which buffers it changed."""
        now = _buffers_of(self._modules)
        self._buffers = {slot: old for slot, old in self._buffers.items() if not _is_unchanged(old, now.get(slot))}
        self._fingerprints = [fingerprint(output) for output in outputs]

    def run(self, compute: Callable[[Any], list[torch.Tensor]]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = []

        def again() -> None:
            with torch.enable_grad(), _swapped_in(self._buffers):
                outputs.extend(compute(self._value))

        inside_a_backward_pass(again)  # where a client refuses to move a message twice, as under any checkpoint
        if len(outputs) != len(self._fingerprints) or not all(map(_matches, outputs, self._fingerprints)):
            raise GradientError(
                "recompute=True needs a module that gives the same outputs when it is run again, and this one did "
                "not. It may depend on an attribute that has changed since, or on random numbers that are not "
                "torch's. Keep such state in a buffer, or leave recompute off on this stage"
            )
        return outputs


def _matches(output: torch.Tensor, first: torch.Tensor) -> bool:
    return are_alike(first, fingerprint(output), _CPU_TOLERANCE if output.is_cpu else _GPU_TOLERANCE)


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
