import copy
import functools

import torch
from torch import nn

from tensorlink.pipeline import split
from tensorlink.testing import run_peers

WIDTH = 6


def on_stages(model, count, work, **options):
    """The results of `work(stage)`, each stage with a copy of the model."""
    return run_peers(*(functools.partial(_work, work, copy.deepcopy(model), i, count, options) for i in range(count)))


def _work(work, model, index, count, options, client):
    return work(split(model, client, index, count, **options))


def rows(count=3):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(2 + i, WIDTH, generator=generator) for i in range(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Net(nn.Module):
    """Four blocks, some more members, and any function as `forward`. Its loss is the result's mean square."""

    def __init__(self, function=None, block=Block, **members):
        super().__init__()
        torch.manual_seed(0)
        self.function = function or in_turn
        self.blocks = nn.ModuleList(block() for _ in range(4))
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs).square().mean()


def in_turn(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def size_of(model, batch):
    """What the model's loss has averaged over."""
    if not isinstance(batch, dict):
        return len(batch)
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    return (batch["labels"][..., int(is_causal) :] != -100).sum().item()


def assert_trains_as_unsplit(model, batches, count, context=torch.enable_grad, tolerance=1e-5, **options):
    """Three steps with clipping: the losses, the norms and the final weights."""

    def train(parameters, step, clip):
        optimizer, history = torch.optim.SGD(parameters, lr=0.05, momentum=0.5), []
        for _ in range(3):
            optimizer.zero_grad()
            history += [step().float(), clip(0.5)]
            optimizer.step()
        return history

    def work(stage):
        def step():
            with context():
                return stage.broadcast(stage.step(batches))

        history = train(stage.parameters(), step, stage.clip_grad_norm_)
        assert {each for each in stage.module.parameters() if not each.is_meta} == set(stage.parameters())
        return history, stage.full_state_dict()

    def unsplit_step():
        losses, sizes = [], [size_of(model, batch) for batch in batches]
        for batch, size in zip(batches, sizes, strict=True):
            with context():
                output = whole(**batch) if isinstance(batch, dict) else whole(batch)
            losses.append(getattr(output, "loss", output) * size / sum(sizes))
            losses[-1].backward()
        return sum(losses).detach()

    (history, state), *_ = on_stages(model, count, work, **options)
    whole = copy.deepcopy(model)
    expected = train(whole.parameters(), unsplit_step, lambda most: nn.utils.clip_grad_norm_(whole.parameters(), most))
    torch.testing.assert_close(history, expected, rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(state, whole.state_dict(), rtol=10 * tolerance, atol=tolerance)
    whole.load_state_dict(state, strict=True)
