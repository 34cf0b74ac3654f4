import functools
import os
import threading
import time
import traceback

import pytest
import torch

import tensorlink as tl
from tensorlink.testing import run_peers

from ..support.helpers import in_processes

both = pytest.mark.parametrize("run_either", [run_peers, in_processes], ids=["threads", "processes"])


def sender(client):
    client.send("x", torch.arange(3))
    return client.name, os.getpid()


def receiver(client):
    return client.recv("x"), client.stats()["x"].transport


def waiter(client):
    client.recv(f"never sent to {client.name}", timeout=50)


def failing(client):
    raise KeyError("the real cause")


@both
def test_results_come_in_order_and_options_reach_the_clients(run_either):
    (x, transport), (name, pid) = run_either(receiver, sender, transport="zmq", secret="for this test only")
    assert (x.tolist(), transport, name) == ([0, 1, 2], "zmq", "peer1")
    assert (pid == os.getpid()) == (run_either is run_peers)


@pytest.mark.slow
def test_processes_are_spawned_by_default():
    assert run_peers(receiver, sender, processes=True)[0][0].tolist() == [0, 1, 2]


def test_each_run_has_a_server_of_its_own():
    assert run_peers(lambda outer: run_peers(lambda inner: inner.members())) == [[["peer0"]]]


@both
def test_the_real_failure_is_raised_with_its_traceback_while_others_wait(run_either):
    with pytest.raises(KeyError, match="the real cause") as caught:
        run_either(waiter, failing, waiter)
    text = "".join(traceback.format_exception(caught.value))
    assert "raised in peer1" in text and 'in failing\n    raise KeyError("the real cause")' in text


def sleeper(client):
    time.sleep(1000)


def test_a_failure_ends_processes_that_are_busy_elsewhere():
    with pytest.raises(KeyError):
        in_processes(sleeper, failing)


def fails_long_after_telling_the_others(client):
    client.barrier("joined", 2)
    try:
        failing(client)
    except KeyError:
        client.close()
        time.sleep(0.3)
        raise


def waits_after_joining(client):
    client.barrier("joined", 2)
    waiter(client)


def test_the_cause_outranks_a_consequence_that_is_reported_first(monkeypatch):
    monkeypatch.setattr("tensorlink.testing._peers._ROOT_CAUSE_SECONDS", 0.05)
    with pytest.raises(KeyError):
        run_peers(waits_after_joining, fails_long_after_telling_the_others)


def test_a_lost_peer_is_raised_when_it_is_the_only_failure():
    with pytest.raises(tl.PeerLost, match="'peer0' closed its client"):
        run_peers(sender, lambda client: (client.recv("x"), client.recv("x")))


@both
def test_the_time_limit_names_those_still_running(run_either):
    with pytest.raises(TimeoutError, match=r"peer1 had not finished after 0\.5 s"):
        run_either(repr, waiter, time_limit=0.5, timeout=20)


@pytest.mark.slow
def test_a_mistyped_key_is_diagnosed_before_the_time_limit():
    def sends_and_waits(client):
        client.send("activation", 1)
        client.recv("activations")

    with pytest.raises(tl.LinkTimeout, match="'activation'"):
        run_peers(sends_and_waits, time_limit=5)


def crashing(client):
    os._exit(3)


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing_oddly(client):
    raise Unpicklable(1, 2)


def returning_a_lock(client):
    return threading.Lock()


@pytest.mark.parametrize(
    ("peer", "kind", "text"),
    [
        (crashing, RuntimeError, "peer1 ended with exit code 3"),
        (failing_oddly, RuntimeError, "Unpicklable: 1 and 2"),
        (returning_a_lock, TypeError, "cannot pickle"),
        (lambda client: None, TypeError, "peer1 cannot be sent to a process"),
    ],
)
def test_what_cannot_cross_between_processes_is_explained(peer, kind, text):
    with pytest.raises(kind, match=text):
        in_processes(waiter, peer)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (functools.partial(run_peers, [sender]), r"unpack a list with \*"),
        (functools.partial(run_peers, sender, name="a"), "chooses each client's name"),
        (functools.partial(run_peers, sender, time_limit=0), "time_limit must be a positive"),
        (functools.partial(run_peers, sender, transprot="zmq"), "transprot"),
    ],
)
def test_bad_arguments(call, text):
    with pytest.raises((TypeError, ValueError), match=text):
        call()
