"""A kept message holds its own pages only, and nobody's pages are released while they are in use."""

import contextlib
import ctypes
import mmap
import os

import numpy as np
import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually

LARGE, SMALL = 4 << 20, 40_000  # floats; a smaller tensor could travel without a block

pytestmark = pytest.mark.slow


def resident_mib(tensor):
    """Of the whole segment that the tensor lies in, whoever has touched the pages."""
    with open("/proc/self/maps") as maps:
        rows = [line.split() for line in maps if "memfd:tensorlink" in line]
    # A fork cuts a mapping into pieces, each of which says where in the file it begins.
    spans = [[int(x, 16) for x in (*row[0].split("-"), row[2])] for row in rows]
    [base] = [start - offset for start, end, offset in spans if start <= tensor.data_ptr() < end]
    return sum(resident_between(start, end) for start, end, offset in spans if start - offset == base)


def resident_between(start, end):
    pages = np.zeros((end - start) // mmap.PAGESIZE, np.uint8)
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), pages.ctypes)
    return (pages & 1).sum() * mmap.PAGESIZE / (1 << 20)


def send_ones(client, **sizes):
    for key, size in sizes.items():
        client.send(key, torch.ones(size))


def take(client, key):
    client.kept.append(client.recv(key))


def is_intact(client):
    return all(each.all() for each in client.kept if isinstance(each, torch.Tensor))


def drop_all(client):
    client.kept.clear()


def go(peer, how):
    if how == "kill":
        peer.kill()
    else:
        peer.call("close")


@pytest.mark.parametrize("dropped", ["before", "after", "after our own close"])
@pytest.mark.parametrize("how", ["close", "kill"])
def test_after_the_sender_has_gone(join, spawn, how, dropped):
    client, sender = join(), spawn("sender")
    sender.call(send_ones, large=LARGE, small=SMALL)
    large, small = client.recv("large"), client.recv("small")
    if dropped == "before":
        large = None
        client.send("returned", None)
        sender.call("recv", "returned")
    go(sender, how)
    with pytest.raises(tl.PeerLost):
        client.recv("small")
    if dropped == "after our own close":
        client.close()
    assert large is None or large.all()
    del large
    eventually(lambda: resident_mib(small) < 1)
    assert small.all()


@pytest.mark.parametrize("how", ["close", "kill"])
def test_after_another_receiver_has_gone(join, spawn, how):
    sender, client, other = join(transport="shm"), join(transport="shm"), spawn("other")
    send_ones(sender, large=LARGE, small=SMALL)
    small = client.recv("small")
    other.call(take, "large")
    go(other, how)
    if how == "close":
        for _ in range(20):  # none of this may land on what it has kept
            sender.send("small", torch.zeros(LARGE // 4))
            client.recv("small")
        assert other.call(is_intact)
        other.call(drop_all)
    eventually(lambda: resident_mib(small) < 1)
    assert small.all()


@pytest.mark.parametrize("how", ["drop", "kill"])
def test_a_killed_senders_other_receivers_keep_what_they_have(join, spawn, how):
    client, sender, other = join(), spawn("sender"), spawn("other")
    sender.call(send_ones, unsent=LARGE, theirs=LARGE // 4, small=SMALL)
    small = client.recv("small")
    other.call(take, "theirs")
    sender.kill()
    eventually(lambda: resident_mib(small) < 5)
    assert other.call(is_intact)
    if how == "drop":
        other.call(drop_all)
    else:
        other.kill()
    eventually(lambda: resident_mib(small) < 1)
    assert small.all()


@contextlib.contextmanager
def child_that_checks(tensors):
    """A forked process which, at the end, fails unless the tensors that it has inherited are still all ones."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        os.read(reader, 1)
        os._exit(not all(tensor.numpy().all() for tensor in tensors))
    try:
        yield
    finally:
        os.write(writer, b"!")
        os.close(reader)
        os.close(writer)
        assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("sender_stays", [True, False])
def test_after_a_forked_child_has_gone(join, spawn, sender_stays):
    client, sender = join(), spawn("sender")
    sender.call(send_ones, large=LARGE, small=SMALL)
    inherited, small = [client.recv("large")], client.recv("small")
    with child_that_checks(inherited):
        inherited.clear()
        client.send("returned", None)
        sender.call("recv", "returned")
        if not sender_stays:
            sender.kill()
            with pytest.raises(tl.PeerLost):
                client.recv("small")
        assert resident_mib(small) > 16
    eventually(lambda: resident_mib(small) < 1)
    assert small.all()


def test_after_both_clients_have_closed(pair):
    sender, client = pair
    send_ones(sender, large=LARGE, small=SMALL)
    large, small = client.recv("large"), client.recv("small")
    start, end = large.data_ptr(), large.data_ptr() + large.nbytes
    sender.close()
    client.close()
    assert large.all()
    del large
    eventually(lambda: resident_between(start, end) < 1)
    assert small.all()


def test_a_trickle_does_not_keep_the_pages_of_a_flood(join, monkeypatch):
    monkeypatch.setattr("tensorlink._memory.pool.IDLE_SECONDS", 0.5)
    sender, client = join(transport="shm"), join()
    send_ones(sender, small=SMALL, large=LARGE)
    client.recv("large")

    def trickle():
        send_ones(sender, small=SMALL)
        return resident_mib(client.recv("small")) < 1

    eventually(trickle)
