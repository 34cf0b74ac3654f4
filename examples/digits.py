"""Train a digit classifier that is split over two processes, and compare it with the unsplit one."""

import multiprocessing

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import tensorlink as tl

EPOCHS = 20


def setup():
    """The same data, order and initial weights in every process."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels)
    test, train = torch.randperm(len(x)).tensor_split([360])
    epochs = [[(x[i], y[i]) for i in train[torch.randperm(len(train))].split(32)] for _ in range(EPOCHS)]
    front = nn.Sequential(nn.Linear(64, 256), nn.ReLU())
    back = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
    return front, back, epochs, (x[test], y[test])


def train(module, epochs, loss_of, show=False):
    optimizer = torch.optim.Adam(module.parameters(), lr=2e-3)
    for number, batches in enumerate(epochs, 1):
        total = 0.0
        for x, y in batches:
            optimizer.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            optimizer.step()
            total += loss.item()
        if show:
            print(f"epoch {number:2}/{EPOCHS}  loss {total / len(batches):.4f}", flush=True)


def front_process(address):
    front, _, epochs, (test_x, _) = setup()
    with tl.GroupClient(address, name="front") as client:
        # send() returns a token that stands for the remote loss. Its backward waits for "h:grad".
        train(front, epochs, lambda x, y: client.send("h", front(x)))
        with torch.no_grad():
            client.send("h", front(test_x))
            client.send("weights", front.state_dict())


def main():
    front, back, epochs, (test_x, test_y) = setup()
    with tl.GroupServer() as server, tl.GroupClient(server.address, name="back") as client:
        process = multiprocessing.get_context("spawn").Process(target=front_process, args=(server.address,))
        process.start()
        # The backward pass through a received tensor sends "h:grad".
        train(back, epochs, lambda x, y: cross_entropy(back(client.recv("h")), y), show=True)
        with torch.no_grad():
            accuracy = (back(client.recv("h")).argmax(1) == test_y).float().mean()
        client.recv("weights", out=front.state_dict())
        stats = client.stats()
        process.join()

    unsplit = nn.Sequential(*setup()[:2])
    train(unsplit, epochs, lambda x, y: cross_entropy(unsplit(x), y))
    pairs = zip(nn.Sequential(front, back).parameters(), unsplit.parameters(), strict=True)
    print(f"test accuracy: {accuracy:.1%} of {len(test_x)} images")
    for what, key in [("activations", "h"), ("gradients", "h:grad")]:
        path = "on the accelerated path" if stats[key].accelerated else "without the accelerator"
        print(f"{what}: {stats[key].messages} messages over {stats[key].transport}, {path}")
    print(f"largest difference from the unsplit model's weights: {max((a - b).abs().max() for a, b in pairs):g}")


if __name__ == "__main__":
    main()
