"""What the hosts do in `test_networks.py`.

A role waits in `input()` wherever the test does something to the network.
"""

import itertools
import select
import sys
import time

import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline import Stage

MARK = b"plain for all to see"


def is_told_to_proceed():
    return bool(select.select([sys.stdin], [], [], 0)[0]) and input() == ""


def stage(client):
    """Trains until the first stage is told to stop. After that, it trains as long again from the same start."""
    index = int(client.name)

    def train(name, goes_on):
        torch.manual_seed(index)
        part = nn.Sequential(nn.Linear(*[(8, 4096), (4096, 8)][index]), nn.Dropout(0.1))
        ours = Stage(part, client, index, 2, loss_fn=nn.functional.mse_loss, name=name, seed=0)
        optimizer, data = torch.optim.SGD(part.parameters(), lr=1e-3), torch.Generator().manual_seed(0)
        for step in itertools.count():
            if not ours.broadcast(index == 0 and goes_on(step), source=0):
                return step, list(part.parameters())
            x = torch.randn(100, 8, generator=data).split([1, 19, 80])  # whose activations are of 16 KiB to 1.25 MiB
            ours.step(x, x) if index == 0 else ours.step()
            optimizer.step()
            optimizer.zero_grad()
            print("training")

    steps, disturbed = train("disturbed", lambda _: not is_told_to_proceed())
    _, undisturbed = train("undisturbed", lambda step: step < steps)
    assert all(each.isfinite().all() for each in disturbed)
    assert all(map(torch.equal, disturbed, undisturbed))
    print(f"the same weights after {steps} steps, by", *{each.transport for each in client.stats().values()})


def source(client):
    for number in itertools.count():
        if is_told_to_proceed():
            break
        client.send("k", torch.full((1000,), number))
        time.sleep(0.02)
    print(f"sent {number} in all")


def sink(client):
    """Prints when each message came, by the clock that all the hosts share."""
    for number in itertools.count():
        try:
            assert torch.equal(client.recv("k"), torch.full((1000,), number))
        except tl.PeerLost as error:
            print(f"received {number} in all, clean: {error.clean}")
            return
        print("came at", time.monotonic())


def owner(client):
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    with tl.serve("model", client, model, optimizer=torch.optim.SGD(model.parameters(), lr=1)):
        client.barrier("done", 2)
    print("weights:", model.weight.tolist())


def caller(client):
    remote = tl.RemoteModule("model", client)
    remote(torch.tensor([1.0, 2.0])).sum().backward()
    print("about to step")
    input()
    remote.step()
    client.barrier("done", 2)


def worker(client):
    job = client.irecv("jobs")
    client.barrier("claimed", 2)
    client.send("results", job.wait() + 1)
    print("working")
    input()
    client.barrier("again", 2)
    client.send("results", client.recv("jobs") + 1)


def volunteer(client):
    client.send("results", 0)
    client.send("results", client.recv("jobs") + 1)
    input()


def boss(client):
    client.barrier("claimed", 2)
    client.send("jobs", 1)
    assert client.recv("results") == 2
    client.barrier("again", 2)  # the server's news of a death would end this wait
    client.send("jobs", 2)
    assert client.recv("results") == 3


def recruiter(client):
    assert client.recv("results") == 0
    client.send("jobs", 1)
    assert client.recv("results") == 2
    print("done")
    try:
        client.recv("results")
    except tl.PeerLost as error:
        print("lost", error.peer)


def publisher(client):
    for number in range(4):
        client.publish("weights", torch.full((500_000,), number))
        client.barrier("published", 3)
        client.barrier("read", 3)


def reader(client):
    """Counts the times that it has asked the server to introduce it to the reader before it."""
    server, told = client._member._server, []
    send = server.send
    server.send = lambda message: (told.append(message[0]), send(message))
    for number in range(4):
        client.barrier("published", 3)
        assert torch.equal(client.latest("weights"), torch.full((500_000,), number))
        client.barrier("read", 3)
    print("meetings:", told.count("meet"))


def talker(client):
    """Sends the mark in a small tensor and in a large one."""
    for count in 1, 60_000:
        client.send("k", torch.frombuffer(bytearray(MARK * count), dtype=torch.uint8))


def listener(client):
    for count in 1, 60_000:
        assert client.recv("k").numpy().tobytes() == MARK * count
