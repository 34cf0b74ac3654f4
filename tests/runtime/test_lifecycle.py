"""Joining, closing, copying."""

import copy
import pickle
import threading
import time

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.proxy import free_port


def test_clients_without_an_address_share_a_server_in_the_process():
    with tl.GroupClient(name="a") as a, in_background(tl.GroupClient, name="b").result() as b:
        assert a.members() == b.members() == ["a", "b"]


def test_the_address_may_come_from_the_environment(server, join, monkeypatch):
    join("there")
    monkeypatch.setenv("TENSORLINK_ADDRESS", server.address)
    with tl.GroupClient(name="here", timeout=0) as client:
        assert client.members() == ["there", "here"]


def test_a_client_may_start_before_its_server():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(tl.LinkTimeout, match=address):
        tl.GroupClient(address, timeout=0.1)
    joining = in_background(tl.GroupClient, address, name="early")
    time.sleep(0.2)
    with tl.GroupServer(address), joining.result() as client:
        assert client.members() == ["early"]


@pytest.mark.parametrize(
    "options",
    [
        {"transport": "tcp"},
        {"transport": []},
        {"timeout": -1},
        {"timeout": None},
        {"peer_timeout": 0},
        {"group": ""},
        {"name": 1},
        {"max_pending_bytes": -1},
        {"secret": ""},
        {"encrypt": ""},
        {"device": "cuda:99"},
    ],
    ids=str,
)
def test_bad_options_name_themselves(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        tl.GroupClient(**options)


def test_a_listening_address_in_use_is_a_clear_error(server, join):
    with pytest.raises(OSError, match="cannot listen"):
        join(bind=server.address)


def test_close_waits_until_the_receiver_holds_everything(join, transport):
    a, b = join(transport=transport, max_pending_bytes=0), join()
    for n in range(3):
        a.isend("k", torch.full((100_000,), n))
    closing = in_background(a.close)
    time.sleep(0.1)
    assert not closing.done()
    b.irecv("k").cancel()  # claims the key, and reads nothing
    closing.result()
    assert [b.recv("k")[-1] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(tl.PeerLost) as lost:
        b.recv("k")
    assert lost.value.clean


def test_close_names_the_keys_that_it_could_not_deliver(join):
    client = join(timeout=0.1)
    client.send("one", 1)
    client.send("two", 2)
    with pytest.raises(tl.LinkTimeout, match="'one', 'two'"):
        client.close()
    client.close()


def test_unread_messages_warn_at_the_receivers_close(pair):
    a, b = pair
    a.send("k", 1)
    a.send("k", 2)
    a.send("end", None)
    b.recv("k")
    b.recv("end")
    with pytest.warns(tl.TensorlinkWarning, match="1 on 'k'"):
        b.close()
    a.close()


def test_close_ends_the_waits_of_other_threads_and_all_later_calls(server, join):
    client = join()
    waiting = [in_background(client.recv, f"k{n}") for n in range(3)]
    eventually(lambda: len(server._matcher.groups["default"].keys) == 3)
    client.close()
    assert all("is closed" in str(future.exception()) for future in waiting)
    for call in (lambda: client.send("k", 1), lambda: client.irecv("k"), client.members, client.backward):
        with pytest.raises(tl.TensorlinkError, match="is closed"):
            call()


def test_modules_hold_no_state_and_copies_share_the_client(join):
    client = join()
    model = torch.nn.Sequential(
        tl.RemoteSend("h", client), tl.RemoteRecv("h", client, out=torch.nn.Parameter(torch.ones(1)))
    )
    assert not model.state_dict() and "RemoteSend('h')" in repr(model)
    assert copy.deepcopy(model)[0].client is client
    with pytest.raises(TypeError, match="state_dict"):
        pickle.dumps(model)


def test_errors_are_also_the_builtin_ones_and_survive_pickling():
    pairs = {tl.LinkTimeout: TimeoutError, tl.PeerLost: ConnectionError, tl.MismatchError: ValueError}
    pairs |= {
        tl.GradientError: RuntimeError,
        tl.AuthError: PermissionError,
        tl.KeyConflict: Exception,
        tl.Aborted: Exception,
    }
    assert all(issubclass(ours, tl.TensorlinkError) and issubclass(ours, builtin) for ours, builtin in pairs.items())
    copied = pickle.loads(pickle.dumps(tl.PeerLost("text", "peer", True)))
    assert (str(copied), copied.peer, copied.clean) == ("text", "peer", True)


def test_a_second_close_waits_for_the_first(pair):
    a, b = pair
    a.send("k", 1)
    closing = [in_background(a.close), in_background(a.close)]
    time.sleep(0.1)
    assert not any(future.done() for future in closing)
    assert b.recv("k") == 1 and not any(future.exception() for future in closing)


@pytest.mark.parametrize(
    ("error", "clean"), [(StopIteration, True), (tl.PeerLost("", "x", True), True), (KeyError, False)]
)
def test_close_while_handling_an_exception_tells_failure_from_the_end_of_a_stream(pair, error, clean):
    a, b = pair
    a.send("k", 1)
    b.recv("k")
    try:
        raise error
    except Exception:
        a.close()
    with pytest.raises(tl.PeerLost) as lost:
        b.recv("k")
    assert lost.value.clean == clean


def test_an_abort_ends_quietly_if_another_thread_closes_the_client(join, server, monkeypatch):
    client, asked = join(), threading.Event()
    monkeypatch.setitem(server._matcher._handlers, "abort", lambda *_: asked.set())  # so no reply comes
    aborting = in_background(client.abort, "enough")
    assert asked.wait(10)
    client.close()
    assert aborting.result() is None
