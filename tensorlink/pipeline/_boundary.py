"""Where a stage's autograd graph begins. Tensors of a nested value are named by their places among its leaves."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._torch import pytree, version_of

Gradients = Sequence[torch.Tensor | None]
Watch = Callable[[list[torch.Tensor]], None] | None  # is shown the roots before a backward pass


def trainable(value: Any) -> dict[int, torch.Tensor]:
    """The tensors of `value` that a backward pass can start from, by place."""
    leaves = enumerate(pytree.tree_leaves(value) if torch.is_grad_enabled() else ())
    return {place: leaf for place, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad}


def copy_of(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


class InputCopier:
    """Chunks of one tensor share a version counter, so autograd takes a change to one for a change to all.

    Copies avoid that. They stop after a step in which the module has left them all alone.
    """

    def __init__(self, always: bool) -> None:
        self._copying = True
        self._seen_change = always

    def take(self, value: Any) -> Any:
        return copy_of(value) if self._copying else value

    def inspect(self, taken: Any) -> None:
        if torch.compiler.is_compiling():  # where versions cannot be read
            self._seen_change = True
        elif self._copying and not self._seen_change:
            self._seen_change = any(
                version_of(leaf) for leaf in pytree.tree_leaves(taken) if isinstance(leaf, torch.Tensor)
            )

    def end_step(self) -> None:
        self._copying = self._seen_change


def run_backward(roots: list[torch.Tensor], seeds: list[torch.Tensor], watch: Watch) -> None:
    if watch:
        watch(roots)
    with contextlib.ExitStack() as stack:
        for kind in {root.device.type for root in roots}:  # the caller's autocast is meant for forward passes
            stack.enter_context(torch.autocast(kind, enabled=False))
        torch.autograd.backward(roots, seeds)


class CallersGraph:
    """The history of a step's inputs and targets. Micro-batches may share it, so it gets one pass, at the end."""

    def __init__(self) -> None:
        self._cuts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def cut(self, value: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._cut, value)

    def backward(self, watch: Watch) -> None:
        reached = [(tensor, leaf.grad) for tensor, leaf in self._cuts if leaf.grad is not None]
        if reached:
            run_backward([tensor for tensor, _ in reached], [gradient for _, gradient in reached], watch)

    def _cut(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_leaf:
            return tensor
        leaf = tensor.detach().requires_grad_()
        self._cuts.append((tensor, leaf))
        return leaf


def enter(value: Any, places: Sequence[int]) -> tuple[Any, Gradients]:
    """`value`, requiring grad at `places`, and the list into which a backward pass will put those gradients."""
    gradients: list[torch.Tensor | None] = [None] * len(places)
    if not places:
        return value, gradients
    leaves, structure = pytree.tree_flatten(value)
    anchor = torch.zeros((), requires_grad=True)
    entered = _Enter.apply(anchor, [leaves[place].detach() for place in places], gradients)  # type: ignore[no-untyped-call]
    for place, tensor in zip(places, entered, strict=True):
        leaves[place] = tensor
    return pytree.tree_unflatten(leaves, structure), gradients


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
