"""Whether the memory that a tensor or an array describes is really there, and whether two of them share any."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._memory.mapping import is_readable, is_writable

Array = np.ndarray[Any, Any]


class Extent(NamedTuple):
    """The bytes of one or more elements. `steps` has a length and a positive or zero stride for each dimension."""

    start: int
    end: int
    itemsize: int
    steps: tuple[tuple[int, int], ...]


def extent_of(value: torch.Tensor | Array) -> Extent:
    if isinstance(value, torch.Tensor):
        start, itemsize = value.data_ptr(), value.element_size()
        strides: Sequence[int] = [stride * itemsize for stride in value.stride()]
    else:
        start, itemsize, strides = value.ctypes.data, value.itemsize, value.strides
    end, steps = start + itemsize, []
    for length, stride in zip(value.shape, strides, strict=True):
        if length > 1:
            steps.append((length, abs(stride)))
            start += min(stride, 0) * (length - 1)
            end += max(stride, 0) * (length - 1)
    return Extent(start, end, itemsize, tuple(steps))


def tensor_fault(tensor: torch.Tensor, writing: bool = False) -> str | None:
    """What is wrong with the memory of a dense tensor that has elements and a storage."""
    storage = tensor.untyped_storage()
    if tensor.is_contiguous():
        span = tensor.nbytes
    else:
        last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
        span = (last + 1) * tensor.element_size()
    needed = int(tensor.storage_offset()) * tensor.element_size() + span
    if needed > storage.nbytes() or not storage.data_ptr():
        return f"needs {needed:,} bytes of a storage that was freed or shrunk to {storage.nbytes():,}"
    if storage.resizable() or not tensor.is_cpu:  # torch's own memory
        return None
    return _mapping_fault(tensor.data_ptr(), tensor.data_ptr() + span, writing)


def array_fault(array: Array, writing: bool = False) -> str | None:
    """What is wrong with the memory of an array that has bytes."""
    if array.flags.owndata and array.flags.forc:
        return None
    start, end, _, _ = extent_of(array)
    first, last = _memory_under(array)
    if start < first or end > last:
        return "reaches outside the memory that it is a view of"
    return _mapping_fault(start, end, writing)


def overlap(extents: Sequence[Extent]) -> list[int]:
    """The indices of extents among which some byte is covered twice, if there are any."""
    clusters: list[list[int]] = []
    end = 0
    for index in sorted(range(len(extents)), key=lambda index: extents[index].start):
        if not clusters or extents[index].start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, extents[index].end)
    return next((sorted(each) for each in clusters if _covers_twice([extents[index] for index in each])), [])


def _mapping_fault(start: int, end: int, writing: bool) -> str | None:
    """For memory that somebody else has mapped. A file is cut short from its end, so the last byte speaks for all."""
    if not is_readable(end - 1):
        return "lies in a mapping that was closed, or in a file that was cut short"
    if writing and not (is_writable(start) and is_writable(end - 1)):
        return "lies in read-only memory"
    return None


def _memory_under(array: Array) -> tuple[int, int]:
    """The bounds of whatever owns an array's memory, as far as that can be followed."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview) or type(owner).__name__ == "DummyArray":  # as_strided's
        if isinstance(owner, np.ndarray):
            array = owner
            if array.flags.owndata:
                return array.ctypes.data, array.ctypes.data + array.nbytes
        try:
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        except ValueError:  # it was released
            return 0, 0
    if isinstance(owner, torch.Tensor):
        storage = owner.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    if getattr(owner, "closed", False) is True:
        return 0, 0
    with contextlib.suppress(TypeError, ValueError, BufferError):  # else it does not say
        array = np.frombuffer(owner, np.uint8)
    return extent_of(array)[:2] if array.size else (0, 0)


def _covers_twice(extents: list[Extent]) -> bool:
    """Exact, so that the columns of one matrix pass, and linear in the memory that they span."""
    if len(extents) == 1 and _is_nested(extents[0]):
        return False
    start, end = extents[0].start, max(extent.end for extent in extents)
    covered = sum(extent.itemsize * math.prod(length for length, _ in extent.steps) for extent in extents)
    if covered > end - start:
        return True
    unit = 0
    for extent in extents:
        unit = math.gcd(unit, extent.start - start, extent.itemsize, *(stride for _, stride in extent.steps))
    marks = np.zeros((end - start) // unit, bool)
    for extent in extents:
        shape, strides = zip(*extent.steps, (extent.itemsize // unit, unit), strict=True)
        np.ndarray(shape, bool, marks, (extent.start - start) // unit, [each // unit for each in strides])[...] = True
    return int(np.count_nonzero(marks)) * unit < covered


def _is_nested(extent: Extent) -> bool:
    """Whether each dimension steps over all the finer ones, as in any slice or permutation of a dense tensor."""
    span = extent.itemsize
    for length, stride in sorted(extent.steps, key=lambda step: step[1]):
        if stride < span:
            return False
        span += (length - 1) * stride
    return True
