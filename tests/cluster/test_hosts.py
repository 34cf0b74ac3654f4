"""Clients and a server on several hosts."""

import socket
import sys
import time
from pathlib import Path

import pytest

from .processes import LIMIT, SERVER

pytestmark = [pytest.mark.timeout(3 * LIMIT), pytest.mark.slow]

PEER = [sys.executable, Path(__file__).with_name("peers.py")]


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("TENSORLINK_SECRET", "between test hosts")


def test_a_host_name_that_resolves_to_127_0_1_1(network):
    alpha, beta = network.hosts("alpha", "beta", own_ip="127.0.1.1")
    alpha.start(*SERVER, "--bind", "alpha")
    for peer in [alpha.start(*PEER, "swap", "alpha", "a", "b"), beta.start(*PEER, "swap", "alpha", "b", "a")]:
        assert "transport: zmq" in peer.finish()


def test_hosts_with_equal_names_fall_back_to_zeromq(network):
    one, two = network.host("twin"), network.host("twin")
    one.start(*SERVER, "--bind", one.ip)
    for peer in [one.start(*PEER, "swap", one.ip, "a", "b"), two.start(*PEER, "swap", one.ip, "b", "a")]:
        assert "transport: zmq" in peer.finish()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_ipv6_between_hosts(network):
    one, two = network.host("one"), network.host("two")
    for number, host in enumerate((one, two), 1):
        host.shell("ip address add fd77::$1/64 dev eth0 nodad", number)
    two.learn("fd77::1", "one")
    one.start(*SERVER, "--bind", "[fd77::1]")
    for peer in [one.start(*PEER, "swap", "fd77::1", "a", "b"), two.start(*PEER, "swap", "one", "b", "a")]:
        assert "transport: zmq" in peer.finish()


def test_a_name_that_resolves_only_later(network):
    worker, head = network.host("worker"), network.host("head")
    head.start(*SERVER, "--bind", "0.0.0.0").expect("listening")
    peer = worker.start(*PEER, "swap", "head", "a", "a")
    peer.expect("joining")
    time.sleep(1.5)  # for several lookups to fail
    assert peer.poll() is None, peer.output
    worker.learn(head.ip, "head")
    assert "transport: local" in peer.finish()


def test_a_partition_is_reported_on_both_sides_and_heals(network):
    head, left, right = network.hosts("head", "left", "right")
    head.start(*SERVER, "--bind", "head")
    a, b = left.start(*PEER, "partition", "head", "a", "b"), right.start(*PEER, "partition", "head", "b", "a")
    a.expect("linked")
    b.expect("linked")
    right.unplug()
    a.expect("lost b, clean: False")
    b.expect("lost a, clean: False")
    right.plug_in()
    a.proceed()
    b.proceed()
    for peer in (a, b):
        assert peer.finish().count("transport: zmq") == 2
