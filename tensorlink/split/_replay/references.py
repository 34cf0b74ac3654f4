"""How a pass's log names what is not data: activations, weights, configs and caches."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._errors import SplitError
from .._holdings import WeightHoldings
from .._placeholders import current
from .._transformers import is_cache
from .._transformers.caches import Caches
from .._values import Indescribable, Refer, Unknown, describe, is_from_library
from .tensors import NumberedTensors


class Configs:
    """Those of some modules of transformers. Every stage has them, so a value refers to one by its number."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        found = (vars(module).get("config") for module in modules)
        self.all = list({id(each): each for each in found if is_from_library(type(each))}.values())

    def refer(self, value: Any) -> Any:
        for number, each in enumerate(self.all):
            if each is value:
                return "config", number
        raise Indescribable(type(value).__name__)

    def find(self, description: Any) -> Any:
        return self.all[description[1]]


class References:
    """The `refer` and the `find` of one pass."""

    def __init__(self, tensors: NumberedTensors, holdings: WeightHoldings, configs: Configs, caches: Caches) -> None:
        self._tensors = tensors
        self._holdings = holdings
        self._configs = configs
        self._caches = caches

    def describe_arguments(self, arguments: Any) -> Any:
        return _describe(arguments, "is passed", functools.partial(self.refer, is_filled=False))

    def describe_output(self, output: Any) -> Any:
        return _describe(output, "returns", self.refer)

    def refer(self, value: Any, is_filled: bool = True) -> Any:
        if isinstance(value, torch.Tensor):
            has_attributes = any(key[0] != "_" and key != "persistent" for key in vars(value))  # that is nn.Buffer's
            if type(value) not in (torch.Tensor, nn.Parameter) or has_attributes:
                raise Indescribable(f"{type(value).__name__} of a subclass or with attributes")
            return self._tensors.as_result(value)
        if not is_cache(value):
            return self._configs.refer(value)
        if self._caches.has(value):
            return "cache", self._caches.number(value)
        self._caches.number(value, is_filled)
        return "new cache", self._caches.describe(value, self._tensors.as_result, keeps=False)

    def refer_or_forget(self, value: Any) -> Any:
        return self._tensors.as_result(value) if isinstance(value, torch.Tensor) else ("unknown", None)

    def find(self, description: Any) -> Any:
        tag, key, *looks = description
        if tag == "tensor":
            return self._tensors.find(key, *looks)
        if tag == "weight":
            return self._holdings[key]
        if tag == "config":
            return self._configs.find(description)
        if tag == "new cache":
            self._caches.all.append(self._caches.build(key, self.find))
            return self._caches.all[-1]
        return self._caches.all[key] if tag == "cache" else Unknown()


def _describe(value: Any, verb: str, refer: Refer) -> Any:
    try:
        return describe(value, refer)
    except Indescribable as error:
        raise SplitError(
            f"{current.module} {verb} a {error}, which cannot be sent to a later stage. "
            "Use tensors and plain data, in containers or dataclasses, or call tensorlink.register_type"
        ) from None
