"""Values as they travel with a pass: described in plain data, with their tensors beside that."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._kinds import Name, name_of
from ..._kinds.names import find as find_class
from .._errors import SplitError
from .._placeholders import Placeholder, placeholder_error
from .._replay.references import Configs
from .._transformers import is_cache
from .._transformers.caches import Caches
from .._values import Indescribable, Unknown, describe, is_from_library, package_of, rebuild


class Packer:
    """Its `refer` is for `describe`. A cache is described once, in `described`."""

    def __init__(self, configs: Configs, caches: Caches | None = None, keeps: bool = True) -> None:
        self.tensors: list[torch.Tensor] = []
        self._configs = configs
        self._caches = caches
        self._keeps = keeps
        self._numbers: dict[int, int] = {}

    def refer(self, value: Any) -> Any:
        if isinstance(value, Placeholder):
            raise placeholder_error()
        if isinstance(value, torch.Tensor):
            if (number := self._numbers.setdefault(id(value), len(self.tensors))) == len(self.tensors):
                self.tensors.append(value)
            return "tensor", number
        if self._caches is not None and is_cache(value):
            return "cache", self._caches.number(value, is_filled=self._keeps)
        return self._configs.refer(value)

    def described(self) -> list[Any]:
        assert self._caches is not None
        return [self._caches.describe(each, self.refer, self._keeps) for each in self._caches.all]


class Unpacker:
    """Its `find` is for `rebuild`."""

    def __init__(
        self, configs: Configs, tensors: Sequence[torch.Tensor], caches: Caches | None = None, described: Any = ()
    ) -> None:
        self._configs = configs
        self._tensors = tensors
        self._caches = caches
        self._described = described
        self._built: dict[int, Any] = {}

    def find(self, description: Any) -> Any:
        if description[0] == "tensor":
            return self._tensors[description[1]]
        return self.cache(description[1]) if description[0] == "cache" else self._configs.find(description)

    def cache(self, number: int, into: Any = None) -> Any:
        if number not in self._built:
            assert self._caches is not None
            self._built[number] = self._caches.build(self._described[number], self.find, into)
        return self._built[number]


class OwnObjects:
    """In the result of `generate`, a plain object of a class from the model's own code is sent as its attributes.

    Any other that cannot be sent stays on the first stage, and raises only where a later one uses it.

    Args:
        otherwise: the `refer` or the `find` for all else.
    """

    def __init__(self, model: torch.nn.Module, otherwise: Callable[[Any], Any]) -> None:
        self._model = model
        self._otherwise = otherwise
        self._open: set[int] = set()

    def refer(self, value: Any) -> Any:
        try:
            return self._otherwise(value)
        except Indescribable:
            if id(value) in self._open or not self._is_own(type(value)):
                return ("unknown",)
        self._open.add(id(value))
        attributes = describe(vars(value), self.refer)
        self._open.remove(id(value))
        return "own", tuple(name_of(type(value))), attributes

    def find(self, description: Any) -> Any:
        if description[0] != "own":
            return Unknown() if description[0] == "unknown" else self._otherwise(description)
        kind = find_class(name := Name(*description[1]), needs_module=False)
        if kind is None or not self._is_own(kind):
            raise SplitError(f"generate() returns a {name}. Import that class on every stage")
        made: Any = object.__new__(kind)
        vars(made).update(rebuild(description[2], self.find))
        return made

    @functools.cached_property
    def _packages(self) -> set[str]:
        kinds = (kind for module in self._model.modules() for kind in type(module).__mro__[:-1])
        return {package_of(kind) for kind in kinds if not is_from_library(kind)} - {"abc", "typing"}

    def _is_own(self, kind: type) -> bool:
        is_plain = not hasattr(kind, "__slots__") and not hasattr(kind, "__del__")
        return is_plain and kind is not object and self._packages.issuperset(map(package_of, kind.__mro__[:-1]))
