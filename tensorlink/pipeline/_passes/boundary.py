"""Where a stage's autograd graph begins: at the caller's inputs, or at what the stage before has sent."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..._torch import applier
from .._exchange.messages import at
from .._hooks import StepHook
from .._tensors.backward import run_backward
from .._tensors.trees import Path, Tree, are_plain_tensors

Gradients = list[torch.Tensor | None]


class CallersGraph:
    """The history of a step's inputs and targets. Micro-batches may share it, so it gets one pass, at the end."""

    def __init__(self, value: tuple[Any, Any]) -> None:
        self.value: Any = value  # without that history
        self.cuts: list[tuple[torch.Tensor, torch.Tensor]] = []
        batches = [each for part in value if part for each in part]
        if are_plain_tensors(batches) and all(map(operator.attrgetter("is_leaf"), batches)):
            return
        tree = Tree(value, into_objects=False)
        leaves = {path: each.detach().requires_grad_() for path, each in tree.tensors.items() if not each.is_leaf}
        self.cuts = [(tree.tensors[path], leaf) for path, leaf in leaves.items()]
        self.value = tree.replace(leaves) if leaves else value

    def backward(self, hooks: Sequence[StepHook]) -> None:
        roots = [tensor for tensor, leaf in self.cuts if leaf.grad is not None]
        for hook in hooks:
            hook.before_backward(roots, is_final=False)
        run_backward(roots, [leaf.grad for _, leaf in self.cuts if leaf.grad is not None])


def enter(value: Any, places: Sequence[Path], anchor: torch.Tensor, gradients: Gradients) -> Any:
    """The value with tensors at `places` that come from the leaf `anchor`. A backward pass fills in `gradients`."""
    output, target = value
    is_apart = target is None or (type(target) is torch.Tensor and target is not output)
    if type(output) is torch.Tensor and len(places) == 1 and places[0] == (0,) and is_apart:  # needs no walk
        return applier(_Enter)(anchor, [output.detach()], gradients)[0], target
    tree = Tree(value)
    entered = applier(_Enter)(anchor, [at(tree, place).detach() for place in places], gradients)
    return tree.replace(dict(zip(places, entered, strict=True)))


class _Enter(torch.autograd.Function):
    """Its results, unlike leaves that require grad, accept in-place operations."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, tensors: list[torch.Tensor], gradients: Gradients) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        ctx.gradients[:] = gradients
        return None, None, None
