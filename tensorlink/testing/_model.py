"""Checks what `pipeline.split` makes of a model against the unsplit one."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import GroupClient
from ..pipeline import split
from ..pipeline._exchange.plan import Plan
from ..pipeline._passes.weighing import Weighing
from ..pipeline._tensors.trees import map_tensors
from ..split._transformers import shifts_labels
from ._compare import TOLERANCES, Outcome, compare, named
from ._peers import run_peers

_STEPS = 2  # the first call of a split model differs from the later ones


def assert_model_splits(
    model: nn.Module,
    inputs: Sequence[Any],
    targets: Sequence[Any] | None = None,
    *,
    num_stages: int = 2,
    tolerance: float | None = None,
    **options: Any,
) -> None:
    """Split copies of the model over threads. Compare losses, gradients, outputs and state with the unsplit ones.

    Raises `AssertionError` at the first difference, and `SplitError` if `split` refuses the model.

    Args:
        model: left unchanged.
        inputs: the micro-batches, as for `step`.
        targets: one for each micro-batch, if there is a `loss_fn`.
        num_stages: how many stages to cut it into.
        tolerance: the error allowed, as a fraction of the largest output or gradient. The default suits the dtype.
        options: keywords for `split`, such as `at`, `loss_fn` or `schedule`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a Module, not {type(model).__name__}")
    if not isinstance(inputs, list | tuple) or not inputs:
        raise TypeError("inputs must be a list of one or more micro-batches")
    if not isinstance(num_stages, int) or num_stages < 1:
        raise ValueError(f"num_stages must be at least 1, not {num_stages!r}")
    copies = [copy.deepcopy((model, inputs, targets, options)) for _ in range(num_stages + 1)]
    peers = [functools.partial(_run_stage, index, num_stages, *copies[index]) for index in range(num_stages)]
    by_stage = run_peers(*peers)
    expected = _run_unsplit(*copies[-1])
    if tolerance is None:
        tolerance = max((TOLERANCES.get(each.dtype, 0.0) for each in model.parameters()), default=0.0)
    for (what, theirs), *ours in zip(expected.items(), *(each.values() for each in by_stage), strict=True):
        context = f"in {what}, the split model differs from the unsplit one (is dropout on? then call eval() first)"
        outputs = {name: value for run in ours for name, value in run.outputs.items()}
        for run in ours:  # each copy of a tied weight has the whole gradient
            compare(Outcome(outputs, theirs.gradients | run.gradients), theirs, tolerance, context)
        if missing := theirs.gradients.keys() - {name for run in ours for name in run.gradients}:
            raise AssertionError(f"no stage has the parameter {min(missing)!r}")


@torch.enable_grad()
def _run_unsplit(model: nn.Module, inputs: Any, targets: Any, options: dict[str, Any]) -> dict[str, Outcome]:
    runs = {}
    for step in range(1, _STEPS + 1):
        plan = Plan({}, len(inputs))
        plan.add_data(targets, None)
        plan.add_inputs(inputs, shifts_labels(model), are_public=True)
        losses, weighing = [], Weighing(plan)
        for number, (batch, target) in enumerate(zip(inputs, targets or [None] * len(inputs), strict=True)):
            loss = _loss(_call(model, batch), target, options.get("loss_fn"))
            weighing.note(number, loss)
            if loss.requires_grad and (share := weighing.share(number)) is not None:
                (loss * share).backward()
            losses.append(loss.detach().reshape(()))
        if not weighing.mean(losses).isfinite():
            raise ValueError("the unsplit model's loss is not finite, so a match would prove nothing")
        runs[f"step {step}"] = Outcome({"the loss": weighing.mean(losses)}, _gradients(dict(model.named_parameters())))
    with torch.no_grad():
        runs["forward()"] = Outcome(_tensors("output", [_call(model, batch) for batch in inputs]), {})
    return runs | {"the state": Outcome(_tensors("state_dict", dict(model.state_dict())), {})}


def _run_stage(
    index: int, count: int, model: nn.Module, inputs: Any, targets: Any, options: dict[str, Any], client: GroupClient
) -> dict[str, Outcome]:
    stage, runs = split(model, client, index, count, **options), {}
    share = set(stage.parameters())
    parameters = {name: each for name, each in model.named_parameters() if each in share}
    for step in range(1, _STEPS + 1):
        loss = stage.step(inputs, targets)
        runs[f"step {step}"] = Outcome({} if loss is None else {"the loss": loss}, _gradients(parameters))
    runs["forward()"] = Outcome(_tensors("output", stage.forward(map_tensors(torch.clone, inputs))), {})
    return runs | {"the state": Outcome(_tensors("state_dict", dict(stage.full_state_dict() or {})), {})}


def _call(model: nn.Module, batch: Any) -> Any:
    batch = map_tensors(torch.clone, batch)
    return model(**batch) if isinstance(batch, Mapping) else model(*batch) if isinstance(batch, tuple) else model(batch)


def _loss(output: Any, target: Any, loss_fn: Callable[[Any, Any], torch.Tensor] | None) -> Any:
    if loss_fn is not None:
        return loss_fn(output, target)
    return output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)


def _gradients(parameters: dict[str, nn.Parameter]) -> dict[str, Any]:
    return {name: None if each.grad is None else each.grad.clone() for name, each in parameters.items()}


def _tensors(root: str, value: Any) -> dict[str, Any]:
    """Without objects such as a cache, of which no stage has the whole."""
    return {name: leaf for name, leaf in named(root, value).items() if isinstance(leaf, torch.Tensor | int | float)}
