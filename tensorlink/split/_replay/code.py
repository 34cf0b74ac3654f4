"""What a module's code can reach, as far as its bytecode shows: global variables, and attributes by name."""

import contextvars
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._values import is_from_library

Reader = Callable[[], Any]


@functools.lru_cache(maxsize=256)
def names_read_by(kind: Any) -> frozenset[str]:
    """The attributes, of any object, that the class's `forward` reads, and the methods and functions that it calls."""
    seen: set[Any] = set()
    for _ in _globals_of(kind.__name__, lambda: kind, frozenset(["forward"]), seen):
        pass
    names, functions = set(), [*_methods(kind, "forward"), *(each for each in seen if type(each) is types.FunctionType)]
    for function in functions:
        for step in (step for code in _codes(function.__code__) for step in dis.get_instructions(code)):
            is_read = step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")  # a constant may go to `getattr`
            if is_read and type(step.argval) is str and step.argval not in names:
                names.add(step.argval)
                functions += _methods(kind, step.argval)
    return frozenset(names)


def names_set_by(kind: Any, method: str, kinds: Iterable[Any]) -> set[str]:
    """The attributes that a method of the program's own assigns, and the methods of `kinds` that it calls by name."""
    names, called, functions = set(), {method, "forward"}, _methods(kind, method)
    for function in filter(_is_ours, functions):
        for step in (step for code in _codes(function.__code__) for step in dis.get_instructions(code)):
            if step.opname == "STORE_ATTR":
                names.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in called:
                called.add(step.argval)
                functions += [each for other in kinds for each in _methods(other, step.argval)]
    return names


def _methods(kind: Any, name: str) -> list[types.FunctionType]:
    found = (inspect.unwrap(vars(base)[name]) for base in kind.__mro__ if callable(vars(base).get(name)))
    return [each for each in found if isinstance(each, types.FunctionType)]


def _is_ours(thing: Any) -> bool:
    package = (getattr(thing, "__module__", None) or getattr(thing, "__name__", "")).partition(".")[0]
    return not is_from_library(thing) and package not in (*sys.stdlib_module_names, "numpy", "torch", "einops")


@functools.lru_cache(maxsize=256)
def globals_of_class(kind: Any) -> dict[str, Reader]:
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
    elif not isinstance(value, property | types.BuiltinFunctionType):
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
