"""What a unit does apart from returning a value. The stages that skip the unit would miss it."""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._torch import is_compiled
from ..._torch.replay import BUFFERS, forward_hooks, has_global_forward_hooks, next_hook_number
from .._errors import SplitError, label
from .._transformers import is_cache, is_read_only
from .._transformers.capturing import is_capturing, is_capturing_hook
from .._values import ATOMS, Find, Indescribable, Refer, is_from_library, outline, package_of
from .code import Reader, globals_of_class, names_read_by
from .generators import Generators
from .references import Configs
from .snapshots import BUILT_IN, ObjectChange, ObjectPath, Snapshot, can_replace, follow, repeat

_IMMUTABLE = (torch.Tensor, torch.dtype, torch.device, nn.Module, enum.Enum, type, slice, range)


class Effects:
    """A change to an object that a unit can reach is repeated on the later stages. One to a global is refused.

    The modules of libraries assign only to their own attributes and to their config. Others may do anything.

    Args:
        modules: the unit, and then those inside it.
        outer: the modules around the units, with the model first, which a unit may have a reference to.
        registered: the ids of the model's parameters and buffers.
    """

    def __init__(self, name: str, modules: list[nn.Module], outer: list[nn.Module], registered: dict[int, str]) -> None:
        self.name = name
        self._modules = modules
        self._outer = outer
        self._registered = registered
        self._is_compiled = any(map(is_compiled, modules))
        self._inner = modules if is_compiled(modules[0]) else modules[1:]
        self._custom = [each for each in modules if not is_from_library(type(each))]
        watched = modules if self._custom else [each for each in modules if package_of(type(each)) != "torch"]
        self._roots: dict[Any, Any] = dict(
            enumerate([*watched, *Configs(modules).all, *(outer if self._custom else ())])
        )
        # A buffer that appears only in a forward pass counts as an attribute.
        self._buffers = {
            (number, BUFFERS, key)
            for number, each in enumerate(watched)
            for key, _ in each.named_buffers(recurse=False, remove_duplicate=False)
        }
        self._own_hooks: set[int] = set()  # which the unit has registered inside itself, and so count as its code
        self._globals: dict[str, Reader] = {}
        self._names: set[str] = set()
        kinds: list[Any] = [type(each) for each in modules]
        for kind in kinds:
            self._globals |= globals_of_class(kind)
            self._names |= names_read_by(kind) if self._custom else set()

    def can_be_skipped(self, args: Any, kwargs: Any) -> bool:
        """Otherwise the later stages must replay its code, to run its hooks or to change its arguments."""
        if not self._has_hooks() and not _may_change((args, *kwargs.values())):
            return True
        if self._is_compiled:
            raise SplitError(
                f"{self.name!r} is compiled, and has forward hooks inside or an argument that it could change. "
                "The later stages would miss that. Pass tuples in place of lists, or do not compile it"
            )
        return False

    def state(self, of_tensor: Callable[[torch.Tensor], Any], args: Any = (), kwargs: Any = None) -> Any:
        """What the unit may read. If a later stage has another, the earlier one has missed a change."""
        if not self._custom:
            return None
        values = [value for module in self._custom for key, value in vars(module).items() if key not in BUILT_IN]
        values += [read() for read in self._globals.values()]
        if not all(type(each) in ATOMS for each in values) or _objects_in(args, kwargs):
            own = {key: root for key, root in self._roots_for(args, kwargs).items() if not self._is_outer(root)}
            for each in Snapshot(own, own, self._registered, self._names).reached:
                values += [value for key, value in vars(each).items() if key in self._names and key not in BUILT_IN]
        return outline(values, of_tensor)

    def before(self, args: Any, kwargs: Any) -> tuple[Snapshot, int]:
        roots = self._roots_for(args, kwargs)
        return Snapshot(roots, roots if self._custom else (), self._registered, self._names), next_hook_number()

    def since(self, before: tuple[Snapshot, int], refer: Refer, generators: Generators) -> list[ObjectChange]:
        snapshot, first_hook = before
        if next_hook_number() != first_hook:
            self._check_new_hooks(first_hook)
        for name, read in self._globals.items():
            old, new = snapshot.roots.get(name), read()
            if new is not old and (type(new) not in ATOMS or new != old):
                raise self._changes_global(name)
        changes: list[ObjectChange] = []
        for path, is_in_place in snapshot.changed():
            if path[0] in self._globals:
                raise self._changes_global(path[0])
            if is_in_place and isinstance(value := follow(snapshot.roots, path), torch.Generator):
                generators.meet(value, snapshot.stamp_of(path))
                changes.append((path, "draw", None))
            elif path not in self._buffers:
                changes.append(self._describe(snapshot, path, is_in_place, refer))
        return changes

    def repeat(self, changes: Any, args: Any, kwargs: Any, find: Find, generators: Generators) -> None:
        roots = self._roots_for(args, kwargs)
        for path in (path for path, how, _ in changes if how == "draw"):
            generators.meet(follow(roots, path))
        repeat(roots, [each for each in changes if each[1] != "draw"], find, has_values=False)

    def find(self, path: ObjectPath, args: Any, kwargs: Any) -> Any:
        return follow(self._roots_for(args, kwargs), path)

    def _roots_for(self, args: Any, kwargs: Any) -> dict[Any, Any]:
        if not self._custom:
            return self._roots
        return self._roots | _objects_in(args, kwargs) | {name: read() for name, read in self._globals.items()}

    def _is_outer(self, root: Any) -> bool:
        return any(root is each for each in self._outer)

    def _has_hooks(self) -> bool:
        hooks = [hook for each in self._inner for hook in forward_hooks(each) if hook.number not in self._own_hooks]
        if hooks and (not all(is_capturing_hook(each.function) for each in hooks) or is_capturing()):
            return True
        return bool(self._inner) and has_global_forward_hooks()

    def _check_new_hooks(self, first: int) -> None:
        inside = set(self._inner)
        for name, module in self._outer[0].named_modules():
            for hook in forward_hooks(module):
                if hook.number < first or is_capturing_hook(hook.function):
                    continue
                if module not in inside:
                    raise SplitError(
                        f"{self.name!r} registers a hook on {label(name)} in its forward, which the later stages would "
                        "miss. Register it before the first call, on every stage"
                    )
                self._own_hooks.add(hook.number)

    def _changes_global(self, name: str) -> SplitError:
        return SplitError(
            f"{self.name!r} changes the global variable {name!r}, which the later stages would miss. "
            "Return the value, or keep it in an attribute of the module"
        )

    def _describe(self, snapshot: Snapshot, path: ObjectPath, is_in_place: bool, refer: Refer) -> ObjectChange:
        try:
            is_tensor = isinstance(follow(snapshot.roots, path), torch.Tensor)
            if is_in_place and is_tensor and not can_replace(snapshot.roots, path):
                raise Indescribable("tuple")
            return snapshot.describe(path, is_in_place, refer)
        except Indescribable as error:
            key = next((key for key in path[1:] if type(key) is str), path[-1])
            raise SplitError(
                f"{self.name!r} changes an attribute {key!r} that holds a {error}, and the later stages cannot "
                "follow that. Assign tensors or plain data to it, or keep the state in a buffer"
            ) from None


def _objects_in(args: Any, kwargs: Any) -> dict[Any, Any]:
    """The modules and configs among a unit's arguments. Any other object there has its code replayed."""
    found: dict[Any, Any] = {}
    unvisited = [*args, *(kwargs or {}).values()]
    for value in unvisited:
        if type(value) is tuple:
            unvisited += value
        elif isinstance(value, nn.Module) or (is_from_library(type(value)) and is_read_only(value)):
            found["argument", len(found)] = value
    return found


def _may_change(value: Any) -> bool:
    """Whether a unit could leave something in this argument."""
    if isinstance(value, tuple):
        return any(map(_may_change, value))
    if type(value) in ATOMS or isinstance(value, _IMMUTABLE) or is_cache(value):
        return False
    return not (is_from_library(type(value)) and is_read_only(value))
