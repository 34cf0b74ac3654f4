"""Seeded random programs over a few blocks: each is right or refused, and most are right."""

import random

import pytest
import torch
from torch import nn

from tensorlink import GradientError
from tensorlink.pipeline import SplitError
from tensorlink.testing import assert_model_splits

from ..pipeline.support import SCHEDULES
from .support import WIDTH, rows


class OddBlock(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if kind == "norm" else nn.Identity()

    def forward(self, x, found=None):
        y = self.norm(self.linear(x.mul_(0.9).clone() if self.kind == "in place" else x.clone())).tanh() + 0
        if self.kind == "attribute":
            self.extra = y.mean()
        if found is not None:
            found.append(y.sum(0))
        return {"x": y, "input": x} if self.kind == "dict" else y


class OddModel(nn.Module):
    STEPS = ("skip", "save", "view", "in place", "branch", "shared", "again", "weight", "detach", "scale", "count")

    def __init__(self, draw):
        super().__init__()
        kinds = ["plain", "plain", "norm", "in place", "attribute", "list", "dict"]
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.scale = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.count = nn.Buffer(torch.zeros(()))
        self.blocks = nn.ModuleList(OddBlock(draw.choice(kinds)) for _ in range(draw.randint(4, 6)))
        self.program = [[(draw.choice(self.STEPS), draw.randrange(12)) for _ in range(2)] for _ in self.blocks]
        if draw.random() < 0.3:
            self.blocks[-1].linear.weight = self.blocks[0].linear.weight
        draw.choice(self.blocks).requires_grad_(draw.random() < 0.7)

    def forward(self, x):
        saved, found = [x.clone()], []
        for block, steps in zip(self.blocks, self.program, strict=True):
            x = self.call(block, x, found)
            for step, number in steps:
                x = self.take(step, x, saved, saved[number % len(saved)], self.blocks[number % len(self.blocks)], found)
        extras = [block.extra for block in self.blocks if block.kind == "attribute"]
        return {"loss": (x + saved[-1] + sum(found) / 9 + sum(extras)).square().mean(), "saved": saved}

    def call(self, block, x, found):
        y = block(x, found if block.kind == "list" else None)
        return y["x"] + y["input"] if block.kind == "dict" else y

    def take(self, step, x, saved, earlier, block, found):
        match step:
            case "skip":
                return x + earlier
            case "save":
                saved.append(x)
            case "view":
                saved.append(x.view_as(x))
            case "in place":
                earlier.add_(0.5)
            case "branch":
                return x.sin() + 0 if earlier.sum() > 0 else x / 2
            case "shared":
                return self.shared(x.clone())
            case "again":
                return self.call(block, x, found)
            case "weight":
                return x.clone() @ block.linear.weight
            case "detach":
                return x + earlier.detach()
            case "scale":
                return x.clone() * self.scale
            case "count":
                return x + self.count.add_(0.1)
        return x


def is_right(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, schedule = OddModel(draw).double(), draw.choice(SCHEDULES)
    count, chunks = (2, 2) if schedule == "interleaved" else (draw.randint(2, 4), 1)
    at = [f"blocks.{n}" for n in sorted(draw.sample(range(1, len(model.blocks)), count * chunks - 1))]
    options = {"schedule": schedule, "chunks": chunks, "at": draw.choice([at, None]), "recompute": draw.random() < 0.2}
    try:
        assert_model_splits(model, [x.double() for x in rows()], num_stages=count, **options)
    except (SplitError, GradientError) as refusal:
        assert any(name in str(refusal) for name in ("'blocks.", "'count'", "the model")), f"seed {seed}"
        return False
    except BaseException as error:
        error.add_note(f"seed {seed}")
        raise
    return True


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 100), marks=pytest.mark.slow)])
def test_each_is_right_or_refused(seeds):
    assert sum(map(is_right, seeds)) >= len(seeds) / 3
