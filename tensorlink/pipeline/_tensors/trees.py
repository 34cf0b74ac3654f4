"""Finds and replaces the tensors in a nested value. Unlike a pytree, it keeps what is one object one object."""

import contextlib
import copy
import enum
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ... import GroupClient
from ..._kinds import REGISTERED, Unsendable, kind_of
from ..._torch import pytree

Path = tuple[int | str, ...]  # positions in containers, and names of attributes
_Make = Callable[[list[Any]], Any]  # from other children, a node like the one that was opened

_ATOMS = (
    *(types.NoneType, int, float, complex, str, bytes, enum.Enum, torch.Size, torch.dtype, torch.device),
    *(type, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module, GroupClient),
)


class Tree:
    """A value, with each of its tensors under the first path that leads to it.

    With `into_objects=False`, whatever is neither a pytree container nor registered is left closed.
    """

    def __init__(self, value: Any, into_objects: bool = True) -> None:
        self.value = value
        self.tensors: dict[Path, torch.Tensor] = {}
        self.repeats: dict[Path, Path] = {}  # the later paths to an object, each with the first
        self._into_objects = into_objects
        self._opened: list[tuple[Path, Any, dict[Any, Any], _Make]] = []  # each node after those inside it
        if isinstance(value, torch.Tensor):
            self.tensors[()] = value
        elif type(value) is tuple and len(value) == 2 and type(value[0]) is torch.Tensor and value[1] is None:
            self.tensors[0,] = value[0]  # what most stages send, which needs no walk
            self._opened.append(((), value, {0: value[0], 1: None}, tuple))
        elif not isinstance(value, _ATOMS):
            self._visit(value, (), {id(value): ()})

    def trainable(self) -> dict[Path, torch.Tensor]:
        """The tensors that a backward pass can start from."""
        found = {}
        for path, tensor in self.tensors.items() if torch.is_grad_enabled() else ():
            if tensor.requires_grad:
                found[path] = tensor
        return found

    def replace(self, tensors: Mapping[Path, torch.Tensor], copy_all: bool = False) -> Any:
        """The value with other tensors at some paths. What holds none of them is copied only with `copy_all`."""
        built: dict[Path, Any] = {**self.tensors, **tensors}
        for path, node, children, make in self._opened:
            new, is_changed = [], copy_all
            for key, child in children.items():
                place = (*path, key)
                new.append(built.get(self.repeats.get(place, place), child))
                is_changed |= new[-1] is not child
            built[path] = make(new) if is_changed else node
        return built.get((), self.value)

    def _visit(self, node: Any, path: Path, seen: dict[int, Path]) -> None:
        """The ids in `seen` are not used again, because `_opened` keeps what was made to open a node."""
        kind: Any = type(node)
        children, make = (dict(enumerate(node)), kind) if kind is tuple or kind is list else self._open(node)
        for key, child in children.items():
            is_tensor = isinstance(child, torch.Tensor)  # first, since it takes long to rule out all atoms
            if not is_tensor and isinstance(child, _ATOMS):
                continue
            place = (*path, key)
            if not isinstance(child, tuple) and (first := seen.setdefault(id(child), place)) is not place:
                self.repeats[place] = first
            elif is_tensor:
                self.tensors[place] = child
            else:
                self._visit(child, place, seen)
        self._opened.append((path, node, children, make))

    def _open(self, node: Any) -> tuple[dict[Any, Any], _Make]:
        kind = type(node)
        if kind is dict:
            return dict(enumerate(node.values())), lambda new: dict(zip(node, new, strict=True))
        # As `send` opens it, so that a path means the same on the next stage.
        if (way := kind_of(kind)) and not way.is_atomic and (self._into_objects or way is REGISTERED):
            with contextlib.suppress(Unsendable):
                contents, context = way.open(node)
                return {0: contents}, lambda new: way.replace(node, new[0], context)
        if not pytree.tree_is_leaf(node):
            children, structure = pytree.tree_flatten(node, is_leaf=lambda each: each is not node)
            return dict(enumerate(children)), structure.unflatten
        if not self._into_objects:
            return {}, lambda _: node
        contents = _contents(node)
        return contents, lambda new: _copy_with(node, dict(zip(map(id, contents.values()), new, strict=True)))


def are_plain_tensors(values: Iterable[Any]) -> bool:
    """Most micro-batches are, and then need no walk."""
    return set(map(type, values)) <= {torch.Tensor}


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is of no subclass, and its shape and strides say where its elements are."""
    return type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any, into_objects: bool = True) -> Any:
    """A copy with the function's result in place of each tensor."""
    tree = Tree(value, into_objects)
    return tree.replace(dict(zip(tree.tensors, map(function, tree.tensors.values()), strict=True)), copy_all=True)


def copy_of(value: Any, into_objects: bool = False) -> Any:
    """A copy that can be changed in place. Gradients flow back through it."""
    return value.clone() if isinstance(value, torch.Tensor) else map_tensors(torch.clone, value, into_objects)


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping | list | tuple):
        return dict(enumerate(node.values() if isinstance(node, Mapping) else node))
    if isinstance(node, set | frozenset):  # its order will be another, so no path to a member must hold there
        return {f"member {id(member)}": member for member in node}
    members = (item for kind in type(node).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return {
        name: getattr(node, name) for name in sorted([*getattr(node, "__dict__", ()), *slots]) if hasattr(node, name)
    }


def _copy_with(node: Any, children: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(node, children)
    except TypeError:  # a lock, a file or a generator, of which there can be only one
        return node
