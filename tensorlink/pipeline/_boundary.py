"""Where a stage's autograd graph begins. Tensors of a nested value are named by their places among its leaves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

Gradients = Sequence[torch.Tensor | None]


def trainable(value: Any) -> dict[int, torch.Tensor]:
    """The tensors of `value` that a backward pass can start from, by place."""
    leaves = enumerate(tree_leaves(value) if torch.is_grad_enabled() else ())
    return {place: leaf for place, leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad}


def enter(value: Any, places: Sequence[int]) -> tuple[Any, Gradients]:
    """`value`, requiring grad at `places`, and the list into which a backward pass will put those gradients."""
    gradients: list[torch.Tensor | None] = [None] * len(places)
    if not places:
        return value, gradients
    leaves, structure = tree_flatten(value)
    anchor = torch.zeros((), requires_grad=True)
    entered = _Enter.apply(anchor, [leaves[place].detach() for place in places], gradients)  # type: ignore[no-untyped-call]
    for place, tensor in zip(places, entered, strict=True):
        leaves[place] = tensor
    return tree_unflatten(leaves, structure), gradients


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
