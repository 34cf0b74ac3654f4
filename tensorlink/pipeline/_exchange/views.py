"""Tensors that share memory arrive apart, so a change to one would miss the others. This refuses such a change."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ... import GradientError
from ..._torch import version_of
from .._tensors.sharded import local
from .._tensors.trees import Path


class View(NamedTuple):
    """Where a tensor lay on the stage that made it. The last dimension is the bytes of an element."""

    storage: tuple[int, int]  # how many links it has crossed since, and its address there
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        size = tensor.element_size()
        storage, strides = (0, tensor.untyped_storage().data_ptr()), [size * each for each in tensor.stride()]
        return cls(storage, size * int(tensor.storage_offset()), (*tensor.shape, size), (*strides, 1))

    def overlaps(self, other: "View") -> bool:
        if self.storage != other.storage:
            return False
        start = min(self.offset, other.offset)
        marks = torch.zeros(max(self._end(), other._end()) - start, dtype=torch.bool, device="cpu")
        marks.as_strided(self.shape, self.strides, self.offset - start).fill_(True)
        return bool(marks.as_strided(other.shape, other.strides, other.offset - start).any())

    def is_within(self, other: "View") -> bool:
        return self.storage == other.storage and other.offset <= self.offset and self._end() <= other._end()

    def _end(self) -> int:
        return self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Views:
    """Watches those of a micro-batch's input tensors that shared a storage before the link."""

    def __init__(self, views: Mapping[Path, View], tensors: Mapping[Path, torch.Tensor]) -> None:
        self._watched = [(view, tensors[path], _state_of(tensors[path])) for path, view in views.items()]

    def check(self) -> None:
        changed = [(view, _has_changed(tensor, state)) for view, tensor, state in self._watched]
        for (one, has_changed), (other, _) in itertools.permutations(changed, 2):
            if has_changed and one.overlaps(other):
                raise GradientError(
                    f"this stage changed an input of shape {one.shape[:-1]} in place. On the stage before, it shared "
                    f"memory with one of shape {other.shape[:-1]}, which the unsplit model would change too. "
                    "Change it out of place, or send one tensor and take its views here"
                )

    def among(self, outputs: Mapping[Path, torch.Tensor]) -> dict[Path, View]:
        """The outputs that share a storage, or did before they were passed through this stage."""
        strided = {path: local(each.detach()) for path, each in outputs.items() if _is_strided(each)}
        views = {path: self._inherited(tensor) or View.of(tensor) for path, tensor in strided.items() if tensor.numel()}
        sharers = Counter(view.storage for view in views.values())
        return {path: view for path, view in views.items() if sharers[view.storage] > 1}

    def _inherited(self, output: torch.Tensor) -> View | None:
        for view, tensor, _ in self._watched:
            share = local(tensor.detach())
            if 0 <= output.data_ptr() - share.data_ptr() < share.nbytes:
                return view._replace(storage=(view.storage[0] + 1, view.storage[1]))
        return None


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _state_of(tensor: torch.Tensor) -> Any:
    return tensor.clone() if tensor.is_inference() else version_of(tensor)


def _has_changed(tensor: torch.Tensor, state: Any) -> bool:
    if not tensor.is_inference():
        return bool(version_of(tensor) != state)
    return tensor.shape != state.shape or not torch.allclose(tensor, state, rtol=0, atol=0, equal_nan=True)
