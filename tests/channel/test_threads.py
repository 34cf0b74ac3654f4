"""Threads that share a client, and so its links and channels."""

import contextlib
import itertools
import sys
import time

import pytest

import tensorlink as tl

from ..support.helpers import eventually, in_background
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

THREADS, EACH = 4, 300


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_threads(function):
    return [future.result() for future in [in_background(function, thread) for thread in range(THREADS)]]


def numbers_of(thread):
    return list(range(thread * EACH, (thread + 1) * EACH))


def test_senders_on_one_key_each_keep_their_order(a, spawn, sends):
    remote, rounds = spawn("reader"), 0
    for _ in until(lambda: sends.count > 1000):
        remote.start(receive_numbers, "k", THREADS * EACH)
        on_threads(lambda thread: send_numbers(a, "k", numbers_of(thread)))
        assert sorted(remote.result(), key=lambda number: number // EACH) == list(range(THREADS * EACH))
        rounds += 1
    assert a.stats()["k"].messages == rounds * THREADS * EACH
    assert_settled(a)


def test_receivers_on_one_key_get_each_message_once_and_in_order(a, spawn):
    remote, rounds = spawn("sender", max_pending_bytes=20_000), 0
    be_patient(a)
    for _ in until(lambda: takes(a) > 200):
        remote.start(send_numbers, "k", range(THREADS * EACH))
        shares = on_threads(lambda _: receive_numbers(a, "k", EACH))
        remote.result()
        assert all(share == sorted(share) for share in shares)
        assert sorted(number for share in shares for number in share) == list(range(THREADS * EACH))
        rounds += 1
    assert a.stats()["k"].messages == rounds * THREADS * EACH
    remote.call(assert_settled)


def echo_on_threads(client):
    on_threads(lambda thread: echo(client, f"ping{thread}", f"pong{thread}"))


@pytest.mark.parametrize("peers", [1, pytest.param(THREADS, marks=pytest.mark.slow)])
def test_threads_on_keys_of_their_own_each_get_their_answers(a, spawn, sends, peers):
    def play(thread):
        for number in until(lambda: takes(a) > 200 and sends.count > 600):
            send_numbers(a, f"ping{thread}", range(number, number + 3), size=thread + 1)
            assert receive_numbers(a, f"pong{thread}", 3) == list(range(number, number + 3))

    if peers == 1:
        spawn("echo").start(echo_on_threads)
    else:
        for thread in range(THREADS):
            spawn(f"echo{thread}").start(echo, f"ping{thread}", f"pong{thread}")
    be_patient(a)
    on_threads(play)
    assert_settled(a)


def test_a_second_sender_keeps_its_order_beside_the_first(a, b, join):
    warm_up(a, b)
    senders = [a, join("second")]
    sending = [in_background(send_numbers, sender, "k", numbers_of(index)) for index, sender in enumerate(senders)]
    received = receive_numbers(b, "k", 2 * EACH)
    assert sorted(received, key=lambda number: number // EACH) == list(range(2 * EACH))
    assert [each.result() for each in sending] == [None, None]
    assert_settled(*senders)


def receive_until_the_end(client):
    numbers = []
    with contextlib.suppress(tl.PeerLost):
        while True:
            numbers.append(number_of(client.recv("k")))
    return numbers


def test_every_send_that_returns_during_a_close_is_delivered(a, spawn, sends):
    def send_until_closed():
        with pytest.raises(tl.TensorlinkError, match="closed"):
            for number in itertools.count():
                a.send("k", numbered(number))
                time.sleep(0)
        return number

    remote = spawn("reader")
    remote.start(receive_until_the_end)
    sending = in_background(send_until_closed)
    eventually(lambda: sends.count > 100)
    a.close()
    assert remote.result() == list(range(sending.result()))
