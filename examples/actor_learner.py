"""A learner publishes its weights and hands out prompts. Actors take them, play, and send trajectories back.

Halfway through, one actor is killed and replaced, while the others carry on. Its prompt goes to one of them.
"""

import collections
import contextlib
import multiprocessing
import os
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.functional import mse_loss

import tensorlink as tl

ACTORS, CHOICES, GAMES, ROUNDS, EXPLORATION = 3, 4, 64, 100, 0.1
PROMPTS_AHEAD = 2 * ACTORS


@dataclass
class Trajectory:
    actor: int  # its process id
    shown: torch.Tensor
    choice: torch.Tensor
    reward: torch.Tensor


def make_policy():
    """Estimates the reward of each choice."""
    return nn.Sequential(nn.Linear(CHOICES, 32), nn.ReLU(), nn.Linear(32, CHOICES))


@torch.no_grad()
def play(policy, shown):
    """The game shows some numbers, and pays 1 for pointing at the largest."""
    choice = torch.where(torch.rand(GAMES) < EXPLORATION, torch.randint(CHOICES, (GAMES,)), policy(shown).argmax(1))
    return Trajectory(os.getpid(), shown, choice, (choice == shown.argmax(1)).float())


def actor(address, name):
    torch.set_num_threads(1)
    policy = make_policy()
    with tl.GroupClient(address, name=name, elastic=True) as client, contextlib.suppress(tl.Aborted):
        client.latest("weights", out=policy.state_dict())
        while True:
            prompt = client.recv("prompts", shared=True, ack=True)
            with contextlib.suppress(tl.LinkTimeout):  # there are no newer weights
                client.latest("weights", out=policy.state_dict(), timeout=0)
            client.send("trajectories", play(policy, prompt))
            client.ack("prompts")


def send_prompt(client):
    client.send("prompts", torch.randn(GAMES, CHOICES))


def learn(client, policy, optimizer, actors):
    """Train until each of the actors has played ROUNDS more rounds."""
    rewards = collections.defaultdict(list)
    while any(len(rewards[process.pid]) < ROUNDS for process in actors.values()):
        if not all(process.is_alive() for process in actors.values()):
            raise SystemExit("an actor has ended by itself")
        trajectory = client.recv("trajectories")
        send_prompt(client)
        optimizer.zero_grad()
        mse_loss(policy(trajectory.shown)[torch.arange(GAMES), trajectory.choice], trajectory.reward).backward()
        optimizer.step()
        client.publish("weights", policy.state_dict())
        rewards[trajectory.actor].append(trajectory.reward.mean())
    for name, process in actors.items():
        played = rewards[process.pid]
        print(f"{name} (pid {process.pid}): {len(played)} rounds, now wins {torch.stack(played[-20:]).mean():.0%}")


def start_actor(address, name):
    process = multiprocessing.get_context("spawn").Process(target=actor, args=(address, name), daemon=True)
    process.start()
    return process


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    with tl.GroupServer() as server, tl.GroupClient(server.address, name="learner", elastic=True) as client:
        client.publish("weights", policy.state_dict())
        for _ in range(PROMPTS_AHEAD):
            send_prompt(client)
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
