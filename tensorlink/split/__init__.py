"""`split`: an unmodified model as a pipeline. `_replay.passes` explains how it runs."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .. import GroupClient
from .._torch import is_compiled
from ..pipeline._checks import check_int, check_type, find_place
from ._checkpoint import Checkpoint
from ._cuts.choice import check_cuts, check_shares, choose_cuts
from ._cuts.partition import Partition
from ._errors import SplitError
from ._holdings import WeightHoldings
from ._model import is_split
from ._stage import SplitStage

__all__ = ["SplitError", "split"]


def split(
    model: nn.Module,
    client: GroupClient,
    index: int | None = None,
    num_stages: int | None = None,
    *,
    replicas: int = 1,
    replica: int | None = None,
    at: list[str] | tuple[str, ...] | None = None,
    shares: Sequence[float] | None = None,
    balance: str = "bytes",
    chunks: int = 1,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> SplitStage:
    """Cut a model into stages, and return this one. It gives the unsplit model's result, or raises `SplitError`.

    The result is a `Stage` that also has `generate`, `serving`, `full_state_dict`, `save_pretrained` and `plan`.

    Args:
        model: any module, the same on every stage. By the end of the first call it holds only this stage's share.
        client: carries the traffic.
        index: this stage's place, from 0. By default `client.rank % num_stages`.
        num_stages: by default `client.world_size // replicas`, which is 1 without a launcher.
        replicas: how many copies of the pipeline train together, each on micro-batches of its own.
        replica: this stage's copy, from 0. By default `client.rank // num_stages`.
        at: the submodules at which the second and later parts begin, in the order in which they run.
            By default the cuts fall between repeated blocks, as `shares` and `balance` say.
        shares: the stages' sizes in proportion, such as `[1, 2]` for a second machine that is twice as large.
        balance: what counts as size: the parameters' `"bytes"`, or with `"compute"` the work for one token.
        chunks: how many parts each stage has. More than one implies `schedule="interleaved"`.
        checkpoint: the name or folder of a Hugging Face checkpoint, of which this stage loads only its share.
            The model may then be on the meta device, and becomes what `from_pretrained` gives, in evaluation mode.
        options: the keywords of `Stage`. Without `loss_fn`, the loss is the model's output, or its `loss` entry.
    """
    check_type("model", model, nn.Module)
    check_type("client", client, GroupClient)
    index, num_stages, replica, replicas = find_place(client, index, num_stages, replica, replicas)
    if (chunks := check_int("chunks", chunks)) < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}")
    if chunks > 1 and options.setdefault("schedule", "interleaved") != "interleaved":
        raise ValueError(f"chunks={chunks} needs schedule='interleaved', not {options['schedule']!r}")
    _check_model(model)
    shares = check_shares(shares, balance, num_stages, at) * chunks
    cuts = None if at is None else check_cuts(model, at, len(shares))
    seed = None if options.get("seed") is None else check_int("seed", options["seed"])
    weights = None if checkpoint is None else Checkpoint(os.fspath(checkpoint), model, seed)
    partition = Partition(model, choose_cuts(model, shares, balance) if cuts is None else cuts, num_stages)
    holdings = WeightHoldings(model, partition, index)
    if weights:
        weights.fill(holdings)
    stage = SplitStage(model, client, index, partition, holdings, replicas=replicas, replica=replica, **options)
    if weights:
        weights.finish()
    return stage


def _check_model(model: nn.Module) -> None:
    if is_compiled(model):
        raise ValueError("a model that is compiled as a whole cannot be split. Compile its blocks one by one instead")
    for name, module in model.named_modules():
        if is_split(module):
            raise ValueError("this model has been split already. Each stage needs a copy of its own, on threads too")
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise SplitError(f"{name or 'the model'!r} is data-parallel, which split() does not support; Stage does")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if type(tensor) not in (nn.Parameter, torch.Tensor):
            raise SplitError(
                f"{name!r} is a {type(tensor).__name__}, and split() takes only plain parameters and buffers. "
                "Run a lazy module once first. For a sharded or quantized model, cut it by hand and use Stage"
            )
