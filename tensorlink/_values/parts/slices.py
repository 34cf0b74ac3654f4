"""What has come for one tensor of a reader, and how it is written there."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ..capture import as_integers
from ..compression import Codec
from ..decode import CPU, Pending, copy_elements
from ..extent import Array
from ..windows import Box, Shape, box_in
from .changes import unpack_positions
from .tiles import Tile


class Packed(NamedTuple):
    """A compressed shard, which has to come whole."""

    data: "Slice"
    codec: Codec
    shape: Shape
    boxes: list[Box]


class Slice(Pending):
    """The elements of one window, in tiles. Writing them twice does no harm."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tiles: list[Tile] = []
        self.packed: list[Packed] = []

    @property
    def is_patch(self) -> bool:
        return any(tile.positions is not None for tile in self.tiles)

    def write(self, out: torch.Tensor) -> None:
        out = out.detach()
        for at, lengths, values, packed in self.tiles:
            if packed is None:
                copy_elements(values.view(lengths), box_in(out, at, lengths))
            elif values.numel():
                _scatter(values, unpack_positions(packed, math.prod(lengths)), box_in(out, at, lengths))
        for data, codec, shape, boxes in self.packed:
            raw = torch.empty(codec.nbytes, dtype=torch.uint8, device=out.device)
            shard = torch.empty(shape, dtype=self.dtype, device=out.device)
            data.write(raw)
            codec.unpack(raw, shard.view(-1))
            for box in boxes:
                copy_elements(box_in(shard, box.source, box.extents), box_in(out, box.target, box.extents))

    def made(self, shape: Shape, strides: Shape) -> torch.Tensor:
        self.write(tensor := torch.empty_strided(shape, strides, dtype=self.dtype, device=CPU))
        return tensor


def _scatter(values: torch.Tensor, positions: Array, out: torch.Tensor) -> None:
    out = out.view(-1) if out.is_contiguous() else out
    indices = np.unravel_index(positions, out.shape) if out.ndim > 1 else (positions,)
    places = tuple(torch.from_numpy(each).to(out.device) for each in indices)
    as_integers(out).index_put_(places, as_integers(values.to(out.device, out.dtype)))
