"""What `recompute=True` keeps of a forward pass, so that running it again computes the same."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ... import GradientError
from ..._torch import buffer_slots
from .._tensors.backward import inside_a_backward_pass
from .._tensors.fingerprints import are_alike, fingerprint
from .._tensors.trees import copy_of, is_dense

_Buffers = dict[tuple[nn.Module, str], torch.Tensor | None]

_SMALL = 1024  # elements
_CPU_TOLERANCE = 1e-5
_GPU_TOLERANCE = 2e-2  # some kernels add in another order each time, in half precision


class Replay:
    """Made before the first pass, which alone gets the real input and the real buffers.

    `pending` has the call's earlier replays that are still to run, and this one joins them.
    """

    def __init__(self, value: Any, modules: Sequence[nn.Module], pending: "set[weakref.ref[Replay]]") -> None:
        self._value = copy_of(value, into_objects=True)
        self._modules = modules
        self._pending = pending
        self._buffers = _copies_of(_buffers_of(modules))
        self._records: list[_FirstOutput] = []

    def remember(self, outputs: Sequence[torch.Tensor]) -> None:
        """Note what the first pass gave, and which buffers it changed."""
        before, now = self._buffers, _buffers_of(self._modules)
        self._buffers = {slot: old for slot, old in before.items() if slot in now and not _is_unchanged(old, now[slot])}
        self._buffers |= _copies_of({slot: new for slot, new in now.items() if slot not in before})  # lazy ones
        for reference in list(self._pending) if self._buffers else ():
            if (earlier := reference()) is not None:  # if it left a buffer alone, it saw that as this one did
                earlier._buffers = self._buffers | earlier._buffers
        self._pending.add(weakref.ref(self, self._pending.discard))  # a `WeakSet`'s callback could swallow Ctrl-C
        self._records = list(map(_FirstOutput, outputs))

    def run(self, compute: Callable[[Any], list[torch.Tensor]]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = []

        def again() -> None:
            with torch.enable_grad(), _swapped_in(_copies_of(self._buffers)):
                outputs.extend(compute(self._value))

        inside_a_backward_pass(again)  # where a client refuses to move a message twice, as under any checkpoint
        if len(outputs) != len(self._records) or not all(map(_FirstOutput.matches, self._records, outputs)):
            raise GradientError(
                "recompute=True needs a module that gives the same outputs when it is run again, and this one did "
                "not. It may depend on an attribute that has changed since, or on random numbers that are not "
                "torch's. Keep such state in a buffer, or leave recompute off on this stage"
            )
        return outputs


class _FirstOutput:
    """An output of the first pass: its fingerprint, or all of it where that is about as small, and quicker."""

    def __init__(self, output: torch.Tensor) -> None:
        self._is_whole = _is_small(output)
        self._kept = output.detach().clone() if self._is_whole else fingerprint(output)

    def matches(self, output: torch.Tensor) -> bool:
        if self._is_whole and _is_small(output) and torch.equal(self._kept, output):
            return True
        first = fingerprint(self._kept) if self._is_whole else self._kept
        return are_alike(first, fingerprint(output), _CPU_TOLERANCE if output.is_cpu else _GPU_TOLERANCE)


def _is_small(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.numel() <= _SMALL


def _buffers_of(modules: Sequence[nn.Module]) -> _Buffers:
    owners = (owner for module in modules for owner in module.modules())
    slots = ((owner, name, buffer) for owner in owners for name, buffer in buffer_slots(owner).items())
    return {(owner, name): buffer for owner, name, buffer in slots if not isinstance(buffer, nn.UninitializedBuffer)}


def _copies_of(buffers: _Buffers) -> _Buffers:
    """A tensor that fills two slots is copied once."""
    copies = {buffer: None if buffer is None else buffer.clone() for buffer in dict.fromkeys(buffers.values())}
    return {slot: copies[buffer] for slot, buffer in buffers.items()}


def _is_unchanged(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    if old is None or new is None:
        return old is new
    return new.is_meta or (old.layout is torch.strided and torch.equal(old, new))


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
