import time
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import pytest
import torch

from tensorlink.testing import run_peers

TRANSPORTS = ["local", "shm", "zmq"]
BETWEEN_PROCESSES = ["shm", "zmq"]
SLOW_ON_BOTH_PATHS = [pytest.mark.slow, pytest.mark.both_paths]
SLOW_IN_PROCESSES = [  # for the fixture `run`
    *(f"threads-{name}" for name in TRANSPORTS),
    *(pytest.param(f"processes-{name}", marks=SLOW_ON_BOTH_PATHS) for name in BETWEEN_PROCESSES),
]
QUICK_IMPORTS = Path(__file__).parent / "site"  # for PYTHONPATH


def in_processes(*peers, **options):
    """`run_peers` on processes that start quickly, because torch is already imported in their parent."""
    return run_peers(*peers, processes=True, start_method="forkserver", **{"timeout": 30, **options})


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def eventually(condition, limit=30.0):  # it may include the start of a process, on a busy machine
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def fail(client, work=bool):
    """End the client by an exception, after that work."""
    with pytest.raises(ZeroDivisionError), client:
        work()
        raise ZeroDivisionError


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert expected.numel() == 0 or torch.equal(bits(got), bits(expected))
