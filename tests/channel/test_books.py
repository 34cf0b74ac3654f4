"""Counts, credit and acks are exact, whether or not a message takes the lock."""

import itertools

import pytest

import tensorlink as tl
from tensorlink._channel import MAX_ACKS
from tensorlink._core.sends import Outbox

from ..support.helpers import eventually, in_background
from ..support.insides import peers
from .traffic import (
    assert_settled,
    be_patient,
    echo,
    number_of,
    numbered,
    receive_numbers,
    send_numbers,
    takes,
    until,
    warm_up,
)

BYTES = numbered(0).nbytes


def test_stats_are_exact_at_any_moment(a, b, sends, route):
    total = warm_up(a, b)
    for number in until(lambda: takes(b) > 1000 and sends.count > 1000):
        send_numbers(a, "k", range(count := 1 + number * 7 % 300))
        assert receive_numbers(b, "k", count) == list(range(count))
        total += count
        for stats in (a.stats()["k"], b.stats()["k"]):
            assert (stats.transport, stats.messages) == (route, total)
            assert stats.bytes == stats.wire_bytes == total * BYTES


def test_acks_come_back_with_replies(a, spawn, sends):
    remote = spawn("echo")
    be_patient(a)
    remote.call(be_patient)
    remote.start(echo)
    for number in until(lambda: takes(a) > 2 * MAX_ACKS and sends.count > 2 * MAX_ACKS):
        a.send("ping", numbered(number))
        assert number_of(a.recv("pong")) == number
    assert_settled(a)
    a.send("ping", None)
    remote.result()
    remote.call(assert_settled)
    assert remote.call(takes) > 0


def test_acks_come_back_though_the_receiver_makes_no_further_call(a, b):
    for _ in range(5):
        warm_up(a, b)
        assert_settled(a)


def fill(client, keys):
    """How many messages go before one would have to wait."""
    for count, key in enumerate(itertools.cycle(keys)):
        try:
            client.send(key, numbered(count), timeout=0)
        except tl.LinkTimeout:
            return count


@pytest.mark.parametrize("keys", [["k"], ["k", "l", "m"]], ids=["one key", "three keys"])
@pytest.mark.parametrize("limit", ["max_pending_bytes", "max_total_pending_bytes"])
@pytest.mark.parametrize("allowed", [5_000, 120_000])  # for less than one frame of acks, and for more
def test_a_sender_gets_as_much_credit_as_with_the_lock(join, b, sends, monkeypatch, limit, allowed, keys):
    def count():
        for key in keys:
            warm_up(a, b, key)
        assert_settled(a)
        sent = fill(a, keys)
        assert [number_of(b.recv(keys[number % len(keys)])) for number in range(sent)] == list(range(sent))
        return sent

    a = join("a", **{limit: allowed})
    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "try_send", lambda *_: False)
        expected = count()
    for _ in until(lambda: sends.count > expected):
        assert count() == expected


def test_a_sender_with_little_credit_is_never_left_waiting(join, spawn, sends):
    a, remote = join("a", max_pending_bytes=10_000), spawn("reader")
    for _ in until(lambda: sends.count > 500 and remote.call(takes) > 100):
        remote.start(receive_numbers, "k", 500)
        send_numbers(a, "k", range(500))
        assert remote.result() == list(range(500))


@pytest.mark.parametrize("route", ["shm"])
@pytest.mark.parametrize("size", [16, 5000])
def test_a_full_ring_neither_blocks_nor_reorders(a, spawn, sends, size):
    remote, count = spawn("reader"), (600 << 10) // (8 * size)
    a.send("k", numbered(0))
    remote.call("recv", "k")
    for _ in range(2):  # the second time shows that the lock is spared again
        remote.freeze()
        before = sends.count
        send_numbers(a, "k", range(count), size)
        assert 0 < sends.count - before < count / 2
        remote.thaw()
        remote.start(receive_numbers, "k", 2 * count)
        send_numbers(a, "k", range(count, 2 * count), size)  # while the backlog drains
        assert remote.result() == list(range(2 * count))
        assert_settled(a)


@pytest.mark.parametrize("count", [10, 2000], ids=["in the ring", "beyond it"])
def test_close_waits_until_the_receiver_holds_everything(a, spawn, sends, count):
    remote = spawn("reader")
    a.send("k", numbered(0))
    remote.call("recv", "k")
    remote.freeze()
    send_numbers(a, "k", range(count))
    assert sends.count > 0
    closing = in_background(a.close)
    with pytest.raises(TimeoutError):
        closing.result(0.1)
    remote.thaw()
    closing.result()
    assert remote.call(receive_numbers, "k", count) == list(range(count))
    with pytest.raises(tl.PeerLost) as caught:
        remote.call("recv", "k")
    assert caught.value.clean


def test_a_receiver_that_closes_after_the_last_message_has_lost_none(a, b):
    warm_up(a, b)
    b.close()
    eventually(lambda: not peers(a))
    a.close()


@pytest.mark.parametrize("route", ["shm"])  # over a network, they might still be on their way
def test_a_receiver_that_closes_early_counts_what_it_has_left(a, b):
    warm_up(a, b)
    send_numbers(a, "k", range(5))
    assert receive_numbers(b, "k", 2) == [0, 1]
    with pytest.warns(tl.TensorlinkWarning, match="unread messages: 3 on 'k'"):
        b.close()
    eventually(lambda: not peers(a))
    with pytest.raises(tl.PeerLost, match=r"3 message\(s\) sent on 'k'"):
        a.send("k", numbered(0))


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_no_message_moves_after_the_end(a, b, ending):
    warm_up(a, b)
    warm_up(b, a, "back")
    if ending == "close":
        a.close()
    else:
        a.abort("enough")
    for call in (lambda: a.send("k", numbered(0)), lambda: a.recv("back")):
        with pytest.raises(tl.TensorlinkError, match="is closed" if ending == "close" else "enough"):
            call()
