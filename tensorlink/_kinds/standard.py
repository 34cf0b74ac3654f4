"""The classes of Python and torch that every process has."""

import operator
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch

from .base import Kind, Setter, Unsendable

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_BUILT_IN = bool, int, float, complex, str, bytes, tuple, list, set, frozenset, dict, OrderedDict, Counter, deque
_FACTORIES: dict[str | None, Any] = {None: None} | {factory.__name__: factory for factory in _BUILT_IN}


class Collections(Kind):
    label = "collection"
    is_standard = is_atomic = True

    def covers(self, cls: type) -> bool:
        return cls is torch.Size or cls is set or cls is frozenset

    def open(self, value: Any) -> tuple[Any, Any]:
        return tuple(value), None

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        built = cls(contents)
        if len(built) != len(contents):
            raise ValueError("some of its members are equal here")
        return built


class Constants(Kind):
    label = "constant"
    is_standard = is_atomic = True

    def covers(self, cls: type) -> bool:
        return cls is torch.dtype or cls is torch.device

    def open(self, value: Any) -> tuple[Any, Any]:
        return str(value), None

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        return _DTYPES[contents] if cls is torch.dtype else torch.device(str.__str__(contents))


class Tallies(Kind):
    """A default factory is code, so only a few built-in ones travel."""

    label = "Counter or defaultdict"
    is_standard = True

    def covers(self, cls: type) -> bool:
        return cls is Counter or cls is defaultdict

    def open(self, value: Any) -> tuple[Any, Any]:
        factory = getattr(value, "default_factory", None)
        name = getattr(factory, "__name__", None)
        if _FACTORIES.get(name) is not factory:
            raise Unsendable(f"is a defaultdict whose factory {factory!r:.80} is no built-in type; send dict(value)")
        return dict(value), name

    def build(self, cls: Any, contents: Any, context: Any) -> Any:
        built: Any = Counter() if cls is Counter else defaultdict(_FACTORIES[context])
        dict.update(built, contents.items())
        return built

    def setter(self, cls: Any) -> Setter:
        return operator.setitem
