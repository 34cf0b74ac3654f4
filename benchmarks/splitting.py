"""What `split` costs: against a split by hand, against the unsplit model, and in memory."""

import functools
import statistics
from concurrent.futures import ThreadPoolExecutor
from time import thread_time
from typing import Any

import torch
from torch import nn

import tensorlink as tl
from tensorlink.pipeline import Stage, split
from tensorlink.testing import run_peers

from .footprint import watch_growth
from .models import Gpt2Half, distilgpt2
from .pair import MIB, Pair, Step, all_equal
from .report import Report

_GPT2 = "openai-community/gpt2"


def step(pair: Pair, report: Report) -> None:
    """A two-stage step of distilgpt2, by split() and by hand: 4 micro-batches of 32 tokens"""
    model, other = distilgpt2(pair.options.quick), distilgpt2(pair.options.quick)
    tokens = torch.randint(model.config.vocab_size, (4, pair.sized(32, 2) + 1))
    inputs, targets = (list(each.split(1)) if pair.first else None for each in (tokens[:, :-1], tokens[:, 1:]))
    reference: list[torch.Tensor] = []

    def loss_fn(output: Any, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(getattr(output, "logits", output).flatten(0, 1), target.flatten())

    def training(stage: Stage, weight: torch.Tensor) -> Step:
        def run() -> Any:
            for parameter in stage.parameters():
                parameter.grad = None
            stage.step(inputs, targets)
            return weight.grad

        return run

    def check(gradient: torch.Tensor) -> bool:
        reference[:] = reference or [gradient.clone()]
        return torch.allclose(gradient, reference[0], rtol=1e-3, atol=1e-6)

    with pair.client() as client:
        tied, at = {"tokens": other.lm_head.weight}, [f"transformer.h.{model.config.n_layer // 2}"]
        by_hand = Stage(Gpt2Half(other, pair.first), client, pair.rank, 2, loss_fn=loss_fn, tied=tied, name="hand")
        stage = split(model, client, pair.rank, 2, at=at, loss_fn=loss_fn)
        steps = {"split": training(stage, model.lm_head.weight), "by hand": training(by_hand, tied["tokens"])}
        times = pair.race(steps, check)
    report.ratio("split(), a step of distilgpt2", times, "split", "by hand", 1.05)


def token(pair: Pair, report: Report) -> None:
    """A token that distilgpt2 generates in two stages, and unsplit on one thread"""
    whole, count = distilgpt2(pair.options.quick), pair.sized(20, 2)
    options = _request(0, count)
    expected = whole.generate(**options)
    with pair.client() as client:
        stage = split(distilgpt2(pair.options.quick), client, pair.rank, 2, balance="compute")
        steps: dict[str, Step] = {
            "split": lambda: stage.generate(**options),
            "unsplit": lambda: whole.generate(**options) if pair.first else expected,
        }
        times = pair.race(steps, lambda tokens: torch.equal(tokens, expected))
    report.ratio("split(), a generated token", {n: t.per(count) for n, t in times.items()}, "split", "unsplit", 1.2)


def serving(pair: Pair, report: Report) -> None:
    """Four requests to distilgpt2 in two stages, at once and one at a time"""
    model, count = distilgpt2(pair.options.quick), pair.sized(20, 2)
    requests = [_request(number, count) for number in range(4)]
    expected = [model.generate(**each) for each in requests] if pair.first else []

    def serve(threads: int) -> list[torch.Tensor]:
        with stage.serving(), ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda each: stage.generate(**each), requests if pair.first else ()))

    with pair.client() as client:
        stage = split(model, client, pair.rank, 2, balance="compute")
        steps: dict[str, Step] = {"at once": lambda: serve(4), "in turn": lambda: serve(1)}
        times = pair.race(steps, lambda tokens: all_equal(tokens, expected))
    times = {name: each.per(4 * count) for name, each in times.items()}
    # The target is 1.5 times the tokens, which is two thirds of the time for each.
    report.ratio("serving(), a token of four requests", times, "at once", "in turn", 0.666)


def _request(number: int, count: int) -> dict[str, Any]:
    return {
        "inputs": torch.arange(8)[None] + number,
        "min_new_tokens": count,
        "max_new_tokens": count,
        "pad_token_id": 99,
    }


def layers(pair: Pair, report: Report) -> None:
    """What each layer of the first stage adds to a forward pass of the second"""
    from transformers import GPT2Config, GPT2Model

    def seconds(foreign: int, use_cache: bool) -> float:
        torch.manual_seed(0)
        model = GPT2Model(GPT2Config(n_layer=foreign + 1, n_embd=8, n_head=1, use_cache=use_cache)).eval()
        times = []
        with pair.client() as client:
            stage = split(model, client, pair.rank, 2, at=[f"h.{foreign}"])
            for _ in range(pair.sized(60, 1)):
                began = thread_time()  # which leaves out the wait for the first stage
                stage.forward([torch.arange(4)[None]])
                times.append(thread_time() - began)
        return pair.share(statistics.median(times))[1]

    few, many = pair.sized((16, 112), (1, 2))
    for label, use_cache in [("without a cache", False), ("with a cache", True)]:
        each = (seconds(many, use_cache) - seconds(few, use_cache)) / (many - few)
        report.figure(f"split(), a foreign layer, {label}", each * 1e6, 50, " us")


def memory(pair: Pair, report: Report) -> None:
    """Peak memory of four stages that load GPT-2's checkpoint, run it and save it"""
    from huggingface_hub import try_to_load_from_cache
    from transformers import GPT2Config, GPT2LMHeadModel

    if pair.first:
        source = _GPT2
        if pair.options.quick or not isinstance(try_to_load_from_cache(_GPT2, "model.safetensors"), str):
            source = f"{pair.options.folder}/gpt2"
            GPT2LMHeadModel(pair.sized(GPT2Config(), GPT2Config(n_layer=4, n_embd=12))).save_pretrained(source)
        count = pair.sized(4, 1)
        peers = (functools.partial(_peak, source, f"{pair.options.folder}/saved", i, count) for i in range(count))
        results = run_peers(*peers, processes=True)
        peak, allowed = max(results, key=lambda result: result[0] / result[1])
        note = " ".join(f"{each // MIB}/{limit // MIB}" for each, limit in results)
        weights = _GPT2 if source == _GPT2 else "random weights"
        report.figure("split(), peak / (1.25 shares + a tensor)", peak / allowed, 1, note=f"{note} MiB, {weights}")
    pair.meet()


def _peak(source: str, folder: str, index: int, count: int, client: tl.GroupClient) -> tuple[int, int]:
    """The most that is resident beyond the imports, mapped files included, and the most that is allowed."""
    from transformers import AutoConfig, GPT2LMHeadModel

    growth = watch_growth()
    with torch.device("meta"):
        model = GPT2LMHeadModel(AutoConfig.from_pretrained(source)).eval()
    largest = max(each.nbytes for each in model.parameters())
    stage = split(model, client, index, count, checkpoint=source)
    stage.forward([torch.arange(8)[None]])
    stage.save_pretrained(folder)
    return growth(), int(1.25 * stage.plan.sizes[index]) + largest
