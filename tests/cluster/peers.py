"""What the hosts do in the network tests: `peers.py SCENARIO SERVER NAME OTHER`."""

import sys

import torch

import tensorlink as tl


def swap(client, other):
    """Each side is the first to send on one key, so either may have to dial."""
    value = torch.arange(300_000.0)
    client.send(f"to {other}", value)
    assert torch.equal(client.recv(f"to {client.name}"), value)
    print("transport:", client.stats()[f"to {client.name}"].transport)


def partition(client, other):
    swap(client, other)
    client.barrier("linked", 2)
    print("linked")
    try:
        client.recv(f"to {client.name}")
    except tl.PeerLost as error:
        print(f"lost {error.peer}, clean: {error.clean}")
    input()
    client.barrier("healed", 2)
    swap(client, other)
    client.barrier("done", 2)


if __name__ == "__main__":
    scenario, server, name, other = sys.argv[1:]
    print("joining")
    with tl.GroupClient(server, name=name, timeout=60, peer_timeout=4 if scenario == "partition" else 15) as client:
        globals()[scenario](client, other)
