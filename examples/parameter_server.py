"""A parameter server: one process holds the model and its optimizer, and trainers come and go.

Each trainer steps at its own pace. One is killed between its forward and backward passes, and nobody else notices.
"""

import multiprocessing
import os
import signal

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tensorlink as tl


def rings(count):
    """Points in the plane, each with the number of its ring."""
    labels = torch.randint(3, (count,))
    directions = nn.functional.normalize(torch.randn(count, 2))
    return directions * (labels + 0.5 + 0.15 * torch.randn(count))[:, None], labels


def trainer(address, number, steps, crashes=False):
    torch.manual_seed(number)
    torch.set_num_threads(1)
    with tl.GroupClient(address, name=f"trainer{number}") as client:
        model = tl.RemoteModule("model", client)
        for step in range(1, steps + 1):
            x, y = rings(64)
            loss = cross_entropy(model(x), y)
            if crashes and step == steps:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            model.step()  # applies this trainer's gradients, whatever the others are doing
        print(f"{client.name} leaves after {steps} steps, with a loss of {loss.item():.2f}", flush=True)


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorlink"])  # so that a trainer starts at once
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with tl.GroupServer() as server, tl.GroupClient(server.address, name="parameters") as client:

        def start(*arguments):
            process = context.Process(target=trainer, args=(server.address, *arguments))
            process.start()
            return process

        with tl.serve("model", client, model, optimizer=optimizer):
            steady, doomed = start(1, 200), start(2, 50, True)
            doomed.join()
            print("trainer2 has died; starting trainer3", flush=True)
            start(3, 100).join()
            steady.join()
    x, y = rings(1000)
    steps, accuracy = optimizer.state[model[0].bias]["step"], (model(x).argmax(1) == y).float().mean()
    print(f"accuracy after {steps:.0f} steps: {accuracy:.1%}")


if __name__ == "__main__":
    main()
