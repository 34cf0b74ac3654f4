"""Classes that the program has given functions for, here or in torch's pytree registry."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._torch import pytree_functions
from .base import Kind, Unsendable

CONTAINERS = (list, tuple, dict, OrderedDict)


class _Functions(NamedTuple):
    flatten: Callable[[Any], Any]
    unflatten: Callable[..., Any]
    takes_one: bool
    takes_two: bool


class Registered(Kind):
    label = "type given to register_type"

    def __init__(self) -> None:
        self._functions: dict[type, _Functions] = {}

    def add(self, cls: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]) -> None:
        try:
            signature = inspect.signature(unflatten)
        except ValueError:  # a built-in
            takes_one, takes_two = True, False
        else:
            takes_one, takes_two = _takes(signature, 1), _takes(signature, 2)
        if not (takes_one or takes_two):
            raise TypeError(f"unflatten must take the children and the context that flatten returns, not {signature}")
        self._functions[cls] = _Functions(flatten, unflatten, takes_one, takes_two)

    def covers(self, cls: type) -> bool:
        return type(cls).__hash__ is not None and cls in self._functions

    def open(self, value: Any) -> tuple[Any, Any]:
        functions = self._functions[type(value)]
        result = functions.flatten(value)
        if functions.takes_two and type(result) is tuple and len(result) == 2:
            return result[0], result[1:]
        if not functions.takes_one:
            raise Unsendable(f"has a flatten function that must return (children, context), not {result!r:.80}")
        return result, ()

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return self._functions[cls].unflatten(contents, *context[:1])


class Pytrees(Kind):
    """The context travels as a value. A registered deserialiser is never used, since those import what they read."""

    label = "pytree node"

    def covers(self, cls: type) -> bool:
        return type(cls).__hash__ is not None and cls not in CONTAINERS and pytree_functions(cls) is not None

    def open(self, value: Any) -> tuple[Any, Any]:
        children, context = _functions(type(value))[0](value)
        children = tuple(children)
        if isinstance(value, Mapping) and list(map(id, children)) == [id(value[key]) for key in value]:
            return dict(zip(value, children, strict=True)), context
        return children, context

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return _functions(cls)[1](list(contents.values() if type(contents) is dict else contents), context)


def _functions(cls: type) -> Any:
    return pytree_functions(cls)


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[None] * count)
    except TypeError:
        return False
    return True
