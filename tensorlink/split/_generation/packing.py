"""Values as they travel with a pass: described in plain data, with their tensors beside that."""

from collections.abc import Sequence
from typing import Any

import torch

from .._placeholders import Placeholder, placeholder_error
from .._replay.effects import Configs
from .._transformers import is_cache
from .._transformers.caches import Caches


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
