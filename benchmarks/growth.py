"""What ten times as much costs."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .bulk import acknowledged
from .pair import KIB, Pair, Step, all_equal, payload
from .report import Report

_MOST_FOR_TEN_TIMES = 12
_MESSAGES_FROM_EACH_SENDER = 20

# Makes the step for a count. A step that receives returns what it got, and what it should have got.
Build = Callable[[int, contextlib.ExitStack], Step]


def keys(pair: Pair, report: Report) -> None:
    """A message on each of 500 or 5,000 new keys, received in the opposite order"""

    def build(count: int, stack: contextlib.ExitStack) -> Step:
        client, batches = stack.enter_context(pair.client()), itertools.count()
        tensors = [payload(KIB, seed) for seed in range(count)]

        def send() -> None:
            batch = next(batches)
            for index, tensor in enumerate(tensors):
                client.send(f"{batch}/{index}", tensor)

        def receive() -> Any:
            batch = next(batches)
            return [client.recv(f"{batch}/{index}") for index in reversed(range(count))], tensors[::-1]

        return acknowledged(pair, client, send, receive)

    _compare(pair, report, "keys", pair.sized(500, 5), build)


def tensors(pair: Pair, report: Report) -> None:
    """A value of 1,000 or 10,000 tensors of 256 bytes"""

    def build(count: int, stack: contextlib.ExitStack) -> Step:
        client, value = stack.enter_context(pair.client()), [payload(256, seed) for seed in range(count)]
        return acknowledged(pair, client, lambda: client.send("value", value), lambda: (client.recv("value"), value))

    _compare(pair, report, "tensors in a value", pair.sized(1000, 10), build)


def senders(pair: Pair, report: Report) -> None:
    """20 messages on one key from each of 6 or 60 clients, which share a process"""

    def build(count: int, stack: contextlib.ExitStack) -> Step:
        group = pair.fresh_name()
        clients = [stack.enter_context(pair.join(group)) for _ in range(count if pair.first else 1)]
        stack.callback(pair.meet)
        values = [torch.full((KIB // 4,), float(index)) for index in range(count * _MESSAGES_FROM_EACH_SENDER)]

        def send() -> None:
            for client, value in zip(itertools.cycle(clients), values):
                client.send("inbox", value)

        return acknowledged(pair, clients[0], send, lambda: ([clients[0].recv("inbox") for _ in values], values))

    _compare(pair, report, "senders on a key", pair.sized(6, 1), build, ordered=False)


def _compare(pair: Pair, report: Report, what: str, count: int, build: Build, ordered: bool = True) -> None:
    def check(result: Any) -> bool:
        if pair.first:
            return True
        got, expected = result
        return all_equal(got if ordered else sorted(got, key=lambda tensor: float(tensor[0])), expected)

    few, many = f"{count:,} in", f"{10 * count:,} in"
    with contextlib.ExitStack() as stack:
        steps = {few: build(count, stack), many: build(10 * count, stack)}
        times = pair.race(steps, check)
    report.ratio(f"ten times the {what}", times, many, few, _MOST_FOR_TEN_TIMES)
