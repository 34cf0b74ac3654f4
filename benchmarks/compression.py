"""What `compress=` gains over a slow link, and what it costs in loss."""

import functools
import random
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

from tensorlink.pipeline import Stage, split

from .models import Scale, distilgpt2
from .pair import Pair
from .report import Report
from .throttle import throttled_client

_DISTILGPT2 = "distilbert/distilgpt2"
_METHODS = {"plain": None, "bfloat16": "bfloat16", "int8": "int8"}
_WIDTH, _TOKENS, _MICRO_BATCHES = 128, 32, 2


def slow_link(pair: Pair, report: Report) -> None:
    """A two-stage step over 100 Mbit/s, with and without compression: 4 micro-batches of 1 MiB"""
    torch.manual_seed(pair.rank)
    module = Scale(_WIDTH)
    data = torch.randn(4, pair.sized(2048, 16), _WIDTH).unbind()
    weight, reference = next(module.parameters()), []

    def step(stage: Stage) -> Any:
        module.zero_grad()
        stage.step(*([data] if pair.first else [None, data]))
        return weight.grad

    def check(gradient: torch.Tensor) -> bool:
        reference.append(gradient)
        return bool(torch.dist(gradient, reference[0]) <= 0.02 * reference[0].norm())

    with throttled_client(pair, 100e6) as client:
        make = functools.partial(Stage, module, client, pair.rank, 2, loss_fn=nn.functional.mse_loss)
        steps = {name: functools.partial(step, make(name=name, compress=each)) for name, each in _METHODS.items()}
        times = pair.race(steps, check)
    report.ratio("a step over 100 Mbit/s, int8", times, "int8", "plain", 0.333)
    report.figure("a step over 100 Mbit/s, bfloat16", times["bfloat16"].seconds / times["plain"].seconds)


def fine_tuning(pair: Pair, report: Report) -> None:
    """The loss after 30 steps of distilgpt2 in two stages, with int8 and without: 2 micro-batches of 32 tokens"""
    try:
        rows = _text(pair.options.quick)
        losses = {name: _train(pair, rows, _METHODS[name]) for name in ("plain", "int8")}
    except OSError:
        report.line(f"compress-loss is skipped: it needs {_DISTILGPT2} in Hugging Face's cache")
        return
    (plain_last, before, plain), (last, _, compressed) = losses.values()
    note = f"from {before:.4f} to int8 {compressed:.4f}  /  plain {plain:.4f}"
    note += f"; in the last step, {last:.4f}  /  {plain_last:.4f}"
    report.figure("held-out loss with int8, off by", 100 * abs(compressed / plain - 1), 1, "%", note)


def _text(quick: bool) -> list[torch.Tensor]:
    """Python's own help, in shuffled rows."""
    if quick:
        return list(torch.arange(4 * 48).view(4, 1, 48))
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_DISTILGPT2)
    tokens = tokenizer("\n\n".join(topics.values()), return_tensors="pt", verbose=False)["input_ids"]
    rows = list(tokens.split(_TOKENS, dim=1))[:-1]
    random.Random(0).shuffle(rows)
    return rows


def _train(pair: Pair, rows: list[torch.Tensor], compress: str | None) -> list[float]:
    """The last step's loss, and that on held-out rows before and after."""
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = distilgpt2(tiny=True) if pair.options.quick else AutoModelForCausalLM.from_pretrained(_DISTILGPT2)
    batches = [{"input_ids": row, "labels": row} for row in rows]
    held_out = batches[-pair.sized(16, 1) :]

    def evaluate() -> Any:
        model.eval()
        with torch.no_grad():
            return stage.step(held_out)

    with pair.client() as client:
        stage = split(model, client, pair.rank, 2, seed=0, compress=compress)
        optimizer = torch.optim.AdamW(stage.parameters(), lr=5e-5, fused=True)
        before = evaluate()
        model.train()
        for number in range(pair.sized(30, 1)):
            optimizer.zero_grad()
            loss = stage.step(batches[number * _MICRO_BATCHES :][:_MICRO_BATCHES])
            stage.clip_grad_norm_(1.0)
            optimizer.step()
        return [float(each) for each in stage.broadcast([loss, before, evaluate()])]
