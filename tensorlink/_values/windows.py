"""Which elements of a tensor a rank has.

A *window* gives, for each dimension, the runs of indices that a shard holds, in the shard's order. There is one run,
except in the strided shards that FSDP2 makes on top of tensor parallelism.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .._torch.meshes import cut_of, is_dtensor, local_tensor

Shape = tuple[int, ...]
Runs = tuple[tuple[int, int], ...]
Window = tuple[Runs, ...]
Cuts = tuple[tuple[int, int] | None, ...]  # for each of a mesh's dimensions: the tensor's, and its split factor


class Sharding(NamedTuple):
    """How a tensor is spread over the ranks of its publisher. A plain one is all the leader's."""

    mesh: Shape = ()
    cuts: Cuts = ()
    places: Shape = (0,)  # of the mesh's ranks among all the publisher's, in the mesh's order

    def windows(self, shape: Shape) -> Iterator[tuple[int, Window]]:
        """The places that hold elements. Of several replicas only the first counts."""
        for place, coordinate in zip(self.places, np.ndindex(*self.mesh), strict=True):
            is_replica = any(index for index, cut in zip(coordinate, self.cuts, strict=True) if cut is None)
            if not is_replica and all(extents(window := window_at(shape, self.mesh, self.cuts, coordinate))):
                yield place, window


class Box(NamedTuple):
    """Elements that two windows share: where they start in the shard of each, and how many they are."""

    source: Shape
    target: Shape
    extents: Shape


def whole(shape: Shape) -> Window:
    return tuple(((0, length),) if length else () for length in shape)


def extents(window: Window) -> Shape:
    return tuple(sum(stop - start for start, stop in runs) for runs in window)


@functools.lru_cache(maxsize=4096)
def window_at(shape: Shape, mesh: Shape, cuts: Cuts, coordinate: Shape) -> Window:
    window = list(whole(shape))
    for count, cut, index in zip(mesh, cuts, coordinate, strict=True):
        if cut is not None:
            dimension, factor = cut
            groups = (_chunk(window[dimension], factor, group) for group in range(factor))
            window[dimension] = tuple(run for group in groups for run in _chunk(group, count, index))
    return tuple(window)


def cuts_of(tensor: Any) -> Cuts:
    cuts = map(cut_of, tensor.placements)
    return tuple(cut and (cut[0] % tensor.ndim, cut[1]) for cut in cuts)


def window_of(tensor: Any) -> Window:
    """This rank's. Raises `ValueError`, with the end of a sentence about the tensor, if that cannot be told."""
    if not is_dtensor(tensor):
        return whole(tuple(tensor.shape))
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("is on a mesh that this rank is not part of")
    window = window_at(tuple(tensor.shape), tuple(mesh.shape), cuts_of(tensor), tuple(coordinate))
    if (shape := tuple(local_tensor(tensor).shape)) != extents(window):
        raise ValueError(f"has a local shard of shape {shape}, where its shape and placements give {extents(window)}")
    return window


def overlaps(source: Window, target: Window) -> Iterator[Box]:
    for spans in itertools.product(*map(_shared_spans, source, target)):
        yield Box(*(tuple(span[field] for span in spans) for field in range(3)))


def box_in(tensor: torch.Tensor, start: Shape, lengths: Shape) -> torch.Tensor:
    return tensor[tuple(slice(first, first + length) for first, length in zip(start, lengths, strict=True))]


def cut_out(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    """A window's shard of a whole tensor."""
    for dimension, runs in enumerate(window):
        parts = [tensor.narrow(dimension, start, stop - start) for start, stop in runs or [(0, 0)]]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
    return tensor


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts, which may leave the last ones empty."""
    size = -(-extents((runs,))[0] // count)
    low, high = index * size, (index + 1) * size
    kept = ((start + max(low - at, 0), min(stop, start + high - at)) for at, start, stop in _placed(runs))
    return tuple(run for run in kept if run[0] < run[1])


def _placed(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each with the index in the shard at which it starts."""
    at = 0
    for start, stop in runs:
        yield at, start, stop
        at += stop - start


def _shared_spans(source: Runs, target: Runs) -> list[tuple[int, int, int]]:
    return [
        (at + low - start, to + low - first, high - low)
        for at, start, stop in _placed(source)
        for to, first, last in _placed(target)
        if (low := max(start, first)) < (high := min(stop, last))
    ]
