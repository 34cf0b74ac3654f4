import contextlib
import os

import pytest

from tensorlink._channel import OBSTACLE, REACHES_ZMQ
from tensorlink._core.sends import Outbox

from .lines import DATA, Lines
from .parts import Rings
from .traffic import Sends


@pytest.fixture(autouse=True)
def _accelerator():
    if not REACHES_ZMQ:
        stop = pytest.fail if os.environ.get("REQUIRE_ACCELERATOR") else pytest.skip
        stop(f"the accelerator is not in use, because {OBSTACLE or 'pyzmq hides libzmq'}")


@pytest.fixture
def sends(monkeypatch):
    sends = Sends()
    monkeypatch.setattr(Outbox, "try_send", sends.stand_in())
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


@pytest.fixture(params=[None, b"a link's secret"], ids=["plain", "sealed"])
def secret(request):
    return request.param


@pytest.fixture
def lines(secret):
    with Lines(secret) as lines:
        yield lines


@pytest.fixture(params=["dialled", "accepted"])
def connect(request, lines):
    """Makes an end of that kind, and its peer."""
    return lambda data=DATA: lines.connect(data)[:: 1 if request.param == "dialled" else -1]
