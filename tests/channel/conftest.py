import contextlib
import os

import pytest

from tensorlink._calls import accelerated
from tensorlink._channel import OBSTACLE, REACHES_ZMQ

from .parts import Rings
from .traffic import Sends


@pytest.fixture(autouse=True)
def _accelerator():
    if not REACHES_ZMQ:
        stop = pytest.fail if os.environ.get("REQUIRE_ACCELERATOR") else pytest.skip
        stop(f"the accelerator is not in use, because {OBSTACLE or 'pyzmq hides libzmq'}")


@pytest.fixture
def sends(monkeypatch):
    """Counts the messages that the accelerator sends from this process."""
    sends = Sends(accelerated.send)
    monkeypatch.setattr(accelerated, "send", sends)
    return sends


@pytest.fixture
def a(join, route):
    return join("a", transport=route)


@pytest.fixture
def b(join, route):
    return join("b", transport=route)


@pytest.fixture
def rings():
    with contextlib.closing(Rings()) as rings:
        yield rings
