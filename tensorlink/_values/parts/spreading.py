"""Takes a sharded or a delta value apart: into a layout with all but its dense tensors, and this rank's shards."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._torch import has_own_memory, plainly
from ..._torch.meshes import is_dtensor, local_tensor
from .. import layout as fmt
from ..capture import Buffer, Flattened
from ..compression import DELTA, Codec, codec_for
from ..device import Gpu
from ..encode import Walk
from ..extent import tensor_fault
from ..measure import check_limits
from ..refusals import BadLeaf, check_shape
from ..skeleton import CopySpec, SpreadSpec
from ..windows import Sharding, Window, cuts_of, extents, window_of
from .paths import Ranks, specs_by_path


class StoredShard(NamedTuple):
    """Where one rank's shard of a tensor lies in that rank's part."""

    place: int
    window: Window
    offset: int
    nbytes: int
    codec: Codec | None


class Spread(NamedTuple):
    rest: Flattened
    shards: Flattened
    stored: list[tuple[StoredShard, int]]  # each with the size of its elements
    form: bytes  # of its DTensors, which is the same on all their ranks
    plan: bytes  # the same for two values whose parts have the same elements at the same offsets


def spread(value: object, ranks: Ranks | None, cuda: Gpu | None, compress: str | None) -> Spread:
    """The shards are copied to the host, where they can be cut and compared while the GPU goes on with its work."""
    walk = _SpreadingWalk(value, ranks, cuda, compress)
    rest = walk.run()
    layout, place = fmt.parse_layout(rest.layout), ranks.place if ranks else 0
    parts, stored, nbytes = [], [], 0
    for (spec, everywhere), tensor in zip(stored_shards(layout), walk.shards, strict=True):
        for shard in everywhere:
            if shard.place == place:
                parts.append(plainly(_buffer, tensor, shard))
                stored.append((shard, spec.dtype.itemsize))
                nbytes += tensor.nbytes
    size = parts[-1][2] + parts[-1][3] if parts else 0
    check_limits(len(parts), size, 0)
    form = _describe(layout, [each for each in layout.spread if each.sharding.mesh], with_places=False)
    plan = _describe(layout, layout.spread, with_places=True)
    return Spread(rest, Flattened(b"", nbytes, [], parts, size), stored, form, plan)


def stored_shards(layout: fmt.Layout) -> Iterator[tuple[SpreadSpec, list[StoredShard]]]:
    """Any rank or reader can tell from the layout alone where each shard lies."""
    sizes: dict[int, int] = {}
    for spec in layout.spread:
        stored = []
        # A mesh without the leader has a replica of what the leader's own has.
        for place, window in spec.sharding.windows(spec.shape) if 0 in spec.sharding.places else ():
            shape, offset = extents(window), fmt.align(sizes.get(place, 0))
            codec = None if spec.method in (None, DELTA) else codec_for(spec.method, spec.dtype, shape, False)
            nbytes = codec.nbytes if codec else math.prod(shape) * spec.dtype.itemsize
            stored.append(StoredShard(place, window, offset, nbytes, codec))
            sizes[place] = offset + nbytes
        yield spec, stored


class _SpreadingWalk(Walk):
    def __init__(self, value: object, ranks: Ranks | None, cuda: Gpu | None, compress: str | None) -> None:
        super().__init__(value, False, cuda, None if compress == DELTA else compress, False, False, False)
        self.shards: list[torch.Tensor] = []  # one for each spread node
        self._is_delta = compress == DELTA
        self._places = {rank: place for place, rank in enumerate(ranks.all if ranks else ())}
        self._meshes: dict[int, tuple[int, ...]] = {}  # their places, by id
        self._tied: dict[Hashable, int] = {}

    def _store(self, tensor: torch.Tensor, address: int, nbytes: int, flags: int, is_whole: bool) -> Any:
        if not is_whole:
            return super()._store(tensor, address, nbytes, flags, is_whole)
        return self._spread(tensor, tensor, flags, Sharding())

    def _object(self, value: Any, depth: int) -> Any:
        if not (self._places and is_dtensor(value)):
            return super()._object(value, depth)
        if id(value) in self._indices:
            return self._tensor(value)
        shard, shape, mesh = local_tensor(value), check_shape(tuple(value.shape)), value.device_mesh
        try:
            window_of(value)
        except ValueError as error:
            raise BadLeaf(ValueError, str(error)) from None
        flags = fmt.ON_CUDA * self._check_shard(shard)
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = tuple(self._places[rank] for rank in mesh.mesh.flatten().tolist())
        sharding = Sharding(tuple(mesh.shape), cuts_of(value), self._meshes[id(mesh)])
        # By its storage, because an empty shard has no address, and all the ranks must find the same ties.
        elements = shard.untyped_storage(), shard.storage_offset(), shard.stride(), shard.dtype, shape, sharding
        first = self._tied.setdefault(elements, number := len(self._tensors))
        self._indices[id(value)] = number
        self._tensors.append(value)
        if first == number or not math.prod(shape):
            return self._spread(value, shard, flags, sharding)
        return fmt.COPY, first, shape, flags, fmt.dense_strides(shape, False)

    def _check_shard(self, shard: torch.Tensor) -> bool:
        """Whether it is on a GPU."""
        if not has_own_memory(shard) or shard.layout is not torch.strided or shard.dtype not in fmt.DTYPE_NAMES:
            raise BadLeaf(TypeError, f"has shards that are no plain tensors, but a {type(shard).__name__} each")
        is_on_gpu = self._cuda is not None and self._cuda.holds(shard)
        if not (is_on_gpu or shard.is_cpu):
            raise BadLeaf(TypeError, f"is on the {shard.device.type} device")
        if shard.numel() and (fault := tensor_fault(shard)):
            raise BadLeaf(ValueError, fault)
        return is_on_gpu

    def _spread(self, tensor: torch.Tensor, shard: torch.Tensor, flags: int, sharding: Sharding) -> Any:
        self._add_shared(0)
        self.shards.append(shard)
        method = DELTA if self._is_delta else self._compress
        return fmt.SPREAD, fmt.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), flags, tuple(sharding), method


def _buffer(tensor: torch.Tensor, shard: StoredShard) -> Buffer:
    if shard.codec is not None:
        tensor = shard.codec.pack(tensor.detach().resolve_neg().reshape(-1))
    is_in_order = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    return tensor, tensor.data_ptr() if is_in_order else 0, shard.offset, shard.nbytes, False


def _describe(layout: fmt.Layout, specs: Sequence[SpreadSpec], with_places: bool) -> bytes:
    """The places differ between the ranks where a tensor is on a slice of their mesh."""
    numbers = {spec: number for number, spec in enumerate(specs)}
    entries = [
        (path, numbers[root], spec.dtype, spec.shape, root.sharding.mesh, root.sharding.cuts, root.method)
        for path, spec in specs_by_path(layout.skeleton)
        if isinstance(root := spec.source if isinstance(spec, CopySpec) else spec, SpreadSpec) and root in numbers
    ]
    places = [spec.sharding.places for spec in specs if with_places]
    return hashlib.sha256(ascii((entries, places)).encode()).digest()
