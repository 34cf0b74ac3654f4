"""Numbered tensors between clients, and the proof that the accelerator has carried them."""

import itertools
import time

import torch

from ..support.helpers import eventually
from ..support.insides import core, peers


class Sends:
    """Stands in for `accelerated.send`, and counts its successes."""

    def __init__(self, send):
        self._send = send
        self.count = 0

    def __call__(self, *arguments):
        has_sent = self._send(*arguments)
        self.count += has_sent
        return has_sent


def takes(client):
    return client._member._loop.gate.takes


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
    """Counts rounds. Which messages the accelerator gets depends on the threads' timing, so their number is open."""
    deadline = time.monotonic() + limit
    for number in itertools.count():
        if condition():
            return
        assert time.monotonic() < deadline, "the accelerator has carried too few messages"
        yield number


def warm_up(sender, receiver, key="k"):
    """Returns the number of messages that it took for the accelerator to be at work."""
    before, count = takes(receiver), 0
    for number in until(lambda: takes(receiver) > before + 2):
        sender.send(key, numbered(number))
        assert number_of(receiver.recv(key)) == number
        count += 1
    return count


def assert_settled(*clients):
    """Every message has had its receipt, and all credit has come back."""

    def is_settled(client):
        outboxes = core(client)._outboxes
        is_unread = any(box.unread or box.unread_bytes for box in outboxes.boxes.values())
        return not (outboxes.credit.total or is_unread or any(peer.unread or peer.receipts for peer in peers(client)))

    for client in clients:
        eventually(lambda client=client: client._member.call(is_settled, client))
