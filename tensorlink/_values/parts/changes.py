"""Which elements differ between two versions. Only positions are kept, since the newest version has the values."""

import numpy as np

from ..extent import Array

_BLOCK = 1 << 18  # elements, few enough to stay in the cache
_FAR = 255  # in a list of gaps, that many unchanged elements and no changed one


def as_elements(data: Array, itemsize: int) -> Array:
    """Bytes as integers, which compare bit for bit."""
    return data.view(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")


def is_worth_listing(changed: int, count: int, itemsize: int) -> bool:
    return changed * itemsize + min(changed + count // _FAR, -(-count // 8)) < count * itemsize


def pack_positions(mask: Array, positions: Array) -> Array:
    """A byte for each gap between two, or else a bit for each element. The length tells which."""
    gaps = np.diff(positions, prepend=-1) - 1
    far = np.flatnonzero(gaps >= _FAR)
    extra = gaps[far] // _FAR
    if len(gaps) + extra.sum() >= -(-len(mask) // 8):
        return np.packbits(mask)
    gaps[far] %= _FAR
    return np.insert(gaps.astype(np.uint8), np.repeat(far, extra), _FAR)


def unpack_positions(packed: Array, count: int) -> Array:
    if len(packed) == -(-count // 8):
        return np.flatnonzero(np.unpackbits(packed, count=count).view(bool))
    is_change = packed != _FAR
    ends = np.cumsum(packed + is_change, dtype=np.int64)
    positions: Array = ends[is_change] - 1
    return positions


class Changes:
    """Those of one part."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._blocks: dict[tuple[int, int], tuple[Array | None, int]] = {}  # by shard and start; None is for all

    def compare(self, offset: int, old: Array, new: Array) -> None:
        for start in range(0, len(new), _BLOCK):
            mask = old[start : start + _BLOCK] != new[start : start + _BLOCK]
            if changed := int(np.count_nonzero(mask)):
                is_listed = is_worth_listing(changed, len(mask), new.itemsize)
                packed = pack_positions(mask, np.flatnonzero(mask)) if is_listed else None
                self._blocks[offset, start] = packed, len(mask)
                self.nbytes += 0 if packed is None else len(packed)


def changed_in(history: list[Changes], offset: int, start: int, stop: int) -> Array:
    """For each element in a range of the shard at that offset, whether any of those versions has changed it."""
    first = start - start % _BLOCK
    mask = np.zeros(-(-(stop - first) // _BLOCK) * _BLOCK, bool)
    for block in range(first, stop, _BLOCK):
        for packed, count in filter(None, (changes._blocks.get((offset, block)) for changes in history)):
            mask[block - first :][slice(count) if packed is None else unpack_positions(packed, count)] = True
    return mask[start - first : stop - first]
