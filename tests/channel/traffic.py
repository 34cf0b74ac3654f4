"""Numbered tensors between clients, and the proof that they have gone without the lock."""

import itertools
import time

import torch

from tensorlink._core.sends import Outbox

from ..support.helpers import eventually
from ..support.insides import core, peers


class Sends:
    """Counts the messages of this process that leave without the lock."""

    count = 0

    def stand_in(self):
        """For `Outbox.try_send`."""

        def counted(box, value, reply):
            has_left = try_send(box, value, reply)
            self.count += has_left
            return has_left

        try_send = Outbox.try_send
        return counted


def takes(client):
    """Likewise, the frames that it has read."""
    return client._member.ledger.reads


def be_patient(client):
    """Have it spin on its wires, as it would not on one core or on a busy machine."""
    client._member._loop._spinner = None
    client._member.call(setattr, client._member.ledger, "patience", 0.005)


def numbered(number, size=16):
    return torch.full((size,), number, dtype=torch.int64)


def number_of(tensor):
    [number] = set(tensor.tolist())
    return number


def send_numbers(client, key, numbers, size=16):
    for number in numbers:
        client.send(key, numbered(number, size))


def receive_numbers(client, key, count):
    return [number_of(client.recv(key)) for _ in range(count)]


def echo(client, asked="ping", answered="pong"):
    """Returns each value, until one is None."""
    while (value := client.recv(asked)) is not None:
        client.send(answered, value)


def until(condition, limit=30):
    """Counts rounds. Which messages go without the lock depends on the threads' timing, so their number is open."""
    deadline = time.monotonic() + limit
    for number in itertools.count():
        if condition():
            return
        assert time.monotonic() < deadline, "too few messages have gone without the lock"
        yield number


def warm_up(sender, receiver, key="k"):
    """Returns the number of messages that it took for some to go without the lock."""
    before, count = takes(receiver), 0
    for number in until(lambda: takes(receiver) > before + 2):
        sender.send(key, numbered(number))
        assert number_of(receiver.recv(key)) == number
        count += 1
    return count


def assert_settled(*clients):
    """Every message has had its ack, and all credit has come back."""

    def is_settled(client):
        is_unread = any(box.unread or box.unread_bytes for box in core(client).outboxes.values())
        return not (client._member.ledger.total or is_unread or any(peer.unread or peer.acks for peer in peers(client)))

    for client in clients:
        eventually(lambda client=client: client._member.call(is_settled, client))
