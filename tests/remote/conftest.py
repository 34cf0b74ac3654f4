import contextlib

import pytest
import torch

import tensorlink as tl


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def owner(join):
    return join("owner")


@pytest.fixture
def caller(join):
    return join("caller")


@pytest.fixture
def serve(owner, caller):
    """Serves a target at `owner`, and returns `caller`'s module for it."""
    with contextlib.ExitStack() as stack:

        def serve(target, key="model", **options):
            stack.enter_context(tl.serve(key, owner, target, **options))
            return tl.RemoteModule(key, caller)

        yield serve
