"""What `state_dict()` methods return, as JSON. Whatever JSON lacks is an object with one key, which names its kind."""

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .tensors import Reference

_MAPPINGS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"Size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, name: str, store: Callable[[str, torch.Tensor], Reference]) -> Any:
    """`name` says where the value is, and `store` takes its tensors."""

    def inner(child: Any, key: object = "") -> Any:
        return encode(child, f"{name}/{key}", store)

    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_sparse:
            return {"tensor": store(name, value)}
        value = value.detach().coalesce()
        return {"sparse": inner([value.indices(), value.values(), list(value.shape)])}
    if kind is list:
        return [inner(each, number) for number, each in enumerate(value)]
    if isinstance(value, dict):
        tag = next(tag for tag, each in _MAPPINGS.items() if isinstance(value, each))
        return {tag: [[inner(key), inner(each, key)] for key, each in value.items()]}
    if kind in _COLLECTIONS.values():
        return {kind.__name__: inner(list(value))}
    if kind is deque:
        return {"deque": inner([list(value), value.maxlen])}
    if kind in (float, complex, torch.dtype, torch.device):
        return {kind.__name__: str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        array = np.array(value, value.dtype.newbyteorder("="))
        return {"ndarray" if isinstance(value, np.ndarray) else "numpy": inner(torch.from_numpy(array))}
    raise TypeError(
        f"cannot save {name!r}, which is a {kind.__name__}. Nothing is pickled, so a state_dict() may hold only "
        "tensors, arrays, numbers, strings, bytes and Python's own containers"
    )


def decode(encoded: Any, fetch: Callable[[Reference], torch.Tensor]) -> Any:
    if isinstance(encoded, list):
        return [decode(each, fetch) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, contents),) = encoded.items()
    return fetch(contents) if tag == "tensor" else _BUILDERS[tag](decode(contents, fetch))


def references_in(encoded: Any) -> list[Reference]:
    if isinstance(encoded, dict) and "tensor" in encoded:
        return [encoded["tensor"]]
    children = encoded.values() if isinstance(encoded, dict) else encoded if isinstance(encoded, list) else ()
    return [reference for each in children for reference in references_in(each)]


def without_places(encoded: Any) -> Any:
    """Equal for equal values, wherever their tensors are stored."""
    if isinstance(encoded, dict):
        return {tag: without_places(each) for tag, each in encoded.items() if tag not in ("file", "key")}
    return list(map(without_places, encoded)) if isinstance(encoded, list) else encoded


_BUILDERS: Mapping[str, Callable[[Any], Any]] = {
    **{tag: lambda pairs, kind=kind: kind(dict(pairs)) for tag, kind in _MAPPINGS.items()},
    **_COLLECTIONS,
    "deque": lambda parts: deque(*parts),
    "sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce(),
    "float": float,
    "complex": complex,
    "dtype": lambda text: vars(torch)[text.removeprefix("torch.")],
    "device": torch.device,
    "bytes": base64.b64decode,
    "ndarray": torch.Tensor.numpy,
    "numpy": lambda tensor: tensor.numpy()[()],
}
