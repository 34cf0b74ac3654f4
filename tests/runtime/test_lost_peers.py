"""Killed, frozen, failing and restarted peers.

A killed peer is given a long `peer_timeout`, so a `PeerLost` shows that the death itself was noticed.
"""

import ctypes
import itertools
import os
import re
import time

import pytest
import torch

import tensorlink as tl
from tensorlink._links.shm import meeting

from ..support.helpers import BETWEEN_PROCESSES, eventually, in_background
from ..support.insides import peers

PATIENCE = 1.0


def trainable():
    return torch.ones(2, requires_grad=True)


def wait_in_recv(client, peer):
    peer.call("send", "k", 1)
    client.recv("k")
    return lambda: client.recv("k")


def wait_in_unmatched_recv(client, peer):
    return lambda: client.recv("k")


def wait_in_send(client, peer):
    client.send("k", 1)
    peer.call("recv", "k")
    client.send("k", 2)
    return lambda: client.send("k", 3)


def wait_in_unmatched_send(client, peer):
    client.send("k", 1)
    return lambda: client.send("k", 2)


def wait_in_backward(client, peer):
    token = client.send("k", trainable())
    peer.call("recv", "k")
    return token.backward


def wait_in_unmatched_backward(client, peer):
    return client.send("k", trainable()).backward


def wait_in_barrier(client, peer):
    return lambda: client.barrier("k", 2)


def wait_in_unmatched_close(client, peer):
    client.send("k", 1)
    return client.close


LINKED = [(wait, route) for wait in (wait_in_recv, wait_in_send, wait_in_backward) for route in BETWEEN_PROCESSES]
UNLINKED = [
    wait_in_unmatched_recv,
    wait_in_unmatched_send,
    wait_in_unmatched_backward,
    wait_in_unmatched_close,
    wait_in_barrier,
]
WAITS = LINKED + [(wait, "auto") for wait in UNLINKED]


def assert_ends_with_peer_lost(waiting):
    with pytest.raises(tl.PeerLost, match=r"'k'.*'peer'") as lost:
        waiting.result()
    assert (lost.value.peer, lost.value.clean) == ("peer", False)


@pytest.mark.parametrize(("prepare", "route"), WAITS)
def test_a_kill_ends_every_wait_with_peer_lost(join, spawn, route, prepare):
    client, peer = join(transport=route, peer_timeout=600, max_pending_bytes=0), spawn("peer")
    waiting = in_background(prepare(client, peer))
    time.sleep(0.05)
    assert not waiting.done()
    peer.kill()
    assert_ends_with_peer_lost(waiting)


@pytest.mark.slow
@pytest.mark.both_paths
def test_so_does_a_freeze(join, spawn):
    """Each in a group of its own, so that all sit out the same silence."""
    remotes, waits = [spawn("peer", group=str(case)) for case in range(len(WAITS))], []
    for case, (prepare, route) in enumerate(WAITS):
        client = join(group=str(case), transport=route, peer_timeout=PATIENCE, max_pending_bytes=0)
        waits.append(in_background(prepare(client, remotes[case])))
    time.sleep(0.05)
    assert not any(waiting.done() for waiting in waits)
    for peer in remotes:
        peer.freeze()
    for waiting in waits:
        assert_ends_with_peer_lost(waiting)


@pytest.mark.slow
@pytest.mark.both_paths
def test_close_notices_a_frozen_receiver_even_behind_a_full_window(join, spawn):
    closings = []
    for case, (route, size) in enumerate(itertools.product(BETWEEN_PROCESSES, [1, 64 << 20])):
        peer, value = spawn("peer", group=str(case)), torch.zeros(size, dtype=torch.uint8)
        client = join(group=str(case), transport=route, peer_timeout=PATIENCE)
        client.send("k", 1)
        peer.call("recv", "k")
        peer.freeze()
        client.send("k", value)
        closings.append(in_background(client.close))
    for closing in closings:
        assert_ends_with_peer_lost(closing)


def hold_the_gil_then_send(client, seconds):
    ctypes.PyDLL(None).sleep(seconds)
    client.send("k", "still here")
    return client.recv("new")


@pytest.mark.slow
def test_a_busy_peer_is_never_declared_dead(join, spawn, route):
    client, peer = join(transport=route, peer_timeout=PATIENCE), spawn("peer", peer_timeout=PATIENCE)
    peer.call("send", "k", 1)
    client.recv("k")
    peer.call(claim, "new")
    peer.start(hold_the_gil_then_send, 3)
    time.sleep(0.1)
    join(transport=route, peer_timeout=PATIENCE).send("new", torch.ones(1 << 22))  # first contact, meanwhile
    assert client.recv("k") == "still here" and peer.result().sum() == 1 << 22


def claim(client, key):
    client.irecv(key).cancel()
    client.members()


def test_what_arrived_comes_first_then_one_error_then_a_replacement(join, spawn, route):
    client, first = join(transport=route), spawn("actor")
    first.call("send", "k", 0)
    client.recv("k")
    first.call("send", "k", 1)
    first.call("send", "sync", None)
    client.recv("sync")
    first.kill()
    assert client.recv("k") == 1
    with pytest.raises(tl.PeerLost):
        client.recv("k")
    for key in ("k", "fresh"):
        with pytest.raises(tl.LinkTimeout):
            client.recv(key, timeout=0.1)
    spawn("actor").call("send", "k", 2)
    assert client.recv("k") == 2


def test_one_dead_sender_of_many_disturbs_nobody(join, spawn, route):
    client, dying, living = join(transport=route), spawn("dying"), join("living")
    dying.call("send", "k", 1)
    client.recv("k")
    living.send("k", 2)
    client.recv("k")
    dying.kill()
    eventually(lambda: len(peers(client)) == 1)
    with pytest.raises(tl.LinkTimeout):
        client.recv("k", timeout=0.1)
    living.close()
    with pytest.raises(tl.PeerLost, match=r"'dying' died.*'living' closed"):
        client.recv("k")


def test_every_thread_that_is_waiting_hears_of_a_death(server, join, spawn):
    client, peer = join(), spawn("peer")
    waiting = [in_background(client.recv, key) for key in "abc"]
    eventually(lambda: len(server._matcher.groups["default"].keys) == 3)
    peer.kill()
    assert all(isinstance(future.exception(), tl.PeerLost) for future in waiting)


def test_a_replaced_member_is_no_reason_to_fail(join, spawn):
    client = join()
    spawn("worker").kill()
    eventually(lambda: len(client.members()) == 1)
    spawn("worker")
    client.members()
    with pytest.raises(tl.LinkTimeout):
        client.recv("k", timeout=0.1)


def flood(client):
    for n in range(1000):
        client.send("k", torch.full((4 << 20,), n))


def test_a_kill_in_mid_transfer_gives_no_partial_value(join, spawn, route):
    client, peer = join(transport=route), spawn("peer", max_pending_bytes=1 << 27)
    peer.start(flood)
    with pytest.raises(tl.PeerLost):
        for n in range(1000):
            assert tuple(client.recv("k").aminmax()) == (n, n)
            if n == 2:
                peer.kill()


@pytest.mark.parametrize("next_call", ["send", "close"])
def test_unread_messages_of_a_dead_receiver_are_reported_once(join, spawn, route, next_call):
    client, peer = join(transport=route), spawn("learner")
    client.send("k", 0)
    peer.call("recv", "k")
    peer.call("send", "sync", None)
    client.recv("sync")
    client.send("k", 1)
    client.send("k", 2)
    peer.kill()
    eventually(lambda: not peers(client))
    with pytest.raises(tl.PeerLost, match="sent on 'k' may never have been read: 'learner'"):
        client.send("k", 3) if next_call == "send" else client.close()
    if next_call == "send":
        client.send("k", 4)
        assert spawn("learner").call("recv", "k") == 4


def send_and_differentiate(client):
    x = trainable()
    client.send("h", x).backward()
    return x.grad.tolist()


def test_a_restarted_sender_gets_no_gradient_of_its_predecessor(join, spawn, route):
    client, first = join(transport=route), spawn("learner")
    first.call("send", "h", trainable(), grad="manual")
    old = client.recv("h")
    first.kill()
    with pytest.raises(tl.PeerLost):
        client.recv("h")
    second = spawn("learner")
    second.start(send_and_differentiate)
    new = client.recv("h")
    with pytest.warns(tl.TensorlinkWarning, match="nowhere to go"):
        (old * 100).sum().backward()
    (new * 2).sum().backward()
    assert second.result() == [2, 2]


@pytest.mark.slow
@pytest.mark.both_paths
def test_a_thawed_peer_learns_of_the_break_and_rejoins(join, spawn, route):
    client, peer = join("main", transport=route, peer_timeout=PATIENCE), spawn("peer")
    peer.call("send", "k", 1)
    client.recv("k")
    client.send("back", 1)
    peer.call("recv", "back")
    peer.freeze()
    with pytest.raises(tl.PeerLost):
        client.recv("k")
    eventually(lambda: client.members() == ["main"])
    peer.thaw()
    with pytest.raises(tl.PeerLost):
        peer.call("recv", "back")
    peer.call("send", "k", 2)
    assert client.recv("k") == 2


@pytest.mark.filterwarnings("ignore:the value received")
def test_the_text_of_a_remote_exception_reaches_the_waiter(pair):
    a, b = pair

    def fail():
        with b:
            b.recv("h") @ torch.ones(5)  # the unwinding drops the value before the client closes

    token = a.send("h", trainable())
    failure = in_background(fail)
    with pytest.raises(tl.PeerLost, match="'b' failed with RuntimeError: inconsistent tensor size") as lost:
        token.backward()
    assert not lost.value.clean and failure.exception()


def fork_a_worker(client):
    if not (pid := os.fork()):
        time.sleep(60)
        os._exit(0)
    return pid


@pytest.mark.parametrize("dialler", ["client", "peer", "nobody"])
def test_a_forked_worker_does_not_hide_its_parents_death(join, spawn, route, dialler):
    client, peer = join(transport=route, peer_timeout=600), spawn("peer", peer_timeout=600)
    if dialler == "client":
        client.send("first", 1)
        peer.call("recv", "first")
    if dialler != "nobody":
        peer.call("send", "k", 1)
        client.recv("k")
    worker = peer.call(fork_a_worker)
    try:
        os.kill(peer.pid, 9)
        with pytest.raises(tl.PeerLost):
            client.recv("k")
    finally:
        os.kill(worker, 9)


@pytest.mark.slow
@pytest.mark.both_paths
def test_killed_workers_leave_nothing_behind(join, spawn, monkeypatch):
    names, name_of = set(), meeting._abstract_name  # other tests may be running, with sockets of their own
    monkeypatch.setattr(meeting, "_abstract_name", lambda nonce, rings: names.add(nonce.hex()) or name_of(nonce, rings))

    def litter():
        with open("/proc/self/maps") as maps, open("/proc/net/unix") as sockets:
            held = [line for line in maps if "memfd:tensorlink" in line]
            listed = names.intersection(re.findall(r"tensorlink-(\w+)", sockets.read()))
            return set(os.listdir("/dev/shm")), len(held), len(os.listdir("/dev/fd")), listed

    client = join(transport="shm")
    client.send("own", None)  # a first link starts ZeroMQ's threads, which stay
    client.recv("own")
    before = litter()
    for _ in range(20):
        worker = spawn("worker")
        worker.call("send", "k", torch.ones(1 << 18))
        assert client.recv("k").sum() == 1 << 18
        worker.kill()
        with pytest.raises(tl.PeerLost):
            client.recv("k")
    assert len(names) == 21
    eventually(lambda: litter()[0] <= before[0] and litter()[1] <= before[1] and litter()[2:] == before[2:])


def test_a_death_that_the_server_tells_late_is_not_reported_again(join, spawn):
    client, worker = join(), spawn("worker")
    worker.call("send", "k", 1)
    client.recv("k")
    dead = peers(client)[0].info.id
    worker.kill()
    with pytest.raises(tl.PeerLost):
        client.recv("k")
    for notice in ("replaced", "worker", b"a newcomer"), ("left", dead, "worker", "died"):
        client._member.call(client._member.on_notice, notice)
    with pytest.raises(tl.LinkTimeout):
        client.recv("k", timeout=0.1)


def test_abort_fails_the_present_members_and_spares_the_rest(pair, join):
    a, b = pair
    bystander, other_group = join("c"), join(group="other")
    token = b.send("h", trainable())
    kept = a.recv("h")
    waiting = [in_background(token.backward), in_background(bystander.barrier, "x", 9), in_background(b.recv, "k")]
    a.abort("bad\nbatch")
    for future in waiting:
        with pytest.raises(tl.Aborted, match=r"'a' aborted.*bad\\nbatch"):
            future.result()
    for call in (lambda: a.send("k", 1), lambda: b.recv("k"), b.members, kept.sum().backward):
        with pytest.raises(tl.Aborted):
            call()
    newcomer = join("new")
    newcomer.send("k", 1)
    assert newcomer.recv("k") == 1 and newcomer.members() == ["new"] and other_group.members()
    a.close()
    b.close()


def test_close_does_not_wait_for_a_receiver_that_died_before_the_send(join, spawn):
    client, peer = join(), spawn("peer")
    client.send("k", 0)
    peer.call("recv", "k")
    peer.call("send", "sync", None)
    client.recv("sync")
    peer.kill()
    eventually(lambda: not peers(client))
    client.send("k", 1)
    with pytest.raises(tl.PeerLost, match="'peer'"):
        client.close()


@pytest.mark.parametrize("grad", ["auto", "manual"])
def test_a_gradient_wait_names_a_receiver_that_left_before_the_send_once(pair, join, grad):
    a, b = pair
    a.send("h", 0)
    b.recv("h")
    b.close()
    token = a.send("h", trainable(), grad=grad)
    wait = token.backward if grad == "auto" else lambda: a.recv("h:grad")
    with pytest.raises(tl.PeerLost, match="'b' closed"):
        wait()
    waiting = in_background(wait)
    join().recv("h").sum().backward()
    assert waiting.exception() is None


def test_close_still_blames_a_dead_receiver_that_the_server_named_before_it_knew(join, spawn):
    client, peer = join(), spawn("peer")
    client.send("k", 0)
    peer.call("recv", "k")
    peer.call("send", "sync", None)
    client.recv("sync")
    (info,) = [each.info for each in peers(client)]
    peer.kill()
    eventually(lambda: not peers(client) and "peer" not in client.members())
    client.send("k", 1)
    for notice in [("route", "k", tuple(info)), ("left", info.id, info.name, "died")]:
        client._member.call(client._member.on_notice, notice)
    with pytest.raises(tl.PeerLost, match="'peer'"):
        client.close(timeout=5)
