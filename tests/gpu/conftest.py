import functools

import pytest


@pytest.fixture
def member(gpus, join):
    """A client that talks to the others as if it were in another process."""
    return functools.partial(join, transport=["nccl", "shm"])
