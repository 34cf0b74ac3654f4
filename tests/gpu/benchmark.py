"""One-way times of CUDA tensors, beside `torch.distributed`'s NCCL send and recv. Part of `make test-gpu`."""

import functools
import statistics
import tempfile
import time

import torch
import torch.distributed as dist

from ..support.gpus import on_gpus
from .simulator import LIBRARY

SIZES = [1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 27]
ROUNDS, TRIPS = 5, 20


def measure(store, client):
    rank = int(client.name[-1])
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=2)

    def ours(x):
        if rank == 0:
            client.send("ping", x)
            client.recv("pong")
        else:
            client.send("pong", client.recv("ping"))

    def theirs(x):
        for call in (dist.send, dist.recv) if rank == 0 else (dist.recv, dist.send):
            call(x, 1 - rank)
        torch.cuda.current_stream().synchronize()

    rows = []
    for size in SIZES:
        x, times = torch.ones(size // 4, device="cuda"), {ours: [], theirs: []}
        for trip in [ours, theirs] * ROUNDS:
            client.barrier("turn", 2)  # the two must never have transfers in flight together
            for _ in range(TRIPS if size < 1 << 24 else 2):
                began = time.perf_counter()
                trip(x)
                times[trip].append((time.perf_counter() - began) / 2)
        rows.append((size, *map(statistics.median, times.values())))
    client.barrier("turn", 2)
    dist.destroy_process_group()
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        results = on_gpus(*[functools.partial(measure, f"{folder}/store")] * 2, time_limit=50)[0]
    if LIBRARY:
        print("The GPUs are simulated, so these times say nothing about real speed.")
    elif torch.cuda.device_count() < 2:
        print("One GPU poses as two hosts here, over sockets, so these times say nothing about real speed.")
    print(f"{'bytes':>12} {'tensorlink µs':>14} {'torch µs':>10} {'ratio':>6}")
    for size, ours, theirs in results:
        print(f"{size:>12,} {ours * 1e6:>14.0f} {theirs * 1e6:>10.0f} {ours / theirs:>6.2f}")
