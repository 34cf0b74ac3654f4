"""Who counts as alive: any `peer_timeout`, a suspended job, a slow link."""

import math
import signal
import time

import pytest
import torch

from tensorlink_server.wire import liveness
from tensorlink_server.wire.descriptors import Traffic

from ..support.helpers import eventually, in_background
from ..support.insides import locked, peers
from ..support.proxy import Proxy, SlowProxy, free_port


@pytest.mark.slow
@pytest.mark.parametrize("judged_by", ["us", "zeromq"])
def test_any_peer_timeout_keeps_healthy_clients(join, monkeypatch, caplog, judged_by):
    monkeypatch.setattr(liveness, "reports_traffic", lambda: judged_by == "us")
    options = [{"peer_timeout": limit, "group": str(limit)} for limit in (1e-9, 65.55, 66, 131.1, 1e6, 1e300, math.inf)]
    pairs = [(join(transport="zmq", **each), join(**each)) for each in options]
    for pause in (1.5, 0):
        for a, b in pairs:
            a.send("k", 1)
            assert b.recv("k") == 1
        time.sleep(pause)
    assert not caplog.records


@pytest.mark.slow
def test_a_job_that_is_suspended_one_process_at_a_time_goes_on(script, spawn, route):
    server = script("import time; server = tl.GroupServer(); print(server.address); time.sleep(60)")
    address = server.line()
    a, b = (spawn(name, address, transport=route, peer_timeout=2) for name in "ab")
    a.call("send", "k", 1)
    b.call("recv", "k")
    b.start("recv", "k")
    for suspend in (a.freeze, b.freeze, lambda: server.process.send_signal(signal.SIGSTOP)):
        suspend()
        time.sleep(0.5)
    time.sleep(2)
    for resume in (lambda: server.process.send_signal(signal.SIGCONT), b.thaw, a.thaw):
        resume()
        time.sleep(0.5)
    a.call("send", "k", 2)
    assert b.result() == 2
    assert a.call("members") == ["a", "b"]


def seconds_until_stopped(monkeypatch, gaps, patience):
    """For a peer that is silent from the start, when we look at it after each of the gaps."""
    now = 0.0
    monkeypatch.setattr(liveness, "monotonic", lambda: now)
    pulse = liveness.Pulse()
    for gap in gaps:
        now += gap
        if pulse.has_stopped(Traffic(now, 0, 0), patience):
            return now


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [([], 5.75), ([1], 6.75), ([1] * 99, 7), ([0.25, 100], 106), ([1, 100], 106.75), ([8] * 9, 16)],
    ids=["awake", "a hiccup", "often busy", "suspended", "both", "nearly always busy"],
)
def test_one_stall_of_our_own_is_excused(monkeypatch, gaps, expected):
    assert seconds_until_stopped(monkeypatch, gaps + [0.25] * 99, patience=5) == expected


def transfer_of(client):
    with locked(client):
        return peers(client)[0].link.transfer()


@pytest.mark.slow
@pytest.mark.parametrize("towards", ["listener", "dialler"])
def test_a_peer_whose_bytes_arrive_slowly_is_alive_and_its_progress_shows(join, towards):
    port = free_port()
    with SlowProxy(port) as proxy:
        a = join("dialler", transport="zmq", peer_timeout=1)
        b = join("listener", bind=f"127.0.0.1:{port}", advertise=proxy.address, peer_timeout=1)
        a.send("hello", None)
        b.recv("hello")
        sender, receiver = (a, b) if towards == "listener" else (b, a)
        assert transfer_of(sender) is transfer_of(receiver) is None
        sender.send("k", torch.ones(16 << 20, dtype=torch.uint8))
        arriving = in_background(receiver.recv, "k")
        time.sleep(2.5)
        coming, going = transfer_of(receiver), transfer_of(sender)
        assert coming.incoming and 1024 < coming.rate < 2 * proxy.rate
        assert not going.incoming and 0 < going.left < 16 << 20
        proxy.rate = 8 << 20
        eventually(lambda: (transfer := transfer_of(receiver)) and transfer.left)
        proxy.rate = 200 << 20
        assert arriving.result().all()
        eventually(lambda: transfer_of(sender) is transfer_of(receiver) is None)


@pytest.mark.slow
def test_a_silent_server_is_left_and_joined_again(server, join):
    with Proxy(int(server.address.rpartition(":")[2])) as proxy:
        client = join("only", proxy.address, peer_timeout=1)
        proxy.swallowing = True
        listing = in_background(client.members)
        eventually(lambda: len(proxy._sockets) > 2)
        proxy.swallowing = False
        assert listing.result() == ["only"]
