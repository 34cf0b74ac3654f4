"""What shares memory before a cut arrives apart. That is right until one of the two is changed in place."""

import weakref
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ... import GradientError
from ..._torch import has_own_memory
from ...pipeline._exchange.views import View, Views
from .._errors import SplitError
from .._holdings import WeightHoldings
from .._placeholders import current, is_foreign
from .._values import version

Outside = Mapping[int, tuple[torch.Tensor, int, str]]  # for a number: the tensor, its version, and who first used it


class _ViewError(SplitError, GradientError):
    """A refusal, and also what a `Stage` raises for the same fault."""


class Aliases:
    """Watches the tensors that a part has received.

    Args:
        earlier: what `among` gave in the part before.
        at: the module at which this part begins.
    """

    _bases: dict[int, str | int]  # the name of a weight, or the number of an outside tensor
    _arrays_of: dict[int, int]  # for an array's place among `_arrays`, its tensor

    def __init__(self, holdings: WeightHoldings, received: Mapping[int, torch.Tensor], earlier: Any, at: str) -> None:
        self._holdings = holdings
        self._at = at
        self._bases, shared, self._arrays_of = earlier or ({}, {}, {})
        self._tensors = {number: received[number] for number in (*self._bases, *self._arrays_of.values())}
        self._versions = {number: version(each) for number, each in self._tensors.items()}
        tensors: dict[Any, torch.Tensor] = {(number,): received[number] for number in shared}
        self._shared = Views({(number,): View(*each) for number, each in shared.items()}, tensors)
        self._arrays: list[weakref.ref[Any]] = []  # the results of `numpy()` and the like
        self._watched: list[tuple[Any, int]] = []
        self.are_any = bool(self._tensors or shared)

    def note_array(self, array: np.ndarray) -> None:
        self._arrays.append(weakref.ref(array))

    def go_live(self) -> None:
        arrays = (self._arrays[index]() for index in self._arrays_of)
        self._watched = [(each, zlib.crc32(each.tobytes())) for each in arrays if each is not None]

    def check(self, outside: Outside) -> None:
        """`WeightHoldings` notices a change to a weight itself."""
        try:
            self._shared.check()
        except GradientError:
            raise _ViewError(
                f"{current.module} changes a tensor in place that shares its memory with another from before the cut "
                f"at {self._at!r}, where the two have parted. Change it out of place, or take the view after the cut"
            ) from None
        changed = {number for number, each in self._tensors.items() if version(each) != self._versions[number]}
        for number, base in self._bases.items():
            if isinstance(base, str):
                if number in changed:
                    raise _apart(f"a view of {base!r}")
            elif number in changed or version(outside[base][0]) != outside[base][1]:
                raise _apart(f"a view of a tensor that {outside[base][2]} keeps")
        if changed or any(zlib.crc32(array.tobytes()) != stamp for array, stamp in self._watched):
            raise _apart("a NumPy array that shares a tensor's memory")

    def among(self, sent: Mapping[int, torch.Tensor], outside: Outside) -> Any:
        """For each tensor, the weight or outside tensor, the other sent tensors, and the arrays that it shares with."""
        kept: dict[str | int, Any] = {number: tensor for number, (tensor, _, _) in outside.items()}
        memories = {number: memory_of(each) for number, each in sent.items()}
        kept |= {name: each for name, each in self._holdings.buffers().items() if not is_foreign(each)}
        owners = {memory: key for key, tensor in kept.items() if (memory := memory_of(tensor))}
        owners |= self._parameter_memories()
        bases = {number: self._bases.get(number, owners.get(memory)) for number, memory in memories.items()}
        bases = {number: base for number, base in bases.items() if base is not None}
        shared = {}
        if self.are_any or len(set(memories.values())) < len(memories):
            views = self._shared.among({(number,): each for number, each in sent.items()})
            shared = {path[0]: tuple(view) for path, view in views.items()}
        arrays = {index: number for index, number in self._arrays_of.items() if number in sent}
        for index, array in enumerate(each() for each in self._arrays):
            if array is not None and isinstance(array.base, torch.Tensor):
                sharers = [number for number, memory in memories.items() if memory == memory_of(array.base)]
                arrays |= {index: sharers[0]} if sharers else {}
        return (bases, shared, arrays) if bases or shared or arrays else None

    def _parameter_memories(self) -> dict[Any, str]:
        """They stay where they are during a call, and looking at each would take long in every pass."""
        holdings = self._holdings
        if holdings.memories is None:
            weights = ((name, holdings[name]) for name in holdings.held())
            found = {memory_of(each): name for name, each in weights if isinstance(each, torch.nn.Parameter)}
            holdings.memories = {memory: name for memory, name in found.items() if memory}
        return holdings.memories


def memory_of(tensor: torch.Tensor | None) -> Any:
    if tensor is None or tensor.layout != torch.strided or not has_own_memory(tensor):
        return None
    address = tensor.untyped_storage().data_ptr()
    return (tensor.device, address) if address else None


def _apart(what: str) -> SplitError:
    return SplitError(
        f"{what} crosses a cut, where it becomes a copy, and {current.module} then changes one of the two in place. "
        "Take the view after the cut, or change it out of place"
    )
