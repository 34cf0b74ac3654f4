"""Where a stage's autograd graph begins: at the caller's inputs, or at what the stage before has sent."""

from collections.abc import Sequence
from typing import Any

import torch

from .._exchange.messages import Gradients, at
from .._tensors.backward import Watch, run_backward
from .._tensors.trees import Path, Tree


class CallersGraph:
    """The history of a step's inputs and targets. Micro-batches may share it, so it gets one pass, at the end."""

    def __init__(self) -> None:
        self._cuts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __bool__(self) -> bool:
        return bool(self._cuts)

    def cut(self, value: Any) -> Any:
        tree = Tree(value, into_objects=False)
        leaves = {path: each.detach().requires_grad_() for path, each in tree.tensors.items() if not each.is_leaf}
        self._cuts += [(tree.tensors[path], leaf) for path, leaf in leaves.items()]
        return tree.replace(leaves) if leaves else value

    def backward(self, watch: Watch) -> None:
        reached = [(tensor, leaf.grad) for tensor, leaf in self._cuts if leaf.grad is not None]
        if reached:
            roots = [tensor for tensor, _ in reached]
            watch(roots)
            run_backward(roots, [gradient for _, gradient in reached])


class Entry:
    """Makes a received value require grad at `places`. A backward pass then leaves those gradients here."""

    def __init__(self, places: Sequence[Path]) -> None:
        self._places = places
        self.gradients: list[torch.Tensor | None] = [None] * len(places)
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)  # the leaf that those tensors come from

    def admit(self, value: Any) -> Any:
        if not self._places:
            return value
        tree = Tree(value)
        tensors = [at(tree, place).detach() for place in self._places]
        entered = _Enter.apply(self.anchor, tensors, self.gradients)  # type: ignore[no-untyped-call]
        return tree.replace(dict(zip(self._places, entered, strict=True)))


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
