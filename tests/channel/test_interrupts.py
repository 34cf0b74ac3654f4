"""Signals and fork. Calls without the lock do not hold signals back, and must keep the same promises."""

import contextlib
import itertools
import os
import random
import signal
import warnings

import pytest

import tensorlink as tl
from tensorlink import _channel
from tensorlink._core.mailboxes import Mailbox
from tensorlink._core.sends import Outbox
from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.sockets import Dial, Port, new_context

from ..support.helpers import eventually
from ..support.insides import core
from ..support.leaks import census
from .traffic import (
    Sends,
    assert_settled,
    be_patient,
    echo,
    number_of,
    numbered,
    receive_numbers,
    takes,
    until,
    warm_up,
)

HANDLERS = {"Ctrl-C": KeyboardInterrupt, "a handler's error": ZeroDivisionError}


class Alarms:
    """Raises from a signal handler, at random moments while `is_armed`. It needs a process of its own."""

    def __init__(self, error):
        self.is_armed = False
        self.count = 0
        self._error = error

    def __enter__(self):
        signal.signal(signal.SIGALRM, self._on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 100e-6, 173e-6)
        return self

    def __exit__(self, *_):
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_alarm(self, *_):
        if self.is_armed:
            self.is_armed = False
            self.count += 1
            raise self._error


def play_under_alarms(client, error):
    """Returns the numbers whose sends returned, and those that came back."""
    be_patient(client)
    sends = Sends()
    Outbox.try_send = sends.stand_in()
    sent, received, numbers = [], [], itertools.count()

    def send():
        with contextlib.suppress(error):
            tensor = numbered(number := next(numbers))
            alarms.is_armed = True
            client.send("ping", tensor)
            alarms.is_armed = False
            sent.append(number)

    def receive():
        with contextlib.suppress(error):
            alarms.is_armed = is_wanted()
            tensor = client.recv("pong")
            alarms.is_armed = False
            received.append(number_of(tensor))

    def is_wanted():
        return random.random() < 0.8  # a wait may always be longer than the time between two alarms

    with Alarms(error) as alarms:
        for turn in until(lambda: alarms.count > 1000 and takes(client) > 1000 and sends.count > 1000):
            for _ in range(1 + turn % 20):
                send()
            while sent[-1:] > received[-1:]:
                receive()
    client.send("ping", numbered(last := next(numbers)))
    while (number := number_of(client.recv("pong"))) != last:
        received.append(number)
    assert client.stats()["pong"].messages == client.stats()["ping"].messages == len(received) + 1
    return sent, received


@pytest.mark.parametrize("handler", HANDLERS)
def test_a_handler_that_raises_in_a_tight_loop_loses_and_duplicates_nothing(spawn, handler):
    player, other = spawn("player"), spawn("echo")
    other.start(echo)
    sent, received = player.call(play_under_alarms, HANDLERS[handler])
    assert received == sorted(set(received))
    assert set(sent) <= set(received)
    player.call(assert_settled)


def play_beside_a_handler_that_sends(client):
    """Returns the number of the handler's messages."""

    def send_one(*_):
        client.send("handler", numbered(next(numbers)))
        if not is_over:
            signal.setitimer(signal.ITIMER_REAL, 200e-6)

    numbers, is_over = itertools.count(), False
    be_patient(client)
    signal.signal(signal.SIGALRM, send_one)
    send_one()
    for number in until(lambda: takes(client) > 1000):
        client.send("ping", numbered(number))
        assert number_of(client.recv("pong")) == number
    is_over = True
    signal.setitimer(signal.ITIMER_REAL, 0)
    client.send("ping", None)
    return next(numbers)


def test_a_handler_may_send_in_the_middle_of_a_tight_loop(a, spawn):
    player = spawn("player")
    player.start(play_beside_a_handler_that_sends)
    echo(a)
    count = player.result()
    assert count > 1
    assert receive_numbers(a, "handler", count) == list(range(count))


def test_a_value_that_is_interrupted_on_its_way_out_goes_back_to_the_front(a, b, monkeypatch, route):
    def take_and_raise(*arguments):
        if take(*arguments):
            raise KeyboardInterrupt
        return False

    take, total, interruptions = Mailbox.try_take, 0, []
    for _ in until(lambda: len(interruptions) >= 20):
        total += warm_up(a, b) + 3
        for number in range(3):
            a.send("k", numbered(number))
        if route == "zmq":  # only what has been read can be taken without the lock
            eventually(lambda: core(b).mailboxes["k"].messages)
        with monkeypatch.context() as patch:
            patch.setattr(Mailbox, "try_take", take_and_raise)
            try:
                first = [number_of(b.recv("k"))]
            except KeyboardInterrupt:
                interruptions.append(total)
                first = []
        assert first + receive_numbers(b, "k", 3 - len(first)) == [0, 1, 2]
        assert b.stats()["k"].messages == total
    assert_settled(a, b)


def fork_between_messages(client):
    """Each child inherits open channels, and a ring with a message in it."""
    warnings.simplefilter("ignore", DeprecationWarning)
    be_patient(client)
    for _ in range(5):
        before = takes(client)
        for number in until(lambda before=before: takes(client) > before + 20):
            client.send("ping", numbered(number))
            assert number_of(client.recv("pong")) == number
        client.send("ping", numbered(77))
        if not (pid := os.fork()):
            os._exit(0 if is_refused(client.send, "ping", numbered(-1)) and is_refused(client.recv, "pong") else 1)
        assert os.waitpid(pid, 0)[1] == 0
        assert number_of(client.recv("pong")) == 77
    client.send("ping", None)


def is_refused(call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        return isinstance(error, tl.TensorlinkError) and "forked" in str(error)
    return False


def test_a_forked_child_cannot_use_its_parents_channels(a, spawn):
    parent = spawn("parent")
    parent.start(fork_between_messages)
    echo(a)
    parent.result()
    assert_settled(a)


def dial_under_a_profiler(_client):
    """Returns how often a socket that nobody writes to was said to have input."""
    context, port = new_context(), Port(Address("127.0.0.1", 0))
    with Alarms(None):
        for _ in range(300):
            Dial(context, port.address, {}).close()
        dial = Dial(context, port.address, {})
        direct = _channel.native.Socket(dial.socket.underlying, dial.data_fd, int)
        return sum(direct.readable() for _ in range(50_000))


def test_a_signal_neither_fails_a_dial_nor_passes_for_input(spawn):
    assert spawn("dialler").call(dial_under_a_profiler) == 0


def end_contexts_under_a_profiler(_client):
    before = census()
    with Alarms(None):
        for _ in range(30):
            new_context().term()
    return {each for each in census() - before if each.startswith("descriptor")}


def test_nor_does_it_keep_a_context_from_ending(spawn):
    assert not spawn("closer").call(end_contexts_under_a_profiler)
