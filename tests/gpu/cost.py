"""The fixed cost of an NCCL message, in this checkout and in others, side by side.

    python -m tests.gpu.simulator python -m tests.gpu.cost [OTHER CHECKOUT ...]

The checkouts take turns, each in processes of its own. It needs two GPUs, real or simulated.
"""

import functools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

ROUNDS, TRIPS, BURST = 5, 640, 64
COLUMNS = ["1 KiB one way", "in a stream", "on the CPU"]


def one_way(client, is_first, x):
    times = []
    for _ in range(TRIPS):
        began = time.perf_counter()
        if is_first:
            client.send("ping", x)
            client.recv("pong")
        else:
            client.send("pong", client.recv("ping"))
        times.append((time.perf_counter() - began) / 2)
    return statistics.median(times)


def in_a_stream(client, is_first, x):
    times = []
    for _ in range(TRIPS // BURST):
        began = time.perf_counter()
        for _ in range(BURST):
            if is_first:
                client.send("stream", x)
            else:
                client.recv("stream")
        if is_first:
            client.recv("end")
        else:
            client.send("end", None)
        times.append((time.perf_counter() - began) / BURST)
    return statistics.median(times)


def measure(index, client):
    torch.cuda.set_device(index)
    x = torch.ones(256, device="cuda")
    times = [one_way(client, index == 0, x), in_a_stream(client, index == 0, x)]
    assert {client.stats()[key].transport for key in ("ping", "pong", "stream")} == {"nccl"}
    return [*times, one_way(client, index == 0, x.cpu())]


def measure_from(checkout):
    sys.path[:0] = [str(checkout), str(checkout / "server")]
    from tensorlink import testing

    assert Path(testing.__file__).is_relative_to(checkout)
    peers = [functools.partial(measure, index) for index in range(2)]
    return testing.run_peers(*peers, processes=True, start_method="fork")[0]


def measure_in(checkout):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:  # with torch, but no tensorlink yet
        return fresh.submit(measure_from, checkout).result()


def main(others):
    checkouts = [Path(__file__).parents[2], *map(Path, others)]
    rounds = [[measure_in(checkout.resolve()) for checkout in checkouts] for _ in range(ROUNDS)]
    print(f"{'µs for each message':<30}", *(f"{column:>22}" for column in COLUMNS))
    for checkout, runs in zip(checkouts, zip(*rounds, strict=True), strict=True):
        columns = [sorted(round(each * 1e6) for each in column) for column in zip(*runs, strict=True)]
        print(f"{checkout!s:<30}", *(f"{f'{statistics.median(c)} ({c[0]} to {c[-1]})':>22}" for c in columns))


if __name__ == "__main__":
    main(sys.argv[1:])
