"""What a call of `latest` wishes for, and the order that this makes for one version."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensorlink_server.wire.protocol import ProtocolError

from ..._memory.payload import Payload
from ..._memory.staging import Staging
from ..._torch import plainly
from ..compression import DELTA
from ..layout import Layout, align, check_payload, dense_strides
from ..skeleton import CopySpec, DenseSpec, PackedSpec, SpreadSpec, TensorSpec
from ..windows import Shape, Window, extents, overlaps, whole
from .bases import Base, TargetForm
from .paths import Path, specs_by_path
from .slices import Packed, Slice
from .spreading import StoredShard, stored_shards
from .tiles import Slab, Tile, bytes_of, bytes_slab, offset_of, pack_request, read_stream, tensor_on


@dataclass(frozen=True)
class Wish:
    """It holds nothing of `out` itself, so any thread may make orders from it."""

    targets: dict[Path, TargetForm] | None = None  # None is for all of the value
    base: Base | None = None
    cast: bool = False
    is_collective: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether it wants an ordinary value's one payload, whatever the layout."""
        return not (self.cast or self.is_collective)

    def order(self, name: bytes, layout: Layout, holders: list[Any], must_last: bool) -> "Order":
        """One that `must_last` has no delta, and is for all of the value unless `out` is a rank's and fits."""
        needs = _needs(layout, self, None if must_last else self.base, holders)
        if must_last and (needs is None or not self.is_collective):
            needs = _needs(layout, Wish(), None, holders)
        order = Order(name, layout, holders, self)
        if needs is not None:
            order.plan(needs)
        return order

    def whole(self, name: bytes, layout: Layout, payload: Payload) -> "Order":
        """For a payload that has come unasked."""
        order = Order(name, layout, [], self)
        order.is_complete = order.is_lasting = order.fits = True
        order.add(0, payload, True)
        return order


class Need(NamedTuple):
    """The elements of one tensor that a reader has to fetch."""

    spec: TensorSpec
    window: Window
    dtype: torch.dtype  # in which it travels


_Needs = dict[Need, list[Path] | None]  # for a delta, each with the entries that hold its earlier elements


class Order:
    """It asks for slabs, and gathers what comes. It is the payload of its version's message."""

    inline = None
    fits = False  # else it has asked for nothing
    is_lasting = False  # it does not depend on what `out` holds
    is_complete = False  # nor on what `out` is
    rest: Payload  # the first part, as far as it is needed

    def __init__(self, name: bytes, layout: Layout, holders: list[Any], wish: Wish) -> None:
        self.name = name
        self.holders = holders
        self.requests: dict[int, bytes] = {}  # by part
        self.slices: dict[Need, Slice] = {}
        self.wish = wish
        self._layout = layout
        self._needs: _Needs = {}
        self._slabs: dict[int, list[tuple[Slab, Slice, Shape]]] = defaultdict(list)
        self._deltas: list[tuple[Slice, list[Path]]] = []
        self._gaps = Slice(torch.uint8)
        self._uncounted = -layout.size  # which the mailbox counts by itself

    def plan(self, needs: _Needs) -> None:
        layout, base = self._layout, self.wish.base
        self._needs, self.fits, self.is_lasting = needs, True, not any(needs.values())
        self.is_complete = self.is_lasting and all(each == all_of(each.spec) for each in needs)
        is_sliced = not (layout.spread or layout.has_cuda or self.is_complete)
        shards = dict(stored_shards(layout))
        for need, paths in needs.items():
            if isinstance(spec := need.spec, SpreadSpec):
                self.slices[need] = slice = Slice(spec.dtype)
                self._deltas += [(slice, paths)] if paths else []
                for shard in shards[spec]:
                    self._ask_for_shard(need, shard, slice, bool(paths))
            elif isinstance(spec, DenseSpec) and is_sliced:
                self.slices[need] = slice = Slice(spec.dtype)
                self._ask(0, need, spec.offset, whole(spec.shape), spec.strides, slice, False)
        if is_sliced:
            self._ask_for_gaps()
        if any(part >= len(self.holders) for part in (0, *self._slabs)):
            raise ProtocolError("a version with too few parts")
        self.requests[0] = b""
        for part, entries in self._slabs.items():
            slabs = [slab for slab, _, _ in entries]
            ticket = base.holders[part].ticket if base and any(each.is_delta for each in slabs) else None
            self.requests[part] = pack_request(ticket, slabs)
        if is_sliced and 0 not in self._slabs:
            self.requests[0] = pack_request(None, [])

    def serves(self, wish: Wish) -> bool:
        is_alike = wish.targets == self.wish.targets and wish.cast == self.wish.cast
        has_same_base = wish.base and self.wish.base and wish.base.holders == self.wish.base.holders
        if self.is_complete or (is_alike and (self.is_lasting or not self.fits or has_same_base)):
            return True
        needs = _needs(self._layout, wish, None, self.holders) if self.is_lasting else None
        return needs is not None and all(each in self._needs or all_of(each.spec) in self._needs for each in needs)

    def staging(self, size: int) -> Staging:
        return Staging(size)

    def add(self, part: int, payload: Payload, is_whole: bool) -> None:
        """Raises `ProtocolError` for what it has not asked for."""
        entries, is_sliced = self._slabs.get(part, []), bool(self.requests.get(part))
        slabs = [slab for slab, _, _ in entries]
        if not part and (is_whole or not is_sliced):
            check_payload(self._layout, payload)
            self.rest = payload
        if not is_sliced:
            self._uncounted += self._layout.size
            return
        tiles = plainly(_views if is_whole else read_stream, slabs, bytes_of(payload))
        for (_, slice, start), its_tiles in zip(entries, tiles, strict=True):
            slice.tiles += [tile._replace(at=tuple(map(operator.add, start, tile.at))) for tile in its_tiles]
        self._uncounted += sum(each.most_bytes for each in slabs) if is_whole else payload.size
        if not part and not is_whole:
            self.rest = rest = Staging(self._layout.size)
            rest.size = self._layout.size
            plainly(lambda: self._gaps.write(tensor_on(bytes_of(rest), 0, rest.size, torch.uint8)))

    def uncounted(self) -> int:
        """How many more bytes have travelled than the layout's payload has. It says so once."""
        extra, self._uncounted = self._uncounted, 0
        return extra

    def patched(self) -> list[Path]:
        """The entries of `out` that must still hold the base."""
        return [path for slice, paths in self._deltas if slice.is_patch for path in paths]

    def _ask_for_shard(self, need: Need, shard: StoredShard, slice: Slice, is_delta: bool) -> None:
        part, shape = shard.place + 1, extents(shard.window)
        if shard.codec is None:
            self._ask(part, need, shard.offset, shard.window, dense_strides(shape, False), slice, is_delta)
        elif boxes := list(overlaps(shard.window, need.window)):
            slice.packed.append(Packed(data := Slice(torch.uint8), shard.codec, shape, boxes))
            self._slabs[part].append((bytes_slab(shard.offset, shard.nbytes), data, (0,)))

    def _ask(
        self, part: int, need: Need, offset: int, held: Window, strides: Shape, slice: Slice, is_delta: bool
    ) -> None:
        for box in overlaps(held, need.window):
            start = offset_of(box.source, strides)
            slab = Slab(offset, start, box.extents, strides, need.spec.dtype, need.dtype, is_delta)
            self._slabs[part].append((slab, slice, box.target))

    def _ask_for_gaps(self) -> None:
        """For all in the first part that is no dense tensor."""
        specs = {each.spec for each in self.slices if isinstance(each.spec, DenseSpec) and each.spec.nbytes}
        end, size = 0, self._layout.size
        for start, nbytes in [*sorted((spec.offset, spec.nbytes) for spec in specs), (size, 0)]:
            if start > end:
                self._slabs[0].append((bytes_slab(end, start - end), self._gaps, (end,)))
            end = align(start + nbytes)


def _needs(layout: Layout, wish: Wish, base: Base | None, holders: list[Any]) -> _Needs | None:
    """None if `out` does not fit."""
    is_same_team = base is not None and [each.id for each in base.holders] == [each.id for each in holders]
    held = base.entries if base and is_same_team else {}
    needs: _Needs = {}
    for path, spec in specs_by_path(layout.skeleton):
        original, is_held = first_entry(spec), False
        need = all_of(original.source if isinstance(original, CopySpec) else original)
        if path is not None and wish.targets is not None:
            target = wish.targets.get(path)
            if target is None or target.shape != spec.shape or not (wish.cast or target.dtype is spec.dtype):
                return None
            if isinstance(original, DenseSpec | SpreadSpec):
                need = Need(original, target.window, wire_dtype(spec.dtype, target.dtype))
                is_delta = isinstance(original, SpreadSpec) and original.method == DELTA
                is_held = is_delta and path in held and held[path][0] == target
        paths = needs.get(need, [])
        needs[need] = [*paths, path] if is_held and paths is not None and path is not None else None
    return needs


def first_entry(spec: TensorSpec) -> TensorSpec:
    """That of a tied weight. Any other tensor is its own."""
    if isinstance(spec, CopySpec) and isinstance(source := spec.source, DenseSpec | PackedSpec | SpreadSpec):
        return source if (source.shape, source.strides) == (spec.shape, spec.source_strides) else spec
    return spec


def all_of(spec: TensorSpec) -> Need:
    return Need(spec, whole(spec.shape), spec.dtype)


def wire_dtype(own: torch.dtype, target: torch.dtype) -> torch.dtype:
    return target if own.is_floating_point and target.is_floating_point and target.itemsize < own.itemsize else own


def _views(slabs: list[Slab], data: Any) -> list[list[Tile]]:
    """Of a whole part."""
    if any(each.offset + each.stop * each.dtype.itemsize > len(data) for each in slabs):
        raise ProtocolError("a part that is too short for its layout")
    return [[Tile((0,) * len(each.extents), each.extents, each.view(data), None)] for each in slabs]
