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
from ..decode import CPU, Decoder, Pending, copy_elements
from ..device import Gpu
from ..layout import Layout, align, check_payload, dense_strides
from ..skeleton import CopySpec, DenseSpec, PackedSpec, SpreadSpec, TensorSpec
from ..windows import Shape, Window, cut_out, extents, overlaps, whole
from .bases import Base, Target
from .places import Path, specs_by_path
from .slices import Packed, Slice
from .spreading import Slot, slots_of
from .tiles import Region, Tile, bytes_of, bytes_region, offset_of, pack_request, read_stream, tensor_on


@dataclass(frozen=True)
class Wish:
    """It holds nothing of `out` itself, so any thread may make orders from it."""

    targets: dict[Path, Target] | None = None  # None is for all of the value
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


class _Need(NamedTuple):
    spec: TensorSpec
    window: Window
    dtype: torch.dtype  # in which it travels


_Needs = dict[_Need, list[Path] | None]  # for a delta, each with the entries that hold its earlier elements


class Order:
    """It asks for regions, and gathers what comes. It is the payload of its version's message."""

    inline = None
    fits = False  # else it has asked for nothing
    is_lasting = False  # it does not depend on what `out` holds
    is_complete = False  # nor on what `out` is
    rest: Payload  # the first part, as far as it is needed

    def __init__(self, name: bytes, layout: Layout, holders: list[Any], wish: Wish) -> None:
        self.name = name
        self.holders = holders
        self.requests: dict[int, bytes] = {}  # by part
        self.slices: dict[_Need, Slice] = {}
        self.wish = wish
        self._layout = layout
        self._needs: _Needs = {}
        self._regions: dict[int, list[tuple[Region, Slice, Shape]]] = defaultdict(list)
        self._deltas: list[tuple[Slice, list[Path]]] = []
        self._gaps = Slice(torch.uint8)
        self._uncounted = -layout.size  # which the mailbox counts by itself

    def plan(self, needs: _Needs) -> None:
        layout, base = self._layout, self.wish.base
        self._needs, self.fits, self.is_lasting = needs, True, not any(needs.values())
        self.is_complete = self.is_lasting and all(each == _all_of(each.spec) for each in needs)
        is_sliced = not (layout.spread or layout.has_cuda or self.is_complete)
        slots = dict(slots_of(layout))
        for need, paths in needs.items():
            if isinstance(spec := need.spec, SpreadSpec):
                self.slices[need] = slice = Slice(spec.dtype)
                self._deltas += [(slice, paths)] if paths else []
                for slot in slots[spec]:
                    self._ask_for_shard(need, slot, slice, bool(paths))
            elif isinstance(spec, DenseSpec) and is_sliced:
                self.slices[need] = slice = Slice(spec.dtype)
                self._ask(0, need, spec.offset, whole(spec.shape), spec.strides, slice, False)
        if is_sliced:
            self._ask_for_gaps()
        if any(part >= len(self.holders) for part in (0, *self._regions)):
            raise ProtocolError("a version with too few parts")
        self.requests[0] = b""
        for part, entries in self._regions.items():
            regions = [region for region, _, _ in entries]
            ticket = base.holders[part].ticket if base and any(each.is_delta for each in regions) else None
            self.requests[part] = pack_request(ticket, regions)
        if is_sliced and 0 not in self._regions:
            self.requests[0] = pack_request(None, [])

    def serves(self, wish: Wish) -> bool:
        is_alike = wish.targets == self.wish.targets and wish.cast == self.wish.cast
        has_same_base = wish.base and self.wish.base and wish.base.holders == self.wish.base.holders
        if self.is_complete or (is_alike and (self.is_lasting or not self.fits or has_same_base)):
            return True
        needs = _needs(self._layout, wish, None, self.holders) if self.is_lasting else None
        return needs is not None and all(each in self._needs or _all_of(each.spec) in self._needs for each in needs)

    def staging(self, size: int) -> Staging:
        return Staging(size)

    def add(self, part: int, payload: Payload, is_whole: bool) -> None:
        """Raises `ProtocolError` for what it has not asked for."""
        entries, is_sliced = self._regions.get(part, []), bool(self.requests.get(part))
        regions = [region for region, _, _ in entries]
        if not part and (is_whole or not is_sliced):
            check_payload(self._layout, payload)
            self.rest = payload
        if not is_sliced:
            self._uncounted += self._layout.size
            return
        tiles = plainly(_views if is_whole else read_stream, regions, bytes_of(payload))
        for (_, slice, start), its_tiles in zip(entries, tiles, strict=True):
            slice.tiles += [tile._replace(at=tuple(map(operator.add, start, tile.at))) for tile in its_tiles]
        self._uncounted += sum(each.most_bytes for each in regions) if is_whole else payload.size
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

    def _ask_for_shard(self, need: _Need, slot: Slot, slice: Slice, is_delta: bool) -> None:
        part, shape = slot.place + 1, extents(slot.window)
        if slot.codec is None:
            self._ask(part, need, slot.offset, slot.window, dense_strides(shape, False), slice, is_delta)
        elif boxes := list(overlaps(slot.window, need.window)):
            slice.packed.append(Packed(data := Slice(torch.uint8), slot.codec, shape, boxes))
            self._regions[part].append((bytes_region(slot.offset, slot.nbytes), data, (0,)))

    def _ask(
        self, part: int, need: _Need, offset: int, held: Window, strides: Shape, slice: Slice, is_delta: bool
    ) -> None:
        for box in overlaps(held, need.window):
            start = offset_of(box.source, strides)
            region = Region(offset, start, box.extents, strides, need.spec.dtype, need.dtype, is_delta)
            self._regions[part].append((region, slice, box.target))

    def _ask_for_gaps(self) -> None:
        """For all in the first part that is no dense tensor."""
        specs = {each.spec for each in self.slices if isinstance(each.spec, DenseSpec) and each.spec.nbytes}
        end, size = 0, self._layout.size
        for start, nbytes in [*sorted((spec.offset, spec.nbytes) for spec in specs), (size, 0)]:
            if start > end:
                self._regions[0].append((bytes_region(end, start - end), self._gaps, (end,)))
            end = align(start + nbytes)


class _Unpacking(Pending):
    """A compressed tensor, which takes its full size only while it is being written."""

    def __init__(self, payload: Payload, cuda: Gpu | None, spec: PackedSpec, window: Window) -> None:
        self._decoder = Decoder(payload, cuda)
        self._spec = spec
        self._window = window

    def write(self, out: torch.Tensor) -> None:
        copy_elements(cut_out(self._decoder.tensor(self._spec, None), self._window), out)


class Assembler(Decoder):
    """Makes the leaves of a version from what has come for its order."""

    __slots__ = ("_slices", "_unpackings")

    def __init__(self, order: Order, payload: Payload, *arguments: Any) -> None:
        super().__init__(payload, *arguments)
        self._slices = order.slices
        self._unpackings: dict[tuple[PackedSpec, Window], Pending] = {}

    def pending(self, spec: Any, window: Window, dtype: torch.dtype) -> Pending | None:
        spec = _original(spec)
        if isinstance(spec, PackedSpec):
            return self._unpackings.setdefault((spec, window), _Unpacking(self._payload, self._cuda, spec, window))
        narrow = self._slices.get(_Need(spec, window, _wire_dtype(spec.dtype, dtype)))
        return narrow or self._slices.get(_Need(spec, window, spec.dtype))

    def leaf(self, spec: Any) -> Any:
        if type(spec) is DenseSpec and _all_of(spec) in self._slices:
            return self.tensor(spec, self._cpu_target)
        return super().leaf(spec)

    def tensor(self, spec: Any, target: torch.device | None) -> torch.Tensor:
        if (slice := self._slices.get(_all_of(spec))) is None:
            return super().tensor(spec, target)
        return self._moved(plainly(slice.made, spec.shape, spec.strides), target or CPU)


def _needs(layout: Layout, wish: Wish, base: Base | None, holders: list[Any]) -> _Needs | None:
    """None if `out` does not fit."""
    is_same_team = base is not None and [each.id for each in base.holders] == [each.id for each in holders]
    held = base.entries if base and is_same_team else {}
    needs: _Needs = {}
    for path, spec in specs_by_path(layout.skeleton):
        original, is_held = _original(spec), False
        need = _all_of(original.source if isinstance(original, CopySpec) else original)
        if path is not None and wish.targets is not None:
            target = wish.targets.get(path)
            if target is None or target.shape != spec.shape or not (wish.cast or target.dtype is spec.dtype):
                return None
            if isinstance(original, DenseSpec | SpreadSpec):
                need = _Need(original, target.window, _wire_dtype(spec.dtype, target.dtype))
                is_delta = isinstance(original, SpreadSpec) and original.method == DELTA
                is_held = is_delta and path in held and held[path][0] == target
        paths = needs.get(need, [])
        needs[need] = [*paths, path] if is_held and paths is not None and path is not None else None
    return needs


def _original(spec: TensorSpec) -> TensorSpec:
    """A tied weight's first entry."""
    if isinstance(spec, CopySpec) and isinstance(source := spec.source, DenseSpec | PackedSpec | SpreadSpec):
        return source if (source.shape, source.strides) == (spec.shape, spec.source_strides) else spec
    return spec


def _all_of(spec: TensorSpec) -> _Need:
    return _Need(spec, whole(spec.shape), spec.dtype)


def _wire_dtype(own: torch.dtype, target: torch.dtype) -> torch.dtype:
    return target if own.is_floating_point and target.is_floating_point and target.itemsize < own.itemsize else own


def _views(regions: list[Region], data: Any) -> list[list[Tile]]:
    """Of a whole part."""
    if any(each.slot + each.stop * each.dtype.itemsize > len(data) for each in regions):
        raise ProtocolError("a part that is too short for its layout")
    return [[Tile((0,) * len(each.extents), each.extents, each.view(data), None)] for each in regions]
