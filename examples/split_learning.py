"""Split learning: two parties hold different columns of one table, and a third holds the labels.

Only embeddings and their gradients travel. They can still reveal something of the data: this is not encryption.
"""

import multiprocessing

import torch
from sklearn.datasets import load_breast_cancer
from torch import nn
from torch.nn.functional import cross_entropy

import tensorlink as tl

COLUMNS = {"clinic": slice(0, 15), "laboratory": slice(15, 30)}
EPOCHS, EMBEDDING = 15, 4


def agreed_rows():
    """The parties agree on which rows make up each training batch, and which are held out."""
    generator = torch.Generator().manual_seed(0)
    test, train = torch.randperm(569, generator=generator).tensor_split([114])
    epochs = (train[torch.randperm(len(train), generator=generator)] for _ in range(EPOCHS))
    return [rows for epoch in epochs for rows in epoch.split(32)], test


def feature_holder(address, name):
    torch.manual_seed(COLUMNS[name].start)
    torch.set_num_threads(1)
    batches, test = agreed_rows()
    x = torch.tensor(load_breast_cancer().data[:, COLUMNS[name]], dtype=torch.float32)
    train = x[torch.cat(batches).unique()]
    x = (x - train.mean(0)) / train.std(0)
    encoder = nn.Sequential(nn.Linear(x.shape[1], 16), nn.ReLU(), nn.Linear(16, EMBEDDING))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=3e-3)
    with tl.GroupClient(address, name=name) as client:
        for rows in batches:
            optimizer.zero_grad()
            client.send(name, encoder(x[rows])).backward()  # waits for the label holder's gradient
            optimizer.step()
        with torch.no_grad():
            client.send(name, encoder(x[test]))


def label_holder(client):
    torch.manual_seed(1)
    torch.set_num_threads(1)
    batches, test = agreed_rows()
    y = torch.tensor(load_breast_cancer().target)
    head = nn.Linear(EMBEDDING * len(COLUMNS), 2)
    optimizer = torch.optim.Adam(head.parameters(), lr=3e-3)

    def predict():
        return head(torch.cat([client.recv(name) for name in COLUMNS], dim=1))

    for rows in batches:
        optimizer.zero_grad()
        cross_entropy(predict(), y[rows]).backward()  # answers both feature holders
        optimizer.step()
    with torch.no_grad():
        print(f"test accuracy: {(predict().argmax(1) == y[test]).float().mean():.1%} of {len(test)} patients")
    for name in COLUMNS:
        print(f"gradients returned to the {name}: {client.stats()[name + ':grad'].messages} of {len(batches)}")


def main():
    with tl.GroupServer() as server, tl.GroupClient(server.address, name="registry") as client:
        spawn = multiprocessing.get_context("spawn").Process
        holders = [spawn(target=feature_holder, args=(server.address, name), daemon=True) for name in COLUMNS]
        for process in holders:
            process.start()
        label_holder(client)
        for process in holders:
            process.join()


if __name__ == "__main__":
    main()
