"""Stop a pipeline with dropout, resume it in new processes, and get the losses of a run that never stopped."""

import functools
import tempfile
from pathlib import Path

import torch
from torch import nn

from tensorlink.pipeline import Stage
from tensorlink.testing import run_peers

STAGES, STEPS, STOP_AT, WIDTH = 2, 8, 4, 32


def batch(step):
    """The data depends on the step alone, so a resumed run needs no state for it."""
    x = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(step))
    return x.chunk(4), x.sin().chunk(4)


def train(file, until, index, client):
    """Goes on from this stage's checkpoint if there is one, and writes one at the end."""
    torch.manual_seed(index)
    part = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.Tanh())
    stage = Stage(part, client, index, STAGES, loss_fn=nn.functional.mse_loss, seed=0)
    optimizer = torch.optim.AdamW(stage.parameters(), lr=0.02)
    stateful = {"weights": part, "optimizer": optimizer, "stage": stage}

    file, start = file.with_suffix(f".stage{index}.pt"), 0
    if file.exists():
        checkpoint = torch.load(file)
        start = checkpoint["step"]
        for name, each in stateful.items():
            each.load_state_dict(checkpoint[name])

    losses = []
    for step in range(start, until):
        optimizer.zero_grad()
        loss = stage.step(*batch(step)) if index == 0 else stage.step()
        optimizer.step()
        losses.append(stage.broadcast(loss).item())

    torch.save({"step": until} | {name: each.state_dict() for name, each in stateful.items()}, file)
    return losses


def run(file, until):
    return run_peers(*(functools.partial(train, file, until, index) for index in range(STAGES)), processes=True)[0]


def main():
    with tempfile.TemporaryDirectory() as folder:
        uninterrupted = run(Path(folder, "whole"), STEPS)
        resumed = run(Path(folder, "stopped"), STOP_AT) + run(Path(folder, "stopped"), STEPS)
    print("step  uninterrupted  stopped and resumed")
    for step, (one, other) in enumerate(zip(uninterrupted, resumed, strict=True)):
        print(f"{step:4}  {one:13.9f}  {other:.9f}{'  (resumed here)' * (step == STOP_AT)}")
    if resumed != uninterrupted:
        raise SystemExit("the losses differ")
    print("the losses are the same, bit for bit")


if __name__ == "__main__":
    main()
