"""How much of a step each schedule leaves idle."""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from tensorlink.pipeline import Stage

from .pair import Pair
from .report import Report

_STAGES, _MICRO_BATCHES = 4, 8
_CHUNKS = {"1f1b": 1, "interleaved": 2, "zero-bubble": 1}


class _SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, seconds: float) -> torch.Tensor:
        ctx.seconds = seconds
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        time.sleep(ctx.seconds)
        return gradient, None


class _Sleeper(nn.Module):
    """Sleeps through its forward pass, its input gradient and its weight gradient, as a host waits for a GPU."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(256))
        self.seconds = seconds

    def forward(self, x: torch.Tensor) -> Any:
        time.sleep(self.seconds)
        return _SlowGradient.apply(x, self.seconds) * _SlowGradient.apply(self.weight, self.seconds)


def sleeping_stages(pair: Pair, report: Report) -> None:
    """Schedules against 1F1B: 4 stages, 8 micro-batches, three passes of 20 ms"""
    seconds, group = pair.sized(0.02, 0.001), pair.fresh_name()
    inputs = [torch.ones(256, requires_grad=True) for _ in range(_MICRO_BATCHES)]

    def make_stage(schedule: str, index: int, client: Any) -> Stage:
        chunks = [_Sleeper(seconds / _CHUNKS[schedule]) for _ in range(_CHUNKS[schedule])]
        module = chunks if schedule == "interleaved" else chunks[0]
        return Stage(module, client, index, _STAGES, loss_fn=lambda x, _: x.sum(), schedule=schedule, name=schedule)

    def step(stage: Stage) -> list[Any]:
        for parameter in stage.parameters():
            parameter.grad = None
        stage.step(*([] if stage.index else [inputs, [None] * _MICRO_BATCHES]))
        return [parameter.grad for parameter in stage.parameters()]

    # Each process runs every other stage, so that all links cross between the two.
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(2))
        clients = {index: stack.enter_context(pair.join(group)) for index in range(pair.rank, _STAGES, 2)}

        def step_all(stages: list[Stage]) -> list[Any]:
            return [gradient for gradients in threads.map(step, stages) for gradient in gradients]

        steps = {
            schedule: functools.partial(step_all, [make_stage(schedule, *each) for each in clients.items()])
            for schedule in _CHUNKS
        }
        times = pair.race(steps, lambda gradients: all(bool((each == 1).all()) for each in gradients))
        pair.meet()
    report.ratio("interleaved in two chunks, against 1F1B", times, "interleaved", "1f1b", 0.92)
    report.ratio("zero-bubble, against 1F1B", times, "zero-bubble", "1f1b", 0.88)
