"""A part as its holder keeps it, and the chunks of what a reader has asked for. Each is cut when it is pulled."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from tensorlink_server.wire.protocol import ProtocolError

from ..._base.limits import CHUNK_BYTES, INLINE_BYTES
from ..._memory.payload import Inline, Payload, Pieces
from ..._torch import plainly
from ..extent import Array
from .changes import Changes, as_elements, changed_in, is_worth_listing, pack_positions
from .spreading import Spread
from .tiles import COUNTS, Slab, bytes_of, padded, parse_request, tensor_on

_HISTORY_SHARE, _HISTORY_BYTES = 0.1, 256 << 10  # of a part's size, or else this much
_HISTORY_LENGTH = 64


class HeldPart:
    plan = b""
    history: Sequence[tuple[int, Changes]] = ()  # the tickets of earlier parts, newest first, each with what came next

    def __init__(self, payload: Payload) -> None:
        self.payload = payload

    def note_changes(self, value: Spread, earlier: "tuple[int, HeldPart] | None") -> None:
        """For the shards of a delta value. `earlier` is the part that this one follows, with its ticket."""
        self.plan = value.plan
        if earlier is None or earlier[1].plan != value.plan or earlier[1].payload.size != self.payload.size:
            return
        (ticket, part), changes = earlier, Changes()
        old, new = bytes_of(part.payload), bytes_of(self.payload)
        for shard, itemsize in value.stored:
            span = slice(shard.offset, shard.offset + shard.nbytes)
            changes.compare(shard.offset, as_elements(old[span], itemsize), as_elements(new[span], itemsize))
        history = [(ticket, changes), *part.history][:_HISTORY_LENGTH]
        room = max(_HISTORY_SHARE * self.payload.size, _HISTORY_BYTES, changes.nbytes)
        totals = itertools.accumulate(each.nbytes for _, each in history)
        self.history = [each for each, total in zip(history, totals, strict=True) if total <= room]

    def extract(self, request: bytes) -> "_Whole | _Tiles":
        """An empty request is for all of it."""
        if not request:
            return _Whole(self.payload)
        base, slabs = parse_request(request, self.payload.size)
        tickets = [ticket for ticket, _ in self.history]
        since = [each for _, each in self.history[: tickets.index(base) + 1]] if base in tickets else None
        return _Tiles(self.payload, slabs, since)


class _Whole:
    is_delta = False

    def __init__(self, payload: Payload) -> None:
        self.size = payload.size
        self.length = -(-payload.size // CHUNK_BYTES)
        self._payload = payload

    def chunk(self, index: int) -> Payload:
        _check(index, self.length)
        return self._payload.part(index * CHUNK_BYTES, min((index + 1) * CHUNK_BYTES, self.size))


class _Tiles:
    def __init__(self, payload: Payload, slabs: list[Slab], since: list[Changes] | None) -> None:
        self.is_delta = since is not None
        self.size = 0  # at most
        self._data = bytes_of(payload)
        self._payload = payload
        self._since = since
        self._chunks: list[list[Slab]] = [[]]
        filled = 0
        for tile in (tile for slab in slabs for _, tile in slab.tiles()):
            if filled and filled + tile.most_bytes > CHUNK_BYTES:
                self._chunks.append([])
                filled = 0
            self._chunks[-1].append(tile)
            filled += tile.most_bytes
            self.size += tile.most_bytes
        self.length = len(self._chunks)

    def chunk(self, index: int) -> Payload:
        _check(index, self.length)
        pieces = [each for tile in self._chunks[index] for each in plainly(self._cut, tile) if len(each)]
        if len(pieces) == 1 and len(pieces[0]) > INLINE_BYTES:
            return Pieces(pieces, self._payload)
        data = b"".join(pieces)
        return Inline(data) if len(data) <= INLINE_BYTES else Pieces([memoryview(data)], data)

    def _cut(self, tile: Slab) -> list[memoryview]:
        itemsize = tile.dtype.itemsize
        span = self._data[tile.offset + tile.start * itemsize : tile.offset + tile.stop * itemsize]
        values, listed = _strided(as_elements(span, itemsize), tile), b""
        if tile.is_delta and self._since is not None:
            mask = _strided(changed_in(self._since, tile.offset, tile.start, tile.stop), tile).reshape(-1)
            if is_worth_listing(int(np.count_nonzero(mask)), tile.count, tile.wire_dtype.itemsize):
                positions = np.flatnonzero(mask)
                values, listed = values.reshape(-1)[positions], pack_positions(mask, positions).tobytes()
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if tile.wire_dtype is not tile.dtype:
            data = tensor_on(data, 0, values.size, tile.dtype).to(tile.wire_dtype).view(torch.uint8).numpy()
        head = COUNTS.pack(values.size, len(listed)) + listed if tile.is_delta else b""
        return [memoryview(head), _padding(len(head)), data.data, _padding(len(data))]


def _strided(span: Array, tile: Slab) -> Array:
    return np.lib.stride_tricks.as_strided(span, tile.extents, [step * span.itemsize for step in tile.strides])


def _padding(nbytes: int) -> memoryview:
    return memoryview(bytes(padded(nbytes) - nbytes))


def _check(index: int, length: int) -> None:
    if index >= length:
        raise ProtocolError("a chunk beyond the end of its stream")
