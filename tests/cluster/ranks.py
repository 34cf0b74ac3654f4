"""What the ranks do in the tests that set RANK: `ranks.py SCENARIO FOLDER [ARGUMENT]`. They share FOLDER."""

import contextlib
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

import tensorlink as tl

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FOLDER = Path(sys.argv[2])
OTHERS = [rank for rank in range(WORLD) if rank != RANK]


def note(name, text=""):
    draft = FOLDER / f"draft{RANK}"
    draft.write_text(str(text))
    draft.rename(FOLDER / name)


def await_note(name):
    while not (FOLDER / name).exists():
        time.sleep(0.02)
    return (FOLDER / name).read_text()


def server_of(client):
    return repr(client).split("'")[1]


def join_after(host, label="joined"):
    """Whoever comes first starts the server, and here that is the rank `host`."""
    if host != RANK:
        await_note(label)
    client = tl.GroupClient(timeout=60)
    note(label, server_of(client))
    return client


def exchange(client, key, others=OTHERS):
    """Activations to every other rank, and their gradients back."""
    x = torch.full((3,), float(RANK), requires_grad=True)
    tokens = [client.send(f"{key}/{RANK}>{other}", x) for other in others]
    received = [client.recv(f"{key}/{other}>{RANK}") for other in others]
    assert [value.tolist() for value in received] == [[other] * 3 for other in others]
    client.backward(sum(received).sum() * (RANK + 1), *tokens)
    assert x.grad.tolist() == [sum(other + 1 for other in others)] * 3


def several_clients():
    with tl.GroupClient() as first, ThreadPoolExecutor() as pool:
        more = list(pool.map(lambda group: tl.GroupClient(group=group, name=f"{group}{RANK}"), "ab"))
        assert first.name == f"rank{RANK}"
        for client in (first, *more):
            exchange(client, "x")
        assert sorted(first.members()) == ["rank0", "rank1"]
        note(f"open{RANK}", f"{os.getpid()} {server_of(first)}")
        await_note("inspected")
        for client in more:
            client.close()
    with tl.GroupClient(group="later") as later:
        assert later.name == f"rank{RANK}#1"
        exchange(later, "x")
    assert not dist.is_initialized()


def long_wait():
    with tl.GroupClient() as client:
        if RANK == 0:
            assert client.recv("labels") == "at last"
        else:
            await_note("inspected")
            client.send("labels", "at last")


def process_group(first):
    with contextlib.ExitStack() as stack:
        if first == "client":
            exchange(stack.enter_context(tl.GroupClient()), "before")
        dist.init_process_group("gloo")
        with tl.GroupClient() as client:
            exchange(client, "during")
        total = torch.tensor(RANK + 1)
        dist.all_reduce(total)
        assert total == 3
        dist.destroy_process_group()
    with tl.GroupClient() as client:
        exchange(client, "after")


def host_finishes_first():
    """Rank 0 never uses tensorlink. Rank 1 hosts and ends. Rank 2 joins before that, and rank 3 after."""
    if RANK == 1:
        join_after(1)
        await_note("second")
        note("host", os.getpid())
    elif RANK > 1:
        if RANK == 2:
            client = join_after(1)
            note("second")
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(int(await_note("host"))).wait()
        if RANK == 3:
            client = tl.GroupClient(timeout=60)
        assert server_of(client) == await_note("joined")
        exchange(client, "new", others=[5 - RANK])


def restarts():
    """First rank 1 fails, and torchrun ends the rank that started the server. Then that rank fails."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    client = join_after(0, f"joined{attempt}")
    for _ in range(2):
        client.send(f"to{1 - RANK}", attempt)  # the second stays unread
    assert client.recv(f"to{RANK}") == attempt
    exchange(client, "x")
    client.barrier("done", 2)
    if attempt == 2:
        assert client.recv(f"to{RANK}") == attempt
    elif attempt == 1 - RANK:
        os._exit(1)
    else:
        time.sleep(100)


def two_nodes(hosting_node):
    with join_after(0 if hosting_node == "0" else WORLD - 1) as client:
        exchange(client, "x")
        for other in OTHERS:
            same_node = await_note(f"node{other}") == os.environ["GROUP_RANK"]
            assert client.stats()[f"x/{other}>{RANK}"].transport == ("shm" if same_node else "zmq")


def uneven_restart():
    """Only the node whose worker failed counts a restart."""
    again = (FOLDER / f"ran{RANK}").exists()
    with join_after(0, f"joined{again}") as client:
        exchange(client, "x")
        note(f"ran{RANK}")
        client.barrier("done", 2)
        if again:
            note(f"restarts-{socket.gethostname()}", os.environ["TORCHELASTIC_RESTART_COUNT"])
        elif RANK == 1:
            os._exit(1)
        else:
            time.sleep(100)


if __name__ == "__main__":
    note(f"node{RANK}", os.environ.get("GROUP_RANK"))
    globals()[sys.argv[1]](*sys.argv[3:])
    note(f"passed{RANK}")
