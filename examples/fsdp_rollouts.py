"""A trainer that is sharded with FSDP2 publishes its weights, and rollout workers play with the newest.

No rank gathers the model, and only the elements that have changed travel. The workers take acknowledged jobs, so none
is lost when one of them is killed and replaced, as happens twice on the way. Run it with:

    torchrun --standalone --nproc-per-node=2 examples/fsdp_rollouts.py
"""

import contextlib
import multiprocessing
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

import tensorlink as tl

WORKERS, CHOICES, GAMES, STEPS, EXPLORATION = 2, 4, 64, 60, 0.1
KILLED_AT = {20: 0, 40: 1}  # the step, and the worker


def make_policy():
    """Estimates the reward of each choice."""
    return nn.Sequential(nn.Linear(CHOICES, 128), nn.ReLU(), nn.Linear(128, CHOICES))


@torch.no_grad()
def play(policy, shown):
    """The game shows some numbers, and pays 1 for pointing at the largest."""
    best = policy(shown.bfloat16()).argmax(1)
    choice = torch.where(torch.rand(GAMES) < EXPLORATION, torch.randint(CHOICES, (GAMES,)), best)
    return choice, (choice == shown.argmax(1)).float()


def work(address, name):
    torch.seed()
    policy = make_policy().bfloat16()
    with tl.GroupClient(address, name=name, elastic=True) as client, contextlib.suppress(tl.Aborted):
        client.latest("weights", out=policy.state_dict(), cast=True)
        while True:
            rank, step, shown = client.recv("jobs", shared=True, ack=True)
            with contextlib.suppress(tl.LinkTimeout):  # there are no newer weights
                client.latest("weights", out=policy.state_dict(), cast=True, timeout=0)
            client.send(f"rollouts/{rank}", (step, *play(policy, shown)))
            client.ack("jobs")


def start_worker(address, index):
    arguments = address, f"worker{index}"
    process = multiprocessing.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def rollout_for(client, step):
    """A job may be done twice, and a worker's death is no reason to stop waiting."""
    while True:
        with contextlib.suppress(tl.PeerLost):
            its_step, choice, reward = client.recv(f"rollouts/{client.rank}")
            if its_step == step:
                return choice, reward


def train(client, address, workers):
    torch.manual_seed(0)
    policy = fully_shard(make_policy(), mesh=init_device_mesh("cpu", (client.world_size,)))
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    torch.manual_seed(client.rank)
    rewards = []
    for step in range(1, STEPS + 1):
        client.publish("weights", policy.state_dict(), compress="delta")
        shown = torch.randn(GAMES, CHOICES)
        client.send("jobs", (client.rank, step, shown))
        if workers and step in KILLED_AT:
            index = KILLED_AT[step]
            print(f"killing worker{index}, and starting another in its place")
            workers[index].kill()
            workers[index].join()
            workers[index] = start_worker(address, index)
        choice, reward = rollout_for(client, step)
        optimizer.zero_grad()
        mse_loss(policy(shown)[torch.arange(GAMES), choice], reward).backward()
        optimizer.step()
        rewards.append(reward.mean())
        if client.rank == 0 and step % 10 == 0:
            print(f"step {step}: the workers win {torch.stack(rewards[-10:]).mean():.0%}")


def main():
    multiprocessing.set_start_method("forkserver")  # so that a new worker need not import torch again
    multiprocessing.set_forkserver_preload(["torch.distributed.fsdp", "tensorlink"])
    dist.init_process_group("gloo")
    is_first = os.environ["RANK"] == "0"
    with tl.GroupServer() if is_first else contextlib.nullcontext() as server:
        addresses = [server and server.address]  # the workers are no ranks, so they need a server that they can name
        dist.broadcast_object_list(addresses)
        workers = [start_worker(addresses[0], index) for index in range(WORKERS * is_first)]
        with tl.GroupClient(addresses[0], elastic=True) as client:
            train(client, addresses[0], workers)
            dist.barrier()
            if is_first:
                client.abort("training is over")
            dist.barrier()
        for process in workers:
            process.kill()  # one may still be starting
            process.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
