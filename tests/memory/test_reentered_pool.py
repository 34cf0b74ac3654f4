"""A finalizer's allocation at each line of the pool in turn."""

import contextlib
import itertools
import sys
from pathlib import Path

import pytest

from tensorlink._memory import pool as pools
from tensorlink._memory.pool import Pool

from ..support.helpers import in_background

FOLDER = str(Path(pools.__file__).parent)
PAGES = 1 << 16


@contextlib.contextmanager
def at_line(number, act):
    """Yields a list that is not empty if the line was reached."""
    lines, reached = itertools.count(), []

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            reached.append(True)
            act()
        return trace if frame.f_code.co_filename.startswith(FOLDER) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(previous)


def churn(pool, live):
    live.append(pool.allocate(PAGES))
    pool.allocate(PAGES)
    pool.allocate(PAGES)
    live.append(pool.allocate(2 * PAGES))
    del live[0]
    pool.trim()
    pool.allocate(9 * PAGES)
    pool.trim()


def churn_with_intrusion(pool, live, line, act):
    with at_line(line, act) as reached:
        churn(pool, live)
    return reached


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
def test_no_block_is_handed_out_twice_and_no_lock_is_kept(monkeypatch, shared):
    monkeypatch.setattr(pools, "SEGMENT_BYTES", 4 * PAGES)
    monkeypatch.setattr(pools, "IDLE_SECONDS", 0)
    for line in itertools.count():
        pool, live = Pool(shared), []

        def act(pool=pool, live=live):
            live.append(pool.allocate(PAGES))

        reached = in_background(churn_with_intrusion, pool, live, line, act).result(5)
        live += [in_background(pool.allocate, PAGES).result(5), *(pool.allocate(PAGES) for _ in range(5))]
        for mark, block in enumerate(live, 1):
            block.pieces()[0][:] = bytes([mark]) * block.size
        pool.trim()
        pool.close()
        assert all(bytes(block.pieces()[0]) == bytes([mark]) * block.size for mark, block in enumerate(live, 1)), line
        if not reached:
            break
    assert line > 200
