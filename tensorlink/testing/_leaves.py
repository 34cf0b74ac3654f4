"""As pytree's functions, which would not look into a dataclass or a registered type."""

from collections.abc import Callable
from typing import Any

import torch

from .._kinds import Kind, kind_of
from .._torch import pytree


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    def map_leaf(leaf: Any) -> Any:
        if kind := _kind(leaf):
            contents, context = kind.open(leaf)
            return kind.replace(leaf, map_tensors(function, contents), context)
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return pytree.tree_map(map_leaf, value, is_leaf=lambda node: type(node) is torch.Size)  # which it makes a tuple


def named_leaves(value: Any, root: str = "") -> dict[str, Any]:
    leaves: dict[str, Any] = {}
    for path, leaf in pytree.tree_flatten_with_path(value)[0]:
        name, kind = root + pytree.keystr(path), _kind(leaf)
        leaves |= named_leaves(kind.open(leaf)[0], name) if kind else {name: leaf}
    return leaves


def leaves_of(value: Any) -> list[Any]:
    opened = ((leaf, _kind(leaf)) for leaf in pytree.tree_leaves(value))
    return [each for leaf, kind in opened for each in (leaves_of(kind.open(leaf)[0]) if kind else [leaf])]


def _kind(leaf: Any) -> Kind | None:
    kind = kind_of(type(leaf))
    return None if kind is None or kind.is_atomic else kind
