"""Which kind a class is of."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .base import PLAIN_TYPES, Kind
from .libraries import BatchEncodings, LazyStacks, TensorClasses, TensorDicts
from .names import Name, find
from .records import Dataclasses, DictDataclasses, Enums, NamedTuples
from .registered import CONTAINERS, Pytrees, Registered
from .standard import Collections, Constants, Tallies

REGISTERED = Registered()
_STANDARD = Collections(), Constants(), Tallies()
_IN_ORDER = (
    *_STANDARD,
    *(REGISTERED, Enums(), NamedTuples(), TensorClasses(), Dataclasses(), DictDataclasses()),
    *(BatchEncodings(), TensorDicts(), LazyStacks(), Pytrees()),
)
_NATIVE = {*PLAIN_TYPES, *CONTAINERS, torch.Tensor, torch.nn.Parameter, np.ndarray, np.memmap}

KINDS = {kind.label: kind for kind in _IN_ORDER}


def kind_of(cls: type) -> Kind | None:
    for kind in _IN_ORDER:
        if kind.covers(cls):
            return kind
    return None


def class_for(kind: Kind, name: Name, needs_module: bool = True) -> type:
    """The class that a message names. Raises `LookupError` unless this process has it, and as that kind."""
    cls = find(name, needs_module)
    if cls is None:
        raise LookupError(f"this process has no class {name}. Import or define it before receiving")
    if kind_of(cls) is not kind:
        raise LookupError(f"{name} was sent as a {kind.label}, which it is not here. Define and register it alike")
    return cls


def register_type(cls: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]) -> None:
    """Let instances of exactly `cls` be sent. Call it at both ends; a later call replaces an earlier one.

    As in torch's pytree, `flatten(value)` returns `(children, context)`, and `unflatten(children, context)` makes the
    value again. Both parts must be sendable, and tensors belong in the children. If `unflatten` takes one argument,
    it gets whatever `flatten` returns.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class and then two functions, not {cls!r:.80}")
    if not (callable(flatten) and callable(unflatten)):
        raise TypeError(f"flatten and unflatten must be functions, not {flatten!r:.80} and {unflatten!r:.80}")
    if cls in _NATIVE or issubclass(cls, np.generic) or any(kind.covers(cls) for kind in _STANDARD):
        raise ValueError(f"{cls.__qualname__} is sent as it is, and cannot be registered")
    REGISTERED.add(cls, flatten, unflatten)


register_type.__module__ = "tensorlink"
