"""Remote modules, beside torch RPC."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed import autograd, rpc

import tensorlink as tl

from .pair import KIB, MIB, Pair, Timing, payload
from .report import Report
from .training import rpc_agents


def call(pair: Pair, report: Report) -> None:
    """A remote call that takes and returns 1 KiB"""
    x = payload(KIB)
    times = _race(pair, lambda remote: remote(x), lambda: rpc.rpc_sync("rank1", _double, (x,)), expected=2 * x)
    report.ratio("a remote call, 1 KiB", times, "tensorlink", "rpc", 0.6)


def backward(pair: Pair, report: Report) -> None:
    """Forward and backward through a remote call that takes and returns 1 MiB"""
    x, direction = payload(MIB).requires_grad_(), payload(MIB, seed=1)
    dist_autograd: Any = autograd  # its functions have no types

    def ours(remote: tl.RemoteModule) -> Any:
        x.grad = None
        torch.dot(remote(x), direction).backward()
        return x.grad

    def theirs() -> Any:
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [torch.dot(rpc.rpc_sync("rank1", _double, (x,)), direction)])
            return dist_autograd.get_gradients(context)[x]

    times = _race(pair, ours, theirs, expected=2 * direction)
    report.ratio("a remote call and its backward pass, 1 MiB", times, "tensorlink", "rpc", 0.6)


def _double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def _race(
    pair: Pair, ours: Callable[[tl.RemoteModule], Any], theirs: Callable[[], Any], expected: torch.Tensor
) -> dict[str, Timing]:
    """The first process calls. In the second, either contender's own threads do the work."""
    with pair.client() as client, contextlib.nullcontext() if pair.first else tl.serve("double", client, _double):
        by_service = partial(ours, tl.RemoteModule("double", client)) if pair.first else lambda: None
        by_rpc = theirs if pair.first else lambda: None
        agents = rpc_agents(pair, by_rpc)
        steps = {"tensorlink": by_service} | dict.fromkeys(agents, by_rpc)
        return pair.race(steps, lambda got: not pair.first or torch.equal(got, expected), agents)
