"""The collector may run a `__del__` that closes a client on any thread, and at any point."""

import gc
import threading
from concurrent.futures import Future

import pytest
import torch

import tensorlink as tl
from tensorlink._core.core import Core
from tensorlink._runtime import discovery
from tensorlink._values.capture import Flattened
from tensorlink_server.matching import Matcher

from ..support.helpers import eventually, in_background


class Garbage:
    def __init__(self, finalize, outcome):
        self.finalize, self.outcome, self.cycle = finalize, outcome, self

    def __del__(self):
        try:
            self.finalize()
            self.outcome.set_result(threading.current_thread().name)
        except Exception as error:
            self.outcome.set_exception(error)


@pytest.fixture
def collect_in(monkeypatch):
    """Has the collector run `finalize` in the next call of a function. The future gives that thread's name."""

    def collect_in(owner, name, finalize):
        function, due, outcome = getattr(owner, name), [finalize], Future()

        def collecting(*arguments):
            if due:
                Garbage(due.pop(), outcome)
                gc.collect(1)
            return function(*arguments)

        monkeypatch.setattr(owner, name, collecting)
        return outcome

    return collect_in


def assert_it_closes_and_delivers(receiver):
    assert receiver.recv("k") == "last"
    with pytest.raises(tl.PeerLost) as lost:
        receiver.recv("k")
    assert lost.value.clean
    eventually(lambda: receiver.members() == [receiver.name])


@pytest.fixture
def linked(pair):
    a, b = pair
    a.send("k", "first")
    b.recv("k")
    a.send("k", "last")
    return a, b


@pytest.mark.parametrize("owner", ["a", "b"])
def test_close_on_a_clients_thread(linked, owner):
    a, b = linked
    outcome = Future()

    def collect():
        Garbage(a.close, outcome)
        gc.collect(1)

    {"a": a, "b": b}[owner]._member._loop.post(collect)
    assert outcome.result(10) == f"tensorlink-{owner}"
    assert_it_closes_and_delivers(b)


def test_close_on_the_servers_thread(linked, collect_in):
    a, b = linked
    outcome = collect_in(Matcher, "handle", a.close)
    b.members()
    assert outcome.result(10) == "tensorlink-server"
    assert_it_closes_and_delivers(b)


def test_the_last_client_closes_on_the_thread_of_the_server_that_it_started(collect_in):
    client = tl.GroupClient()
    outcome = collect_in(Matcher, "handle", client.close)
    in_background(client.members)
    assert outcome.result(10) == "tensorlink-server"
    eventually(lambda: "tensorlink-server" not in [thread.name for thread in threading.enumerate()])


def test_a_server_closes_on_its_own_thread(server, join, collect_in):
    client = join()
    outcome = collect_in(Matcher, "handle", server.close)
    in_background(client.members)
    assert outcome.result(10) == "tensorlink-server"
    eventually(lambda: "tensorlink-server" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("caller", ["a", "b"])
def test_close_inside_a_call(linked, collect_in, caller):
    a, b = linked
    outcome = collect_in(Core, "stats", a.close)
    assert "k" in {"a": a, "b": b}[caller].stats()
    assert outcome.result(0) == threading.current_thread().name
    assert_it_closes_and_delivers(b)


def test_close_inside_a_send_that_is_copying_either_refuses_it_or_delivers_it(linked, collect_in):
    a, b = linked
    outcome = collect_in(Flattened, "capture", a.close)
    handle = b.irecv("large")
    try:
        a.send("large", torch.ones(2, 1 << 20).T)
    except tl.TensorlinkError as error:
        assert "closed" in str(error)
    else:
        assert handle.wait().all()
    assert outcome.result(0)
    assert_it_closes_and_delivers(b)


def test_close_inside_the_making_of_another_client_of_the_same_process(collect_in):
    old = tl.GroupClient(name="old")
    outcome = collect_in(discovery, "parse_address", old.close)
    with in_background(tl.GroupClient, name="new").result(10) as new:
        assert outcome.result(0)
        assert new.members() == ["new"]


def test_any_other_call_is_refused_and_works_from_a_thread_or_after_a_flag(pair, collect_in):
    a, b = pair
    refused = collect_in(Core, "stats", lambda: a.send("k", "refused"))
    a.stats()
    with pytest.raises(tl.TensorlinkError, match="set a flag or start a thread"):
        refused.result(0)
    collect_in(Core, "stats", lambda: in_background(a.send, "k", "thread"))
    a.stats()
    assert b.recv("k") == "thread"
    flag = threading.Event()
    collect_in(Core, "stats", flag.set)
    a.stats()
    a.send("k", flag.is_set())
    assert b.recv("k") is True
