import contextlib
import functools
import gc
import os
import time
import warnings

import hypothesis
import pytest

import tensorlink as tl
from tensorlink.testing import run_peers

from .support.helpers import TRANSPORTS, in_processes
from .support.leaks import census, start_long_lived_helpers
from .support.remote import Remote, Script

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("TENSORLINK_")]:
        del os.environ[name]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its worker pool would outlive the test


@pytest.fixture(scope="session", autouse=True)
def _long_lived_helpers():
    start_long_lived_helpers()


@pytest.fixture(autouse=True)
def no_leaks():
    """Fails any test that leaves a thread, a descriptor or a process behind."""
    before = census()
    yield
    deadline = time.monotonic() + 3
    while (leaked := census() - before) and time.monotonic() < deadline:
        time.sleep(0.02)
        gc.collect()
    assert not leaked, f"leaked: {sorted(leaked)}"


@pytest.fixture
def server():
    with tl.GroupServer() as server:
        yield server


@pytest.fixture
def join(server):
    """Makes clients of `server`. Whatever they have left undone is discarded after the test."""
    clients = []

    def join(name=None, address=None, **options):
        clients.append(tl.GroupClient(address or server.address, name=name, **{"timeout": 20, **options}))
        return clients[-1]

    yield join
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tl.TensorlinkWarning)
        for client in clients:
            with contextlib.suppress(tl.TensorlinkError):
                client.close(timeout=0)


@pytest.fixture
def spawn(server):
    """Makes `Remote` clients of `server`, and kills them after the test."""
    with contextlib.ExitStack() as stack:

        def spawn(name, address=None, **options):
            remote = Remote(address or server.address, name=name, **{"timeout": 20, **options})
            stack.callback(remote.kill)
            return remote

        yield spawn


@pytest.fixture
def script(server):
    """Starts programs that find the server's address in `sys.argv[1]`."""
    with contextlib.ExitStack() as stack:

        def script(source, *args):
            started = Script(source, server.address, *args)
            stack.callback(started.kill)
            return started

        yield script


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def pair(join, transport):
    """Two clients in this process, once on each transport."""
    return join("a", transport=transport), join("b", transport=transport)


@pytest.fixture(params=["threads-local", "threads-shm", "threads-zmq", "processes-shm", "processes-zmq"])
def run(request):
    """`run_peers`, once for each way that peers can be connected."""
    mode, transport = request.param.split("-")
    return functools.partial(in_processes if mode == "processes" else run_peers, transport=transport, timeout=30)
