import contextlib
import functools
import gc
import os
import re
import sys
import tempfile
import time
import warnings
from unittest import mock

import hypothesis
import pytest

import tensorlink as tl
from tensorlink._runtime import exit_code
from tensorlink.testing import run_peers

from .support.helpers import BETWEEN_PROCESSES, QUICK_IMPORTS, TRANSPORTS, in_processes
from .support.leaks import census, start_long_lived_helpers
from .support.nccl_stand_in import World
from .support.remote import Remote, Script

ACCELERATOR_SWITCH = "TENSORLINK_ACCELERATOR"  # `make test-unaccelerated` sets it for every process

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "with_nccl: also run over NCCL, on a stand-in")
    config.addinivalue_line(
        "markers", "slow: left out of the quick tier; it takes seconds, or needs root or a download"
    )
    config.addinivalue_line("markers", "both_paths: slow, but `make test-unaccelerated` runs it too")
    for name in [name for name in os.environ if name.startswith("TENSORLINK_") and name != ACCELERATOR_SWITCH]:
        del os.environ[name]
    home = tempfile.TemporaryDirectory(prefix="tensorlink-tests-")  # so that the user's own is left alone
    config.add_cleanup(home.cleanup)
    os.environ["TENSORLINK_HOME"] = home.name
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(QUICK_IMPORTS)]))


def pytest_collection_finish():
    gc.freeze()  # else each of the many collections would go through all of torch and transformers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """The same for the large libraries that a test imports."""
    before = len(sys.modules)
    result = yield
    if len(sys.modules) > before + 50:
        gc.collect()
        gc.freeze()
    return result


def pytest_unconfigure():
    exit_code.has_lost = False  # tests lose messages on purpose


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
    # A peer that is frozen, or behind a proxy that has gone, would not answer the goodbye.
    with warnings.catch_warnings(), mock.patch("tensorlink._runtime.leaving._FAREWELL", 0.1):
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


@pytest.fixture
def gpus(monkeypatch):
    """Gives each new client a stand-in GPU, and fails the test if NCCL's rules are broken."""
    world = World()
    monkeypatch.setattr("tensorlink._gpu.transport.find_cuda", world.find_cuda)
    yield world
    assert not world.violations


@pytest.fixture
def transport(request):
    if request.param == "nccl":
        request.getfixturevalue("gpus")
    return request.param


@pytest.fixture(params=BETWEEN_PROCESSES)
def route(request):
    """A transport that joins two processes."""
    return request.param


@pytest.fixture
def pair(join, transport):
    """Two clients in this process, once on each transport."""
    return join("a", transport=transport), join("b", transport=transport)


@pytest.fixture
def run(request):
    """`run_peers`, once for each way that peers can be connected."""
    mode, transport = request.param.split("-")
    if request.param == "threads-nccl":
        request.getfixturevalue("gpus")
    runner = {"threads": run_peers, "processes": in_processes}[mode]
    return functools.partial(runner, transport=transport, timeout=30)


def pytest_generate_tests(metafunc):
    transports = list(TRANSPORTS)
    runs = [f"threads-{name}" for name in TRANSPORTS] + [f"processes-{name}" for name in BETWEEN_PROCESSES]
    if metafunc.definition.get_closest_marker("with_nccl"):
        transports.append("nccl")
        runs.append("threads-nccl")
    given = " ".join(str(mark.args[0]) for mark in metafunc.definition.iter_markers("parametrize"))
    for name, values in (("transport", transports), ("run", runs)):
        if name in metafunc.fixturenames and name not in re.findall(r"\w+", given):
            metafunc.parametrize(name, values, indirect=True)
