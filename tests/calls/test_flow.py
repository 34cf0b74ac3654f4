"""Back-pressure, time limits and handles."""

import random
import time

import pytest
import torch

import tensorlink as tl

from ..support.helpers import eventually, in_background
from ..support.insides import core

KIB = torch.zeros(256)


@pytest.fixture
def tight(join, transport):
    return join("a", transport=transport, max_pending_bytes=4096), join("b")


@pytest.mark.parametrize("matched", [False, True])
def test_a_send_blocks_only_above_the_limit_and_only_on_its_key(tight, matched):
    a, b = tight
    if matched:
        b.irecv("k").cancel()
    for _ in range(4):
        a.send("k", KIB, timeout=0)
    with pytest.raises(tl.LinkTimeout, match=r"'k' to be read.*max_pending_bytes"):
        a.send("k", "refused", timeout=0.1)
    a.send("other", 1)
    assert b.recv("other") == 1
    blocked = in_background(a.send, "k", "last")
    assert all(torch.equal(b.recv("k"), KIB) for _ in range(4))
    assert b.recv("k") == "last" and blocked.result() == 0


def test_the_padding_between_tensors_counts_against_the_limit(tight):
    a, _ = tight
    a.send("k", list(torch.zeros(100, 1)))  # 400 bytes, at 64-byte offsets
    assert not a.isend("k", None).done()


def test_a_sender_that_is_out_of_credit_does_not_wait_for_a_batch_of_acks(join, transport, monkeypatch):
    monkeypatch.setattr("tensorlink._runtime.member._ACK_INTERVAL", 1000)
    a, b = join(transport=transport, max_pending_bytes=0), join()
    sending = in_background(lambda: [a.send("k", n) for n in range(50)])
    assert [b.recv("k") for _ in range(50)] == list(range(50)) and sending.result()


def test_the_background_thread_takes_over_after_a_tight_loop(pair):
    a, b = pair
    idle = a.irecv("idle")
    for _ in range(5000):
        idle.done()
    a.send("new key", 1)  # it leaves only if somebody reads the server's answer
    assert b.recv("new key") == 1


def test_one_larger_message_goes_and_gradients_are_exempt(join, transport):
    a, b = join(transport=transport), join(max_pending_bytes=1)
    b.send("big", torch.ones(1 << 20), timeout=0)
    x = torch.ones(1 << 18, requires_grad=True)
    tokens = [a.send("h", x) for _ in range(3)]
    for _ in tokens:
        b.recv("h").sum().backward()
    a.backward(*tokens)
    assert x.grad.unique().tolist() == [3] and a.recv("big").sum() == 1 << 20


def test_isend_never_blocks_and_keeps_its_order(tight):
    a, b = tight
    handles = [a.isend("k", KIB + n) for n in range(10)]
    assert handles[0].done() and not handles[-1].done()
    with pytest.raises(tl.LinkTimeout):
        handles[-1].wait(0)
    assert handles[7].cancel()
    assert [b.recv("k")[0] for _ in range(9)] == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert handles[-1].wait() == 0 and not handles[0].cancel()
    with pytest.raises(tl.TensorlinkError, match="cancelled"):
        handles[7].wait()
    assert a.stats()["k"].messages == 9


def test_receive_handles_get_messages_in_the_order_of_posting(pair):
    a, b = pair
    first, cancelled, second = (b.irecv("k") for _ in range(3))
    b.irecv("k")  # dropped, so it gives up its place
    assert not first.done() and cancelled.cancel()
    with pytest.raises(tl.LinkTimeout, match="keeps its place"):
        first.wait(0.01)
    for n in range(3):
        a.send("k", n)
    assert b.recv("k") == 2
    eventually(first.done)
    assert (second.wait(), first.wait(), first.wait(), first.cancel()) == (1, 0, 0, False)


def test_cancelling_after_arrival_consumes_nothing(pair):
    a, b = pair
    handle = b.irecv("k", out=(out := torch.zeros(1)))
    a.send("k", torch.ones(1))
    eventually(handle.done)
    assert handle.cancel() and out == 0 and b.recv("k") == 1


def test_cancelling_wakes_a_thread_that_waits(join):
    handle = join().irecv("k")
    waiting = in_background(handle.wait)
    assert handle.cancel()
    assert "cancelled" in str(waiting.exception())


def test_a_first_poll_finds_what_was_sent_before(pair, monkeypatch):
    monkeypatch.setattr("tensorlink._core.mailboxes._MATCHING_SECONDS", 20)  # for a busy machine
    a, b = pair
    a.send("k", 1)
    a.members()
    assert b.recv("k", timeout=0) == 1
    with pytest.raises(tl.LinkTimeout):
        b.recv("k", timeout=0)


def test_a_timeout_races_a_send_1000_times(pair):
    a, b = pair
    rng, got, timeouts = random.Random(0), [], 0
    sending = in_background(lambda: [(time.sleep(rng.random() / 1000), a.send("k", n)) for n in range(1000)])
    while len(got) < 1000:
        try:
            got.append(b.recv("k", timeout=rng.random() / 2000))
        except tl.LinkTimeout:
            timeouts += 1
    assert got == list(range(1000)) and timeouts and sending.result()


def test_the_clients_timeout_is_the_default_of_every_wait(join):
    client = join(timeout=0.05, max_pending_bytes=0)
    token = client.send("h", torch.ones(1, requires_grad=True))
    waits = [token.backward, client.irecv("i").wait, lambda: client.recv("k"), lambda: client.send("h", 1)]
    for wait in [*waits, lambda: client.barrier("b", 2), client.close]:
        with pytest.raises(tl.LinkTimeout):
            wait()


def cpu_share_of_a_wait(client):
    began = time.process_time()
    with pytest.raises(tl.LinkTimeout):
        client.recv("k", timeout=5)
    return (time.process_time() - began) / 5


@pytest.mark.slow
def test_a_waiting_receive_sleeps(join, spawn):
    a, b = join(), spawn("b")
    a.send("k", 1)
    b.call("recv", "k")
    assert b.call(cpu_share_of_a_wait) < 0.02


def test_polls_stop_waiting_for_an_idle_senders_first_message(pair, join, monkeypatch):
    monkeypatch.setattr("tensorlink._core.mailboxes._MATCHING_SECONDS", 0.2)
    a, b = pair
    a.send("k", 1)
    b.recv("k")
    b.close()
    successor = join()
    with pytest.raises(tl.LinkTimeout):
        successor.recv("k", timeout=0)
    assert not core(successor).is_matching(successor.irecv("k")._operation, time.monotonic())
