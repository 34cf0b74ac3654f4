"""The examples in the reference pages, which take a client and a model for granted."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl

from ..support.helpers import eventually, in_background
from .pages import blocks, numbered

TRAINING_STEPS = blocks("docs/gradients.md", "python")
TRAINING_STEPS += [code for code in blocks("docs/migrating.md", "python") if "client." in code]


def example(page, text):
    (code,) = [code for code in blocks(page, "python") if text in code]
    return code


@numbered(blocks("docs/api.md", "python") + blocks("docs/values.md", "python"))
def test_an_example_of_the_api_passes_its_own_assertions(code, join):
    exec(code, {"torch": torch, "nn": nn, "tl": tl, "client": join(), "front": nn.ReLU(), "head": nn.ReLU()})


@numbered(blocks("docs/workers.md", "python"))
def test_an_example_of_one_to_many_passes_its_own_assertions(code, join, server):
    clients = {name: join(name) for name in ("trainer", "worker", "other")}
    exec(code, {"torch": torch, "nn": nn, "tl": tl, "address": server.address, **clients})


@numbered(TRAINING_STEPS)
def test_a_split_step_gives_the_unsplit_gradients(code, join):
    torch.manual_seed(0)
    model, x, y = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.randn(2, 4), torch.randn(2, 4)
    unsplit = copy.deepcopy(model)
    mse_loss(unsplit(x), y).backward()
    names = {"front": model[0], "middle": model[1], "head": model[2], "back": model[1:], "x": x, "y": y}
    names |= {"loss_fn": mse_loss, "optimizer": torch.optim.SGD([torch.zeros(1)])}
    for side in [in_background(exec, half, names | {"client": join()}) for half in code.split("\n\n")]:
        side.result()
    for got, expected in zip(model.parameters(), unsplit.parameters(), strict=True):
        assert torch.equal(got.grad, expected.grad)


def test_the_long_lived_receiver_outlives_a_crash_and_ends_with_a_close(join):
    events = []
    names = {"tl": tl, "client": join(), "process": events.append, "print": events.append}
    receiver = in_background(exec, example("docs/failures.md", "lost.clean"), names)
    with pytest.raises(ZeroDivisionError), join("first") as first:
        first.send("jobs", 1)
        eventually(lambda: events)
        raise ZeroDivisionError
    eventually(lambda: len(events) == 2)
    with join("second") as second:
        second.send("jobs", 2)
    receiver.result()
    assert events == [1, "first is lost; waiting for a replacement", 2]


def test_the_signal_handler_sends(join):
    client, previous = join(), signal.getsignal(signal.SIGTERM)
    try:
        exec(example("docs/failures.md", "SIGTERM"), {"client": client})
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert client.recv("status") == "preempted"
