import contextlib
import os

import pytest

from tensorlink._accelerator import OBSTACLE
from tensorlink._ops import accelerated

from .parts import Rings
from .traffic import Sends


@pytest.fixture(autouse=True)
def _accelerator():
    if OBSTACLE is not None:
        stop = pytest.fail if os.environ.get("REQUIRE_ACCELERATOR") else pytest.skip
        stop(f"the accelerator is not in use, because {OBSTACLE}")


@pytest.fixture
def sends(monkeypatch):
    """Counts the messages that the accelerator sends from this process."""
    sends = Sends(accelerated.send)
    monkeypatch.setattr(accelerated, "send", sends)
    return sends


@pytest.fixture
def a(join):
    return join("a", transport="shm")


@pytest.fixture
def b(join):
    return join("b", transport="shm")


@pytest.fixture
def rings():
    with contextlib.closing(Rings()) as rings:
        yield rings
