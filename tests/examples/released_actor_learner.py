"""Actors play a game and send their experience to one key. A learner answers each with fresh weights.

Halfway through, one actor is killed and replaced, while the others carry on.
"""

import collections
import contextlib
import multiprocessing
import os

import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl

ACTORS, CHOICES, GAMES, ROUNDS, EXPLORATION = 3, 4, 64, 100, 0.1


def make_policy():
    """Estimates the reward of each choice."""
    return nn.Sequential(nn.Linear(CHOICES, 32), nn.ReLU(), nn.Linear(32, CHOICES))


def play(policy):
    """The game shows some numbers, and pays 1 for pointing at the largest."""
    shown = torch.randn(GAMES, CHOICES)
    choice = torch.where(torch.rand(GAMES) < EXPLORATION, torch.randint(CHOICES, (GAMES,)), policy(shown).argmax(1))
    return shown, choice, (choice == shown.argmax(1)).float()


@torch.no_grad()
def actor(address, name):
    torch.set_num_threads(1)
    policy = make_policy()
    with tl.GroupClient(address, name=name) as client, contextlib.suppress(tl.Aborted):
        while True:
            client.send("experience", {"name": name, "pid": os.getpid(), "games": play(policy)})
            client.recv(f"weights/{name}", out=policy.state_dict())


def learn(client, policy, optimizer, actors):
    """Train until each of the actors has played ROUNDS more rounds."""
    rounds, rewards = collections.Counter(), {}
    while any(rounds[process.pid] < ROUNDS for process in actors.values()):
        if not all(process.is_alive() for process in actors.values()):
            raise SystemExit("an actor has ended by itself")
        message = client.recv("experience")
        shown, choice, reward = message["games"]
        optimizer.zero_grad()
        mse_loss(policy(shown)[torch.arange(GAMES), choice], reward).backward()
        optimizer.step()
        key = f"weights/{message['name']}"
        try:
            client.send(key, policy.state_dict())
        except tl.PeerLost:  # news that an actor died with weights unread; the next send goes to its replacement
            client.send(key, policy.state_dict())
        rounds[message["pid"]] += 1
        rewards.setdefault(message["pid"], collections.deque(maxlen=20)).append(reward.mean().item())
    for name, process in actors.items():
        recent = rewards[process.pid]
        print(f"{name} (pid {process.pid}): {rounds[process.pid]} rounds, now wins {sum(recent) / len(recent):.0%}")


def start_actor(address, name):
    process = multiprocessing.get_context("spawn").Process(target=actor, args=(address, name), daemon=True)
    process.start()
    return process


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    with tl.GroupServer() as server, tl.GroupClient(server.address, name="learner") as client:
        actors = {f"actor{i}": start_actor(server.address, f"actor{i}") for i in range(ACTORS)}
        learn(client, policy, optimizer, actors)

        print("killing actor0, and starting another in its place")
        actors["actor0"].kill()
        actors["actor0"].join()
        actors["actor0"] = start_actor(server.address, "actor0")
        learn(client, policy, optimizer, actors)

        client.abort("training is over")
        for process in actors.values():
            process.join()


if __name__ == "__main__":
    main()
