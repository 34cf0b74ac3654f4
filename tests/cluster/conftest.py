import pytest

from .network import Network, obstacle
from .processes import starter, unavailable


@pytest.fixture
def start():
    with starter() as start:
        yield start


@pytest.fixture(scope="session")
def namespaces_work():
    if reason := obstacle():
        unavailable(reason)


@pytest.fixture
def network(namespaces_work, start, tmp_path):
    return Network(start, tmp_path)


@pytest.fixture
def launch(monkeypatch):
    """Gives this process a launcher's variables."""

    def launch(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return launch
