"""Train a digit classifier as a pipeline. The same script runs in three ways:

python examples/cluster.py                        the stages are threads
torchrun --nproc-per-node 3 examples/cluster.py   each rank is a stage, as under srun and mpiexec
python examples/cluster.py --stage 0              one stage, which joins the server at TENSORLINK_ADDRESS
"""

import argparse
import atexit
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import tensorlink as tl
from tensorlink.pipeline import Stage

BATCH, MICRO_BATCH, WIDTH, TEST_IMAGES = 64, 16, 128, 360
TIMEOUT, SECONDS_TO_LEAVE = 120, 5
LOCAL_RANKS = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"


def load_data(device):
    """The same split in every stage. The first stage uses the images, and the last the labels."""
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32, device=device) / 16, torch.tensor(labels, device=device)
    test, train = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).tensor_split([TEST_IMAGES])
    return (x[train], y[train]), (x[test], y[test])


def build_part(index, stages):
    torch.manual_seed(index)
    hidden = nn.Sequential(nn.Linear(WIDTH if index else 64, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU())
    return hidden.append(nn.Linear(WIDTH, 10)) if index == stages - 1 else hidden


def train(client, part, index, options):
    first, last = index == 0, index == options.stages - 1
    (x, y), (test_x, test_y) = load_data(options.device)
    stage = Stage(part.to(options.device), client, index, options.stages, loss_fn=cross_entropy if last else None)
    optimizer = torch.optim.Adam(part.parameters(), lr=2e-3)
    shuffling = torch.Generator().manual_seed(1)

    for epoch in range(1, options.epochs + 1):
        losses = []
        for batch in torch.randperm(len(x), generator=shuffling).split(BATCH):
            optimizer.zero_grad()
            inputs = list(x[batch].split(MICRO_BATCH)) if first else None
            targets = list(y[batch].split(MICRO_BATCH)) if last else None
            losses.append(stage.step(inputs, targets))
            optimizer.step()
        if last:
            print(f"epoch {epoch}/{options.epochs}  loss {sum(losses) / len(losses):.4f}", flush=True)

    outputs = stage.forward([test_x] if first else None)
    if last:
        accuracy = (outputs[0].argmax(1) == test_y).float().mean()
        transports = sorted({key.transport for key in client.stats().values() if key.transport})
        print(f"test accuracy: {accuracy:.1%} of {len(test_x)} images", flush=True)
        print(f"transport: {', '.join(transports) or 'none'}", flush=True)


def run_as_threads(options):
    def run(index, part):
        with tl.GroupClient(name=f"stage{index}", timeout=TIMEOUT) as client:
            train(client, part, index, options)

    parts = [build_part(index, options.stages) for index in range(options.stages)]
    with ThreadPoolExecutor(options.stages) as pool:
        list(pool.map(run, range(options.stages), parts))


def leave(number, frame):
    """An exception, unlike the default action, tells the other stages why this one is leaving."""
    # Python drops the exception if it strikes inside a finalizer, so an alarm makes sure.
    signal.signal(signal.SIGALRM, lambda *_: os._exit(128 + number))
    signal.alarm(SECONDS_TO_LEAVE)
    atexit.register(os._exit, 128 + number)  # unloading torch takes seconds, and no handler would catch the alarm there
    sys.exit(128 + number)


def run_as_process(client, options):
    index = client.rank if options.stage is None else options.stage
    train(client, build_part(index, options.stages), index, options)
    # `docker compose up --exit-code-from` stops every stage when one exits. From here on that is no failure.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    client.barrier("trained", options.stages)


def await_secret_file():
    """Under docker compose the server creates it, and may start after this stage."""
    path, deadline = os.environ.get("TENSORLINK_SECRET_FILE"), time.monotonic() + TIMEOUT
    if path and not os.path.exists(path):
        print(f"waiting for {path}", flush=True)
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stage", type=int, help="default: the rank, else all")
    parser.add_argument("--stages", type=int, help="default: the number of ranks, else 3")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    options = parser.parse_args()
    if options.stage is not None and "TENSORLINK_ADDRESS" not in os.environ:
        parser.error("a single stage needs TENSORLINK_ADDRESS to find the others")

    torch.set_num_threads(1)
    options.device = "cpu"
    if torch.cuda.is_available():
        local_rank = next((os.environ[name] for name in LOCAL_RANKS if name in os.environ), 0)
        torch.cuda.set_device(int(local_rank) % torch.cuda.device_count())
        options.device = "cuda"
    signal.signal(signal.SIGTERM, leave)
    await_secret_file()
    with tl.GroupClient(name=None if options.stage is None else f"stage{options.stage}", timeout=TIMEOUT) as client:
        options.stages = options.stages or (client.world_size if client.world_size > 1 else 3)
        if options.stage is None and client.world_size == 1:
            run_as_threads(options)
        else:
            run_as_process(client, options)


if __name__ == "__main__":
    main()
