import math
import threading

import pytest
import torch

import tensorlink as tl
from tensorlink._base.keys import RECENT_KEYS

from ..support.helpers import SLOW_IN_PROCESSES, eventually, in_background
from ..support.insides import core
from ..support.leaks import live_objects


@pytest.mark.parametrize(
    ("key", "error"),
    [
        ("", ValueError),
        ("k" * 1025, ValueError),
        ("tensorlink/x", ValueError),
        (":grad", ValueError),
        ("k:grad:grad", ValueError),
        (7, TypeError),
        (b"k", TypeError),
        (["k"], TypeError),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_keys(join, key, error):
    client = join()
    for call in (lambda: client.send(key, 1), lambda: client.recv(key), lambda: tl.RemoteRecv(key, client)):
        with pytest.raises(error):
            call()


@pytest.mark.parametrize("key", ["é" * 1024, "a\nb\0\ud800", "x:gradient"], ids=["long", "control", "suffix"])
def test_unusual_keys_carry_gradients_too(pair, key):
    a, b = pair
    x = torch.ones(2, requires_grad=True)
    token = a.send(key, x)
    b.send(key + ":grad", b.recv(key, grad="manual") * 3)
    token.backward()
    assert x.grad.tolist() == [3, 3]


def test_groups_never_meet(join):
    join(group="red").send("k", "red")
    join(group="blue").send("k", "blue")
    red, blue = join("r", group="red"), join("b", group="blue")
    assert (blue.recv("k"), red.recv("k")) == ("blue", "red")
    assert "b" not in red.members()


def test_many_senders_each_arrive_in_order(join, transport):
    receiver, senders = join(transport=transport), [join() for _ in range(6)]
    for who, sender in enumerate(senders):
        in_background(lambda who=who, sender=sender: [sender.send("k", (who, n)) for n in range(100)])
    got = [receiver.recv("k") for _ in range(600)]
    assert all([n for sender, n in got if sender == who] == list(range(100)) for who in range(6))


def test_many_threads_share_two_clients(pair):
    a, b = pair

    def ping(key):
        return [(a.send(key, torch.full((n * 500,), n)), a.recv(f"{key}/back").sum().item())[1] for n in range(40)]

    def pong(key):
        for _ in range(40):
            b.send(f"{key}/back", b.recv(key))

    pings = [in_background(ping, f"k{i}") for i in range(4)]
    for future in [in_background(pong, f"k{i}") for i in range(4)]:
        future.result()
    assert all(future.result() == [n * n * 500 for n in range(40)] for future in pings)


def test_threads_that_receive_on_one_key_get_each_message_once(pair):
    a, b = pair
    futures = [in_background(lambda: [b.recv("k") for _ in range(100)]) for _ in range(3)]
    for n in range(300):
        a.send("k", n)
    assert sorted(n for future in futures for n in future.result()) == list(range(300))


def test_a_second_receiver_conflicts_until_the_first_leaves(pair, join):
    a, b = pair
    c = join("c")
    a.send("k", 1)
    b.recv("k")
    with pytest.raises(tl.KeyConflict, match="'b' already receives on 'k'"):
        c.recv("k", timeout=0)
    b.close()
    a.send("k", 2)
    assert c.recv("k") == 2


@pytest.mark.slow
def test_per_step_keys_run_in_flat_memory(server, join):
    a, b = join(), join()
    x = torch.ones(1, requires_grad=True)

    def objects_after(steps):
        for step in steps:
            token = a.send(f"act/{step}", x)
            b.recv(f"act/{step}").backward()
            token.backward()
        eventually(lambda: len(server._matcher.groups["default"].keys) <= RECENT_KEYS)
        return live_objects()

    assert objects_after(range(1500)) + 1000 > objects_after(range(1500, 3000))
    assert "act/2999" in a.stats() and "act/0" not in a.stats()
    a.send("act/0", "again")
    assert b.recv("act/0") == "again"


def test_a_key_that_only_the_receiver_forgot_still_works(pair, join):
    a, b = pair
    a.send("old", 1)
    b.recv("old")
    for n in range(RECENT_KEYS + 200):
        b.irecv(f"other/{n}").cancel()
    assert "old" not in core(b)._mailboxes.boxes
    a.send("old", 2)
    assert b.recv("old") == 2


def receive_ahead(sender, receiver, key):
    waiting = receiver.irecv(key)
    receiver.members()  # so that the claim has been answered
    sender.send(key, 0)
    waiting.wait()


def announce(sender, receiver):
    """A receive on "step/1", once the sender has heard that its claim was granted."""
    receive_ahead(sender, receiver, "step/0")
    waiting, announced = receiver.irecv("step/1"), core(sender)._lookups._announced
    eventually(lambda: "step/1" in announced and announced["step/1"].granted)
    return waiting


def rally_on_new_keys(client):
    numbers = range(2 * RECENT_KEYS + 300)  # enough for both ends to forget some
    serves, got = client.name == "peer0", []
    for number in numbers:
        if number % 2 == serves:
            got.append(client.recv(f"step/{number}"))
        else:
            client.send(f"step/{number}", number)
    return got == list(numbers[serves::2])


@pytest.mark.slow
@pytest.mark.parametrize("run", SLOW_IN_PROCESSES, indirect=True)
def test_a_rally_with_a_new_key_for_every_message(run):
    assert run(rally_on_new_keys, rally_on_new_keys) == [True, True]


def test_an_announced_key_needs_no_lookup_and_the_server_still_learns_its_sender(server, pair, monkeypatch):
    a, b = pair
    waiting = announce(a, b)
    monkeypatch.setattr(core(a)._lookups, "ask", None)
    a.send("step/1", 1)
    assert waiting.wait() == 1
    eventually(lambda: server._matcher.groups["default"].keys["step/1"].senders)


def test_a_barrier_does_not_overtake_the_news_of_an_announced_keys_sender(server, pair, monkeypatch):
    monkeypatch.setattr("tensorlink._core.lookups._BATCH_SECONDS", 1000)
    a, b = pair
    waiting = announce(a, b)
    a.send("step/1", 1)
    a.barrier("sent", 1)
    assert server._matcher.groups["default"].keys["step/1"].senders and waiting.wait() == 1


def test_an_announced_key_that_has_another_sender_is_granted_too(pair, join, monkeypatch):
    monkeypatch.setattr("tensorlink._core.lookups._BATCH_SECONDS", 1000)
    (a, b), other = pair, join("other")
    other.send("step/1", "other")
    other.members()
    waiting = announce(a, b)
    a.send("step/1", "a")
    assert {waiting.wait(), b.recv("step/1")} == {"a", "other"}


def test_announcing_a_key_that_another_receiver_has_does_not_divert_it(pair, join):
    a, b = pair
    c = join("c")
    rightful = c.irecv("step/1")
    c.members()
    receive_ahead(a, b, "step/0")
    with pytest.raises(tl.KeyConflict):
        b.recv("step/1")
    eventually(lambda: "step/1" in core(a)._lookups._announced)
    a.send("step/1", 1)
    assert rightful.wait() == 1


def test_the_last_sender_hears_of_a_new_key_directly(server, pair):
    a, b = pair
    waiting = announce(a, b)
    server.close()
    a.send("step/1", 1)
    assert waiting.wait() == 1


def test_an_announced_key_of_a_receiver_that_left_goes_to_the_next(pair, join):
    a, b = pair
    announce(a, b).cancel()
    b.close()
    a.send("step/1", 1)
    assert join().recv("step/1") == 1


def test_busy_keys_are_never_forgotten(join, transport, monkeypatch):
    monkeypatch.setattr("tensorlink._core.recent.RECENT_KEYS", 32)
    a, b = join(transport=transport), join(transport=transport)
    for n in range(400):
        a.send(f"k/{n}", n)
    assert all(b.recv(f"k/{n}") == n for n in reversed(range(400)))


def test_a_barrier_holds_until_it_is_full_and_can_be_used_again(join):
    clients, passed = [join() for _ in range(3)], threading.Semaphore(0)
    for _ in range(3):
        early = [in_background(lambda c=c: (c.barrier("step", 3), passed.release())) for c in clients[:2]]
        assert not passed.acquire(timeout=0.05)
        clients[2].barrier("step", 3, timeout=math.inf)
        assert all(future.result() and passed.acquire() for future in early)


def test_a_barrier_that_timed_out_does_not_count(join):
    a, b = join(), join()
    for client in (a, b):
        with pytest.raises(tl.LinkTimeout, match=r"barrier 'x'.*1 of 2 have arrived"):
            client.barrier("x", 2, timeout=0.2)


def test_barrier_sizes_must_agree(server, join):
    a, b = join(), join()
    waiting = in_background(a.barrier, "x", 2)
    eventually(lambda: server._matcher.groups["default"].barriers)
    with pytest.raises(tl.MismatchError, match="size 3 here, but size 2"):
        b.barrier("x", 3)
    b.barrier("x", 2)
    waiting.result()
