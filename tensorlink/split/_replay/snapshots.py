"""Finds what has changed among the Python objects that some modules can reach, and repeats that on another stage."""

import operator
import types
import weakref
import zlib
from collections import deque
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..._torch.replay import BUFFERS, CHILDREN
from .._cuts.order import is_list
from .._transformers import is_cache, is_cache_class
from .._transformers.capturing import INSTALLED, install_hooks
from .._values import (
    ATOMS,
    Find,
    Indescribable,
    Refer,
    describe,
    is_from_library,
    outline,
    package_of,
    rebuild,
    version,
)

ObjectPath = tuple[Any, ...]  # the key of a root, and then those of attributes and items
ObjectChange = tuple[ObjectPath, str, Any]  # where, how, and the description of the new value

BUILT_IN = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
_OPENED = ("torch", "transformers", "peft")  # other libraries' objects, such as locks and loggers, are not the model's
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_COLLECTIONS = (list, set, deque)
_DEPTH = 6
_MISSING = object()


class Snapshot:
    """Shallow copies of some objects. They keep what they refer to alive, so identity tells what has been replaced.

    Args:
        roots: the objects, under keys that mean the same on every stage.
        deep: the keys of the roots whose contents count too. Of the others, only the attributes do.
        registered: the ids of parameters and buffers, whose changes in place `WeightHoldings` watches.
        children: the names of the submodules to go on to, from a module that is no root.
    """

    def __init__(
        self,
        roots: Mapping[Any, Any],
        deep: Iterable[Any] = (),
        registered: Container[int] = (),
        children: Container[str] = (),
    ) -> None:
        self.roots = roots
        self.paths: dict[int, ObjectPath] = {id(root): (key,) for key, root in reversed(list(roots.items()))}
        self.tensors: list[tuple[ObjectPath, torch.Tensor]] = []
        self.reached: list[Any] = []  # the modules and configs that the contents refer to
        self._registered = registered
        self._children = children
        self._copies: list[tuple[ObjectPath, Any, Any]] = []
        self._stamps: list[tuple[ObjectPath, Any, Any]] = []  # of what has no members to compare
        deep = dict.fromkeys(deep)
        for key, root in roots.items():
            if key in deep:
                self._open((key,), root, _DEPTH)
            else:
                self._copies.append(((key,), vars(root), vars(root).copy()))

    def changed(self) -> list[tuple[ObjectPath, bool]]:
        """The paths, each with whether its object is still the same one and has been changed in place."""
        found = []
        for path, now, then in self._copies:
            if type(then) is not dict:
                if len(now) != len(then) or not all(map(operator.is_, now, then)):
                    found.append((path, True))
            elif list(now) != list(then) or not all(map(operator.is_, now.values(), then.values())):
                keys = [key for key in then | now if now.get(key, _MISSING) is not then.get(key, _MISSING)]
                if keys and all(type(key) in ATOMS for key in keys):
                    found += [((*path, key), False) for key in keys]
                else:
                    found.append((path, True))
        return found + [(path, True) for path, value, stamp in self._stamps if _stamp(value) != stamp]

    def stamp_of(self, path: ObjectPath) -> Any:
        return next(stamp for each, _, stamp in self._stamps if each == path)

    def describe(self, path: ObjectPath, is_in_place: bool, refer: Refer) -> ObjectChange:
        """The present value at that path. Raises `Indescribable`."""

        def refer_or_point(value: Any) -> Any:
            known = None if isinstance(value, torch.Tensor) else self.paths.get(id(value))
            return ("path", known) if known and follow(self.roots, known) is value else refer(value)

        value = follow(self.roots, path)
        if value is _MISSING:
            return path, "delete", None
        if not is_in_place:
            return path, "set", describe(value, refer_or_point)
        if isinstance(value, torch.Tensor | np.ndarray):
            return path, "fill", describe(value, refer)
        if isinstance(value, (dict, *_COLLECTIONS)):
            return path, "fill", describe(list(value.items() if isinstance(value, dict) else value), refer_or_point)
        raise Indescribable(type(value).__name__)

    def _open(self, path: ObjectPath, value: Any, depth: int) -> None:
        if isinstance(value, torch.Tensor):
            if id(value) not in self._registered:
                self.tensors.append((path, value))
                self._stamps.append((path, value, _stamp(value)))
            return
        if isinstance(value, nn.Module):
            self._open_module(path, value, depth)
            return
        members = _members(value)
        if members is None:
            if isinstance(value, np.ndarray | torch.Generator | bytearray) or hasattr(type(value), "__slots__"):
                self._stamps.append((path, value, _stamp(value)))
            return
        if isinstance(value, (dict, tuple, *_COLLECTIONS)) or is_cache_class(type(value)):
            pass
        elif is_from_library(type(value)):  # a tokenizer, say, has too much inside
            if package_of(type(value)) not in _OPENED:
                return
            self.reached.append(value)
            depth = min(depth, 2 if type(value).__name__.endswith("Config") else 0)
        if isinstance(members, (dict, *_COLLECTIONS)):
            self._copies.append((path, members, dict(members) if isinstance(members, dict) else list(members)))
        if not isinstance(members, set):
            self._go_on(path, list(members.items() if isinstance(members, dict) else enumerate(members)), depth)

    def _open_module(self, path: ObjectPath, module: nn.Module, depth: int) -> None:
        attributes = vars(module)
        self._copies.append((path, attributes, attributes.copy()))
        self._go_on(path, [item for item in attributes.items() if item[0] not in BUILT_IN], depth)
        if buffers := attributes[BUFFERS]:
            self._open((*path, BUFFERS), buffers, 1)
        else:
            self._copies.append(((*path, BUFFERS), buffers, {}))
        is_container = is_list(module) or isinstance(module, nn.ModuleDict)
        if len(path) > 1 or type(path[0]) is not int:
            self.reached.append(module)
            children = [item for item in attributes[CHILDREN].items() if is_container or item[0] in self._children]
            self._go_on((*path, CHILDREN), children, depth)

    def _go_on(self, path: ObjectPath, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for key, value in items if depth else ():
            if type(value) in ATOMS or type(key) not in ATOMS or isinstance(value, _CODE) or is_cache(value):
                continue
            if isinstance(value, torch.Tensor):  # under each of its names
                self._open((*path, key), value, 0)
            elif id(value) not in self.paths:
                self.paths[id(value)] = (*path, key)
                self._open((*path, key), value, depth - 1)
            elif isinstance(value, nn.Module) or type(value).__name__.endswith("Config"):
                self.reached.append(value)


def follow(roots: Mapping[Any, Any], path: ObjectPath) -> Any:
    value = roots.get(path[0], _MISSING)
    for key in path[1:]:
        members = _members(value)
        try:
            value = members.get(key, _MISSING) if isinstance(members, dict) else members[key]
        except (LookupError, TypeError):
            return _MISSING
    return value


def repeat(roots: Mapping[Any, Any], changes: Iterable[ObjectChange], find: Find, has_values: bool = True) -> None:
    """Without `has_values`, as in a replay, a tensor that was changed in place is replaced."""

    def find_or_follow(description: Any) -> Any:
        return follow(roots, description[1]) if description[0] == "path" else find(description)

    # The paths are those from before the changes, so all are followed first.
    steps = [
        (
            follow(roots, path[:-1]) if path[:-1] else None,
            path[-1],
            follow(roots, path),
            how,
            rebuild(new, find_or_follow),
        )
        for path, how, new in changes
    ]
    for holder, key, old, how, value in steps:
        if key == INSTALLED:
            install_hooks(holder)
        elif how == "delete":
            if old is not _MISSING:
                del _members(holder)[key]
        elif how == "set" or (isinstance(old, torch.Tensor) and not has_values):
            _members(holder)[key] = value
        elif isinstance(old, torch.Tensor | np.ndarray):
            old[...] = value
        else:
            old.clear()
            (old.update if isinstance(old, dict | set) else old.extend)(value)


def can_replace(roots: Mapping[Any, Any], path: ObjectPath) -> bool:
    return len(path) > 1 and not isinstance(_members(follow(roots, path[:-1])), tuple)


def _members(value: Any) -> Any:
    if isinstance(value, (dict, tuple, *_COLLECTIONS)):
        return value
    if isinstance(value, types.MethodType):
        return (value.__self__,)
    if isinstance(value, weakref.ref):
        return (value(),)
    return attributes if type(attributes := getattr(value, "__dict__", None)) is dict else None


def _stamp(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return version(value)
    if isinstance(value, torch.Generator):
        return zlib.crc32(value.get_state().numpy().tobytes())
    if isinstance(value, bytearray):
        return bytes(value)
    return outline(value, _Same)


def state_of(generator: torch.Generator) -> int:
    stamp: int = _stamp(generator)
    return stamp


class _Same:
    """Equal for one tensor at one version."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor is other._tensor and self._version == other._version

    def __repr__(self) -> str:
        return f"{id(self._tensor)} {self._version}"
