"""Without a secret, a server admits only its own user."""

import multiprocessing
import os
import stat
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import tensorlink as tl
from tensorlink._cli import main
from tensorlink_server.wire import home

ALICE, MALLORY = 54321, 54322

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


@pytest.fixture
def machine(monkeypatch):
    """A folder that all users can write to, in place of /tmp, with this user's home in it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)
        (folder / "home").mkdir()
        monkeypatch.delenv("TENSORLINK_HOME")
        monkeypatch.setenv("HOME", str(folder / "home"))
        monkeypatch.setattr(home, "_TEMPORARY_FOLDERS", (name,))
        yield folder


def become(user, machine, function, *arguments):
    function(None)  # imports all that it needs, since the other user may not be able to read this Python
    os.environ.pop("TENSORLINK_HOME", None)
    os.environ["HOME"] = str(machine / "home")  # in which it cannot write
    home._TEMPORARY_FOLDERS = (str(machine),)
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    return function(*arguments)


def as_user(user, *call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(become, user, *call).result(30)


def members(address):
    with tl.GroupServer(secret="warm-up") as server:
        secret = None if address else "warm-up"
        with tl.GroupClient(address or server.address, name="visitor", secret=secret, timeout=20) as client:
            return client.members()


def own_secret(is_real):
    return is_real and home.user_secret()


def read(path):
    return path and path.read_bytes()


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_those_who_race_for_the_secret_get_one_private_file(machine):
    with ThreadPoolExecutor(16) as pool:
        ((secret, path),) = set(pool.map(own_secret, [True] * 16))
    assert path == machine / "home/.tensorlink/secret" and os.listdir(path.parent) == ["secret"]
    assert (len(secret), mode(path), mode(path.parent)) == (64, 0o600, 0o700)


@needs_root
@pytest.mark.slow
def test_another_user_is_refused_by_a_default_server_and_by_a_bare_clients(machine):
    with tl.GroupServer() as server, tl.GroupClient() as bare:
        for address in (server.address, repr(bare).split("'")[1]):
            assert "visitor" in members(address)
            with pytest.raises(tl.AuthError, match="belongs to another user"):
                as_user(MALLORY, machine, members, address)
    with pytest.raises(PermissionError):
        as_user(MALLORY, machine, read, home.user_secret()[1])
    with tl.GroupServer(insecure=True) as server:
        assert as_user(MALLORY, machine, members, server.address) == ["visitor"]


@needs_root
@pytest.mark.slow
def test_without_a_home_a_user_has_one_secret_that_nobody_can_plant_or_read(machine):
    planted, linked = (machine / f"tensorlink-{ALICE}-{number}" for number in range(2))
    planted.mkdir()
    planted.chmod(0o777)
    (planted / "secret").write_text("known")
    os.chown(planted, MALLORY, MALLORY)
    (elsewhere := machine / "elsewhere").mkdir()
    os.chown(elsewhere, ALICE, ALICE)
    linked.symlink_to(elsewhere)
    secret, path = as_user(ALICE, machine, own_secret, True)
    assert secret != b"known" and path.parent.name == f"tensorlink-{ALICE}-2"
    linked.unlink()
    assert as_user(ALICE, machine, own_secret, True) == (secret, path)
    with pytest.raises(PermissionError):
        as_user(MALLORY, machine, read, path)


@needs_root
def test_root_leaves_nothing_in_a_borrowed_home(machine):
    os.chown(machine / "home", ALICE, ALICE)
    assert home.user_secret()[1] == machine / "tensorlink-0-0/secret"


def test_where_nothing_can_be_written_one_process_still_works(machine, monkeypatch):
    monkeypatch.setenv("HOME", str(machine / "absent"))
    monkeypatch.setattr(home, "_TEMPORARY_FOLDERS", (str(machine / "absent"),))
    with tl.GroupServer() as server:
        assert members(server.address) == ["visitor"]


def test_a_secret_that_others_could_read_is_refused_until_it_is_deleted(machine):
    secret, path = home.user_secret()
    path.chmod(0o644)
    path.parent.chmod(0o755)
    for make in (tl.GroupServer, tl.GroupClient):
        with pytest.raises(PermissionError, match=f"other users could read or change the secret file {path}. Delete"):
            make()
    path.unlink()
    assert home.user_secret()[0] != secret and mode(path.parent) == 0o700


def test_a_chosen_folder_that_cannot_be_made_is_named(machine, monkeypatch):
    (machine / "file").touch()
    monkeypatch.setenv("TENSORLINK_HOME", str(machine / "file"))
    with pytest.raises(PermissionError, match="set TENSORLINK_HOME to one of your own"):
        tl.GroupServer()


def test_a_chosen_folder_that_others_use_stays_open_to_them(machine, monkeypatch):
    monkeypatch.setenv("TENSORLINK_HOME", str(machine))
    _, path = home.user_secret()
    assert path == machine / f"tensorlink-{os.geteuid()}-0/secret"
    assert (mode(machine), mode(path.parent)) == (0o1777, 0o700)


def test_a_copy_of_the_secret_admits_from_another_home(machine, monkeypatch):
    with tl.GroupServer() as server:
        secret, _ = home.user_secret()
        monkeypatch.setenv("TENSORLINK_HOME", str(machine / "other"))
        with pytest.raises(tl.AuthError, match="set TENSORLINK_SECRET"):
            members(server.address)
        monkeypatch.setenv("TENSORLINK_SECRET", secret.decode())
        assert members(server.address) == ["visitor"]


@pytest.mark.parametrize("insecure", [False, True])
def test_the_commands_need_no_secret(insecure, capsys):
    with tl.GroupServer(insecure=insecure) as server, tl.GroupClient(server.address, name="only"):
        assert main(["status", server.address.replace("127.0.0.1", "localhost")]) == 0
    assert "only" in capsys.readouterr().out
