"""The options of `tensorlink-server` that deployments need."""

import signal
import stat
import time

import psutil
import pytest

import tensorlink as tl
from tensorlink_server.lifetime import POLL_INTERVAL

from .processes import SERVER, listening


@pytest.fixture
def serve(start):
    def serve(*options, bind="127.0.0.1:0"):
        process = start(*SERVER, "--bind", bind, *options)
        return process, process.expect("\n").split()[-1]

    return serve


@pytest.mark.parametrize("bind", ["127.0.0.1:0", "localhost:0"])
def test_asked_for_loopback_it_listens_there_only(serve, bind):
    process, address = serve("--insecure", bind=bind)
    assert [f"{ip}:{port}" for ip, port in listening(psutil.Process(process.pid))] == [address]
    assert address.startswith("127.0.0.1:")


def test_a_created_secret_is_private_random_and_kept(serve, tmp_path):
    path, other = tmp_path / "secret", tmp_path / "other"
    serve("--secret-file", other, "--create-secret")
    serve("--secret-file", path, "--create-secret")
    secret = path.read_text().strip()
    assert len(secret) == 64 and secret not in other.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert sorted(tmp_path.iterdir()) == [other, path]
    _, address = serve("--secret-file", path, "--create-secret")
    tl.GroupClient(address, secret=secret).close()
    with pytest.raises(tl.AuthError):
        tl.GroupClient(address)


def test_creating_a_secret_needs_a_place_for_it(start, tmp_path):
    assert "needs --secret-file" in start(*SERVER, "--create-secret").finish(2)
    path = tmp_path / "missing/secret"
    output = start(*SERVER, "--bind=127.0.0.1:0", "--create-secret", "--secret-file", path).finish(1)
    assert f"cannot create the secret file '{path}'" in output


def test_once_waits_for_the_first_member_and_for_the_last(serve):
    process, address = serve("--once")
    time.sleep(3 * POLL_INTERVAL)
    with tl.GroupClient(address, timeout=20):
        tl.GroupClient(address, group="other").close()
        time.sleep(3 * POLL_INTERVAL)
        assert process.poll() is None
    process.finish(0)


@pytest.mark.slow
def test_the_check_fails_for_a_wrong_secret_and_for_a_frozen_server(serve, start):
    process, address = serve("--insecure")
    check = [*SERVER, "--check", "--bind", address.replace("127.0.0.1", "0.0.0.0")]
    assert f"answers at {address}" in start(*check).finish(0)
    assert "runs without one" in start(*check, variables={"TENSORLINK_SECRET": "unexpected"}).finish(1)
    process.send_signal(signal.SIGSTOP)
    assert f"no tensorlink server answers at {address}" in start(*check).finish(1)
