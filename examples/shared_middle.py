"""Split learning with several clients: each keeps its data, its labels and both ends of its model.

One server holds the middle, which they train together. Activations and gradients can still reveal something of the
data: this is not encryption.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import tensorlink as tl

CLIENTS, STEPS = 2, 200


def train(number, address, images, labels):
    torch.manual_seed(number)
    torch.set_num_threads(1)
    x, labels = torch.tensor(images[number::CLIENTS] / 16).float(), torch.tensor(labels[number::CLIENTS])
    test, rows = torch.randperm(len(x)).tensor_split([200])
    with tl.GroupClient(address, name=f"client{number}") as client:
        middle = tl.RemoteModule("middle", client)
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), middle, nn.Linear(32, 10))
        optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)  # for the two ends
        for _ in range(STEPS):
            batch = rows[torch.randint(len(rows), (32,))]
            optimizer.zero_grad()
            cross_entropy(model(x[batch]), labels[batch]).backward()
            optimizer.step()
            middle.step()
        model.eval()  # turns the server's dropout off, for this client only
        with torch.no_grad():
            accuracy = (model(x[test]).argmax(1) == labels[test]).float().mean()
        print(f"{client.name}: test accuracy {accuracy:.1%}", flush=True)


def main():
    from sklearn.datasets import load_digits  # here, so that the clients need not import it

    torch.manual_seed(0)
    torch.set_num_threads(1)
    middle = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 32), nn.ReLU())
    optimizer = torch.optim.Adam(middle.parameters(), lr=2e-3)
    with (
        tl.GroupServer() as server,
        tl.GroupClient(server.address, name="server") as client,
        tl.serve("middle", client, middle, optimizer=optimizer),
    ):
        torch.multiprocessing.spawn(train, args=(server.address, *load_digits(return_X_y=True)), nprocs=CLIENTS)
    print(f"the middle took {optimizer.state[middle[0].bias]['step']:.0f} steps")


if __name__ == "__main__":
    main()
