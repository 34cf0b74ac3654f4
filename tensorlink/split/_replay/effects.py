"""What a unit does apart from returning a value. The stages that skip the unit would miss it."""

import contextvars
import dis
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..._torch import buffer_slots, has_forward_hooks, is_compiled
from .._errors import SplitError
from .._transformers import is_cache, is_read_only
from .._values import ATOMS, Indescribable, checksum, describe, is_from_library, outline, rebuild, version

_BUILT_IN = frozenset([*vars(nn.Module()), "forward", "_compiled_call_impl"])
_IMMUTABLE = (torch.Tensor, torch.dtype, torch.device, nn.Module, enum.Enum, type, slice, range)

Reader = Callable[[], Any]


class Effects:
    """A change to an attribute is repeated on the later stages. One to a global variable is refused.

    Args:
        modules: the unit, and then those inside it.
        outer: the modules around the units, which a unit may have a reference to.
    """

    def __init__(self, name: str, modules: list[nn.Module], outer: list[nn.Module]) -> None:
        self.name = name
        self._is_compiled = any(map(is_compiled, modules))
        self._inner = modules if is_compiled(modules[0]) else modules[1:]
        self._watched = [each for each in modules if not type(each).__module__.startswith("torch.")]
        self._custom = [each for each in self._watched if not is_from_library(type(each))]
        self._watched += [each for each in outer if not is_from_library(type(each))]
        # A buffer that appears only in a forward pass counts as an attribute.
        self._known = [
            {key for key, _ in each.named_buffers(recurse=False, remove_duplicate=False)} for each in self._watched
        ]
        self._globals: dict[str, Reader] = {}
        kinds: list[Any] = [type(each) for each in modules]
        for kind in kinds:
            self._globals |= _globals_of_class(kind)

    def can_be_skipped(self, args: Any, kwargs: Any) -> bool:
        """Otherwise the later stages must replay its code, to run its hooks or to change its arguments."""
        has_hooks = any(map(has_forward_hooks, self._inner))
        if not has_hooks and not _may_change((args, *kwargs.values())):
            return True
        if self._is_compiled:
            raise SplitError(
                f"{self.name!r} is compiled, and has forward hooks inside or an argument that it could change. "
                "The later stages would miss that. Pass tuples in place of lists, or do not compile it"
            )
        return False

    def state(self) -> Any:
        """What the unit may read. If a later stage has another, the earlier one has missed a change."""
        if not self._custom:
            return None
        values = [value for module in self._custom for key, value in vars(module).items() if key not in _BUILT_IN]
        return outline([*values, *(read() for read in self._globals.values())], checksum)

    def before(self) -> Any:
        attributes = self._attributes()
        return attributes, self._contents(), {name: outline(read(), _identity) for name, read in self._globals.items()}

    def since(self, before: Any, refer: Callable[[Any], Any]) -> list[Any]:
        attributes, contents, variables = before
        for name, read in self._globals.items():
            if outline(read(), _identity) != variables[name]:
                raise SplitError(
                    f"{self.name!r} changes the global variable {name!r}, which the later stages would miss. "
                    "Return the value, or keep it in an attribute of the module"
                )
        contents_now, changes = self._contents(), []
        for number, (module, old, new) in enumerate(zip(self._watched, attributes, self._attributes(), strict=True)):
            if not contents and old.keys() == new.keys() and all(map(operator.is_, old.values(), new.values())):
                continue
            changes += [(number, key, "delete", None) for key in old.keys() - new.keys()]
            for key, value in new.items():
                is_same = old.get(key, self) is value
                if not is_same or (contents and contents.get((module, key)) != contents_now.get((module, key))):
                    description = self._describe(key, value, is_same, refer)
                    changes.append((number, key, "update" if is_same else "set", description))
        return changes

    def repeat(self, changes: Any, find: Callable[[Any], Any]) -> None:
        for number, key, how, description in changes:
            module, value = self._watched[number], rebuild(description, find)
            attributes: dict[str, Any] = buffer_slots(module) if key in buffer_slots(module) else vars(module)
            if how == "delete":
                attributes.pop(key, None)
            elif how == "set":
                attributes[key] = value
            elif isinstance(old := _inside(attributes[key]), list):
                old[:] = value
            else:
                old.clear()
                old.update(value)

    def _attributes(self) -> list[dict[str, Any]]:
        return [
            vars(module) | {key: each for key, each in buffer_slots(module).items() if key not in known}
            for module, known in zip(self._watched, self._known, strict=True)
        ]

    def _contents(self) -> dict[tuple[nn.Module, str], Any]:
        return {
            (module, key): outline(value, _identity)
            for module in self._custom
            for key, value in vars(module).items()
            if key not in _BUILT_IN and type(value) not in ATOMS
        }

    def _describe(self, key: str, value: Any, is_in_place: bool, refer: Callable[[Any], Any]) -> Any:
        try:
            return describe(_inside(value) if is_in_place else value, refer)
        except Indescribable as error:
            raise SplitError(
                f"{self.name!r} changes an attribute {key!r} that holds a {error}, and the later stages cannot "
                "follow that. Assign tensors or plain data to it, or keep the state in a buffer"
            ) from None


def _may_change(value: Any) -> bool:
    """Whether a unit could leave something in this argument."""
    if isinstance(value, tuple):
        return any(map(_may_change, value))
    if type(value) in ATOMS or isinstance(value, _IMMUTABLE) or is_cache(value):
        return False
    return not (is_from_library(type(value)) and is_read_only(value))


def _inside(value: Any) -> Any:
    if isinstance(value, list | dict | set):
        return value
    if isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        raise Indescribable(type(value).__name__)
    return vars(value)


def _identity(tensor: torch.Tensor) -> Any:
    return id(tensor), version(tensor)


def _is_ours(thing: Any) -> bool:
    package = (getattr(thing, "__module__", None) or getattr(thing, "__name__", "")).partition(".")[0]
    return not is_from_library(thing) and package not in (*sys.stdlib_module_names, "numpy", "torch", "einops")


@functools.lru_cache(maxsize=256)
def _globals_of_class(kind: Any) -> dict[str, Reader]:
    return dict(_globals_of(kind.__name__, lambda: kind, frozenset(["forward"]), set()))


def _globals_of(name: str, read: Reader, names: frozenset[str], seen: set[Any]) -> Iterator[tuple[str, Reader]]:
    """The variables that code can reach from a value, where `names` are the attributes that it mentions."""
    value = read()
    value = getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
    if isinstance(value, contextvars.ContextVar):
        yield name, lambda: value.get(None)
    elif isinstance(value, type | types.ModuleType):
        for scope in filter(_is_ours, getattr(value, "__mro__", [value])):
            for key in sorted(names & vars(scope).keys()):
                if (scope, key) not in seen:
                    seen.add((scope, key))
                    member = functools.partial(vars(scope).get, key)
                    yield from _globals_of(f"{scope.__name__}.{key}", member, names, seen)
                    if isinstance(function := member(), types.FunctionType):  # what it reaches through `self`
                        yield from _globals_of(name, read, _names_in(inspect.unwrap(function).__code__), seen)
    elif isinstance(value, types.FunctionType):
        function = inspect.unwrap(value)
        if _is_ours(function) and function not in seen and isinstance(function, types.FunctionType):
            seen.add(function)
            for key, member in _variables_of(function):
                yield from _globals_of(key, member, _names_in(function.__code__), seen)
    elif not isinstance(value, nn.Module | property | types.BuiltinFunctionType):
        yield name, read


def _variables_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    for key in dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL")):
        yield key, functools.partial(function.__globals__.get, key)
    for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield key, functools.partial(_content_of, cell)


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _codes(code: types.CodeType) -> list[types.CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, types.CodeType) for each in _codes(inner))]


def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in _codes(code) for name in each.co_names)
