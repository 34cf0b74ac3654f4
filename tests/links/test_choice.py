"""Which transport a pair gets."""

import multiprocessing
import os
import types

import pytest
import torch

import tensorlink as tl


def transport_between(a, b):
    a.send("k", torch.ones(100_000))
    assert b.recv("k").sum() == 100_000
    return a.stats()["k"]


@pytest.mark.parametrize(
    ("ours", "theirs", "chosen"),
    [
        ("auto", "auto", "local"),
        ("auto", "zmq", "zmq"),
        ("shm", "auto", "shm"),
        (["zmq", "shm"], ("zmq", "shm"), "shm"),
    ],
)
def test_the_fastest_that_both_ends_allow(join, ours, theirs, chosen):
    assert transport_between(join(transport=ours), join(transport=theirs)).transport == chosen


def test_processes_on_one_host_share_memory(join, spawn):
    a, b = join(), spawn("b")
    b.call("send", "k", torch.ones(100_000))
    got = a.recv("k")
    assert a.stats()["k"].transport == "shm"
    with open("/proc/self/maps") as maps:
        spans = [[int(x, 16) for x in line.split()[0].split("-")] for line in maps if "memfd:tensorlink" in line]
    assert any(start <= got.data_ptr() < end for start, end in spans)  # the tensor is the sender's snapshot


def test_without_memfd_zeromq_serves(join, spawn, monkeypatch):
    b = spawn("b")
    monkeypatch.setattr("tensorlink._memory.mapping.libc.memfd_create", lambda *arguments: -1)
    a = join()
    a.send("k", torch.ones(100_000))
    assert b.call("recv", "k").sum() == 100_000
    assert a.stats()["k"].transport == "zmq"
    with pytest.raises(ValueError, match="memfd_create"):
        join(transport="shm")


def test_an_unreachable_unix_socket_falls_back_and_says_why(join, monkeypatch):
    monkeypatch.setattr("tensorlink._links.shm.meeting._abstract_name", lambda *_: b"\0" + os.urandom(16))
    stats = transport_between(join(transport=["shm", "zmq"]), join())
    assert stats.transport == "zmq" and "different hosts" in stats.reason


def test_without_descriptors_for_pipes_it_falls_back_and_says_why(join, monkeypatch):
    pipes = [os.pipe2(0)]

    def one_more(flags):
        if not pipes:
            raise OSError("Too many open files")
        return pipes.pop()

    monkeypatch.setattr(os, "pipe2", one_more)
    stats = transport_between(join(transport=["shm", "zmq"]), join())
    assert stats.transport == "zmq" and "Too many open files" in stats.reason


def test_with_half_the_descriptors_used_new_peers_take_zeromq_if_they_may(join, monkeypatch):
    eight_files = types.SimpleNamespace(RLIMIT_NOFILE=None, getrlimit=lambda _: (8, 8))
    monkeypatch.setattr("tensorlink._links.shm.meeting.resource", eight_files)
    stats = transport_between(join(transport=["shm", "zmq"]), join())
    assert stats.transport == "zmq" and "ulimit" in stats.reason
    assert transport_between(join(transport="shm", group="strict"), join(group="strict")).transport == "shm"


def test_no_common_transport_is_an_error_at_both_ends(join):
    a, b = join("a", transport="shm"), join("b", transport="zmq")
    token = a.send("k", torch.ones(1, requires_grad=True))
    with pytest.raises(tl.PeerLost, match=r"'a' shares no working transport.*\['shm'\].*\['zmq'\]"):
        b.recv("k")
    with pytest.raises(tl.PeerLost, match="shares no working transport"):
        token.backward()


def check_later(tensor, pipe):
    pipe.recv()
    pipe.send(bool((tensor.numpy() == 1).all()))


def test_a_block_that_was_alive_at_a_fork_is_never_reused(join, spawn):
    a, b = join(), spawn("b")
    b.call("send", "k", torch.ones(100_000))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=check_later, args=(a.recv("k"), theirs))
    child.start()  # drops this process's reference to the tensor
    with ours, theirs:
        for _ in range(5):
            a.send("go", None)
            b.call("recv", "go")
            b.call("send", "k", torch.zeros(100_000))
            a.recv("k")
        ours.send(None)
        assert ours.recv()
    child.join()
    child.close()
