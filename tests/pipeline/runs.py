"""A small training run with all that a checkpoint must hold, and the same run without a pipeline."""

import functools
import threading

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tensorlink.pipeline import split
from tensorlink.testing import run_peers

WORDS, WIDTH, ROWS = 11, 8, 12
_building = threading.Lock()  # the default generator is the process's


class Model(nn.Module):
    """Its head is tied. With `borrows`, its end also reads a weight of the first block."""

    def __init__(self, dropout=0.0, borrows=False, width=WIDTH):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, width)
        block = lambda: nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout), nn.Tanh())  # noqa: E731
        self.blocks = nn.ModuleList(block() for _ in range(6))
        self.head = nn.Linear(width, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.borrows = borrows

    def forward(self, words):
        hidden = self.embedding(words)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden * self.blocks[0][0].bias if self.borrows else hidden)


def model(seed=0, **options):
    with _building, torch.random.fork_rng():
        torch.manual_seed(seed)
        return Model(**options).double()


def batch(step):
    words = torch.randint(WORDS, (ROWS,), generator=torch.Generator().manual_seed(step))
    return words, (3 * words + 1) % WORDS


def micro_batches(step, stage):
    """The replicas' parts of the batch differ in size."""
    bounds = [0, 4, 10][1 : stage.replicas]
    return [each.tensor_split(bounds)[stage.replica].split(3) for each in batch(step)]


def training(named_parameters):
    """A stage leaves out the group for which it has no parameter, so the stages' groups differ."""
    named = dict(named_parameters)
    groups = [
        {"params": [each for name, each in named.items() if "embedding" in name], "lr": 0.003},
        {"params": [each for name, each in named.items() if "bias" in name], "weight_decay": 0.0, "lr": 0.02},
        {"params": [each for name, each in named.items() if "blocks" in name and "weight" in name]},
    ]
    optimizer = torch.optim.AdamW([each for each in groups if each["params"]], lr=0.01, weight_decay=0.1)
    rates = torch.optim.lr_scheduler
    parts = [rates.LinearLR(optimizer, 0.5, total_iters=2), rates.CosineAnnealingLR(optimizer, 70)]
    return {"optimizer": optimizer, "scheduler": rates.SequentialLR(optimizer, parts, [2])}


def train_step(stage, step, optimizer, scheduler, **_):
    optimizer.zero_grad()
    loss = stage.step(*micro_batches(step, stage))
    stage.clip_grad_norm_(1.0)
    optimizer.step()
    scheduler.step()
    return loss


def unsplit_weights(steps, **options):
    whole = model(**options)
    optimizer, scheduler = training(whole.named_parameters()).values()
    for step in range(steps):
        optimizer.zero_grad()
        words, targets = batch(step)
        cross_entropy(whole(words), targets).backward()
        nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return dict(whole.state_dict())


def stage_of(client, rank, stages, replicas=1, start=0, dropout=0.0, borrows=False, width=WIDTH, **options):
    whole = model(start, dropout=dropout, borrows=borrows, width=width)
    place = {"replicas": replicas, "replica": rank // stages}
    return split(whole, client, rank % stages, stages, **{"loss_fn": cross_entropy, "seed": 0, **place, **options})


def on_split(work, stages, replicas=1, run=run_peers, **options):
    """The results of `work(stage)`, by rank."""
    return run(*(functools.partial(_work, work, rank, stages, replicas, options) for rank in range(stages * replicas)))


def _work(work, rank, stages, replicas, options, client):
    return work(stage_of(client, rank, stages, replicas, **options))


def go_on(folder, until, stage):
    """From the checkpoint if there is one, and saves at the end. Returns the weights on a first stage."""
    stateful = training(stage.named_parameters())
    for step in range(stage.load(folder, missing_ok=True, **stateful), until):
        train_step(stage, step, **stateful)
    stage.save(folder, **stateful)
    weights = stage.full_state_dict()
    return weights and dict(weights)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
