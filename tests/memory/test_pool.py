import ctypes
import gc
import itertools
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorlink._memory import mapping
from tensorlink._memory import pool as _memory
from tensorlink._memory.pool import SEGMENT_BYTES, Pool


@pytest.fixture
def pool():
    pool = Pool(shared=True)
    yield pool
    pool.close()


@given(st.lists(st.tuples(st.integers(1, SEGMENT_BYTES // 3), st.none() | st.integers(0, 20)), max_size=30))
def test_live_blocks_never_overlap_and_all_space_comes_back(steps):
    pool, live = Pool(shared=False), []
    for size, victim in steps:
        live.append(pool.allocate(size))
        if victim is not None:
            del live[victim % len(live)]
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    live.clear()
    assert pool.allocate(SEGMENT_BYTES).mapping is pool._segments[0]


def test_a_block_is_reused_only_when_its_buffer_has_gone(pool):
    block = pool.allocate(100)
    address, buffer = block.address, block.buffer(0, 100)
    del block
    assert pool.allocate(100).address != address
    del buffer
    assert pool.allocate(100).address == address


def test_idle_memory_goes_back_and_live_blocks_stay(pool, monkeypatch):
    kept, freed = pool.allocate(4096), pool.allocate(8 << 20)
    for block in (kept, freed):
        ctypes.memset(block.address, 7, block.size)
    fd = kept.mapping.fd
    del freed, block
    pool.trim()
    assert os.fstat(fd).st_blocks * 512 > 8 << 20
    monkeypatch.setattr(_memory, "IDLE_SECONDS", 0)
    pool.trim()
    assert os.fstat(fd).st_blocks * 512 < 4 << 20 and kept.pieces()[0][-1] == 7
    del kept
    pool.trim()
    assert not pool._segments


def test_a_segment_cannot_be_shrunk(pool):
    with pytest.raises(PermissionError):
        os.ftruncate(pool.allocate(1).mapping.fd, 0)


@pytest.mark.parametrize("shared", [False, True])
def test_a_segment_stays_mapped_for_a_block_that_the_collector_hands_back(shared):
    """Else the block's pages would be released at addresses that by then are somebody else's."""
    pool, handed_back = Pool(shared), []
    cycle = [pool.allocate(1 << 16)]
    cycle.append(cycle)
    address = cycle[0].address
    pool.close()
    cycle[0].mapping.take_back = handed_back.append
    del pool, cycle
    gc.collect()
    assert handed_back and address >> mapping._GRANULE_BITS in mapping._ours and mapping.is_readable(address)
    handed_back.clear()
    assert mapping._ours.get(address >> mapping._GRANULE_BITS, [None])[0] != address
