"""How large a step's micro-batches are. The stage that has the data reads this, and the last stage weighs by it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch

from ..._torch import pytree
from .trees import Path, Tree, are_plain_tensors, is_dense

IGNORED = -100

# For one place in the micro-batches, what each has there: integers as a tensor on the CPU, and otherwise their number.
Column = list[Any]


def rows_of(inputs: Sequence[Any]) -> list[int] | None:
    """The first dimension of the inputs. Where their tensors disagree, one that never changes is no batch."""
    if are_plain_tensors(inputs) and all(map(torch.Tensor.dim, inputs)):
        return [each.size(0) for each in inputs]
    columns = [
        [each.size(0) if each is not None and each.ndim else 0 for each in column] for column in _by_place(inputs)
    ]
    columns = [each for each in columns if any(each)]
    changing = [each for each in columns if len(set(each) - {0}) > 1]
    rows = [set(each) - {0} or {0} for each in zip(*(changing or columns[:1]), strict=True)]
    return [each.pop() for each in rows] if rows and all(len(each) == 1 for each in rows) else None


def have_equal_shapes(inputs: Sequence[Any]) -> bool:
    def shapes(value: Any) -> list[Any]:
        leaves = pytree.tree_leaves(value) + list(_tensors_in(value).values())
        return [each.numel() if getattr(each, "is_nested", False) else getattr(each, "shape", None) for each in leaves]

    first, *others = map(shapes, inputs)
    return all(each == first for each in others)


def columns_of(targets: Sequence[Any]) -> list[Column]:
    """A single number beside larger tensors, such as a temperature, is left out."""
    if are_plain_tensors(targets) and all(map(torch.is_floating_point, targets)):
        return [list(map(torch.numel, targets))]
    columns = _by_place(targets)
    larger = [column for column in columns if any(each is not None and each.ndim for each in column)]
    if len(larger) > 1:
        larger = list(map(_with_float_mask_as_bools, larger))
    return [list(map(_entry, column)) for column in larger or columns]


def masks_among(targets: Sequence[Column]) -> list[Column]:
    """Those that hold only zeros and ones, and stand beside other targets."""
    return [column for column in targets if all(map(_is_binary, column))] if len(targets) > 1 else []


def labels_in(inputs: Sequence[Any], is_shifted: bool) -> tuple[Column | None, bool]:
    """What a model of transformers would average over, and whether it leaves out the first label of each row."""
    if type(inputs[0]) is not torch.Tensor and all(isinstance(each, Mapping) for each in inputs):
        if all(each.get("num_items_in_batch") is not None for each in inputs):
            return [int(each["num_items_in_batch"]) for each in inputs], False
        for name in ("shift_labels", "labels"):
            if all(isinstance(each.get(name), torch.Tensor) for each in inputs):
                return [_entry(each[name]) for each in inputs], is_shifted and name == "labels"
    return None, False


def classes_in(inputs: Sequence[Any]) -> list[Column]:
    """Whatever a model could give to a cross entropy of its own."""
    columns = _by_place(inputs)
    return [
        list(map(_entry, column))
        for column in columns
        if all(each is not None and each.dtype is torch.int64 for each in column)
    ]


def kept(labels: torch.Tensor, is_shifted: bool, ignored: int) -> torch.Tensor:
    """The labels that count, in order."""
    labels = _moved(labels, is_shifted)
    return labels[labels != ignored]


def elements(column: Column) -> list[int]:
    return [each if type(each) is int else each.numel() for each in column]


def counts(column: Column, is_shifted: bool = False, ignored: int = IGNORED) -> list[int]:
    return [each if type(each) is int else int((_moved(each, is_shifted) != ignored).sum()) for each in column]


def _moved(labels: torch.Tensor, is_shifted: bool) -> torch.Tensor:
    return (labels[..., 1:] if is_shifted and labels.ndim else labels).long()


def _entry(tensor: torch.Tensor | None) -> Any:
    if tensor is None:
        return 0
    is_whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)
    return tensor.cpu() if is_dense(tensor) and is_whole and not tensor.is_meta else tensor.numel()


def _with_float_mask_as_bools(column: list[Any]) -> list[Any]:
    is_mask = all(each is not None and each.is_floating_point() and _is_binary(each) for each in column)
    return [each != 0 for each in column] if is_mask else column


def _is_binary(entry: Any) -> bool:
    return is_dense(entry) and not entry.is_meta and bool(((entry == 0) | (entry == 1)).all())


def _by_place(micro_batches: Sequence[Any]) -> list[list[torch.Tensor | None]]:
    found = list(map(_tensors_in, micro_batches))
    return [[each.get(path) for each in found] for path in dict.fromkeys(path for each in found for path in each)]


def _tensors_in(value: Any) -> dict[Path, torch.Tensor]:
    """Other objects and arrays are looked at only if there is nothing else."""
    if value is None:
        return {}
    if tensors := Tree(value, into_objects=False).tensors or Tree(value).tensors:
        return tensors
    arrays = [each for each in pytree.tree_leaves(value) if isinstance(each, numpy.ndarray)]
    return {(number,): _like(each) for number, each in enumerate(arrays)}


def _like(array: Any) -> torch.Tensor:
    return (
        torch.from_numpy(array.astype("int64")) if array.dtype.kind in "iu" else torch.empty(array.shape, device="meta")
    )
