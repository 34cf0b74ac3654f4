"""Python values as plain data: in full, to be rebuilt on another stage, or in outline, to be compared with its."""

import enum
import functools
import types
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import msgpack
import numpy as np
import torch
from torch import nn

from .._kinds import KINDS, Name, Unsendable, class_for, kind_of, name_of
from .._kinds.names import find as find_class
from .._torch import has_own_memory, version_of
from ._errors import SplitError
from ._placeholders import Placeholder, current, is_foreign
from ._transformers import is_cache, is_cache_class

Refer = Callable[[Any], Any]  # describes a tensor, or whatever else is not data, as a tuple with a tag of its own
Find = Callable[[Any], Any]  # undoes that

ATOMS = frozenset([types.NoneType, bool, int, float, str, bytes])
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict)}
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_CLOSED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_LIBRARIES = ("torch", "transformers", "peft", "tensorlink", "logging", "threading", "contextlib", "_pytest")
_SAMPLED = 1 << 12
_DEPTH = 6


class Indescribable(Exception):
    """Its argument is the name of the type."""


class Unknown:
    """Stands for an object that could not be sent, such as a hook's handle."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise SplitError(f"{current.module} uses the {name!r} of an object that stayed on an earlier stage")


def pack(description: Any) -> bytes:
    """Bytes cross a link at once, where a long nested list is walked several times."""
    packed: bytes = msgpack.packb(description)
    return packed


def unpack(packed: bytes) -> Any:
    return msgpack.unpackb(packed, use_list=False, strict_map_key=False)


def package_of(thing: Any) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def is_from_library(thing: Any) -> bool:
    return package_of(thing) in _LIBRARIES


def describe(value: Any, refer: Refer) -> Any:
    kind = type(value)
    if kind in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return refer(value)
    if _SEQUENCES.get(kind.__name__) is kind:
        return kind.__name__, *[describe(each, refer) for each in value]
    if _MAPPINGS.get(kind.__name__) is kind:
        return kind.__name__, *[(describe(key, refer), describe(each, refer)) for key, each in value.items()]
    if isinstance(value, _CONSTANTS):
        return "constant", str(value).removeprefix("torch.")
    if value is ...:
        return ("ellipsis",)
    if kind is defaultdict and value.default_factory is list:
        return "lists", describe(dict(value), refer)
    if kind is torch.device:
        return "device", value.type
    if kind is complex:
        return "complex", value.real, value.imag
    if kind is slice:
        return "slice", *[describe(each, refer) for each in (value.start, value.stop, value.step)]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return "array", value.dtype.str, value.shape if kind is np.ndarray else None, value.tobytes()
    if kind is types.SimpleNamespace:
        return "namespace", describe(vars(value), refer)
    return _describe_object(value, refer)


def _describe_object(value: Any, refer: Refer) -> Any:
    """As `send` would open it. A cache is referred to, even where its class has been registered."""
    if is_cache(value) or isinstance(value, nn.Module):
        return refer(value)
    if isinstance(value, type) and is_cache_class(value):
        return "class", *name_of(value)
    if (kind := kind_of(type(value))) is None:
        # Some families keep their state in a class of their own, which travels whole.
        return (
            ("object", *name_of(type(value)), describe(vars(value), refer))
            if is_cache_class(type(value))
            else refer(value)
        )
    try:
        parts = kind.open(value)
    except Unsendable:
        return refer(value)
    return "record", kind.label, tuple(name_of(type(value))), describe(parts, refer)


def rebuild(description: Any, find: Find) -> Any:
    if type(description) is not tuple:
        return description
    tag = description[0]
    if tag == "tensor":
        return find(description)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([rebuild(each, find) for each in description[1:]])
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]([(rebuild(key, find), rebuild(each, find)) for key, each in description[1:]])
    match description:
        case ("constant", name) if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case ("device", kind):
            return current.device if kind == current.device.type else torch.device(kind)
        case ("complex", real, imaginary):
            return complex(real, imaginary)
        case ("slice", *items):
            return slice(*[rebuild(each, find) for each in items])
        case ("array", dtype, shape, data):
            array = np.frombuffer(data, dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
        case ("ellipsis",):
            return ...
        case ("lists", items):
            return defaultdict(list, rebuild(items, find))
        case ("class", *name):
            return cache_class(*name)
        case ("object", *name, attributes):
            made = object.__new__(cache_class(*name))
            vars(made).update(rebuild(attributes, find))
            return made
        case ("namespace", attributes):
            return types.SimpleNamespace(**rebuild(attributes, find))
        case ("record", label, name, parts):
            try:
                cls = class_for(KINDS[label], Name(*name), needs_module=False)
            except LookupError as error:
                raise SplitError(f"{current.module} gave an object on another stage, but {error}") from None
            return KINDS[label].build(cls, *rebuild(parts, find))
    return find(description)


def cache_class(*name: Any) -> Any:
    found = find_class(Name(*name), needs_module=False)
    if found is None or not is_cache_class(found):
        raise SplitError(f"{current.module} uses a cache of {Name(*name)}. Import that class on every stage")
    return found


def outline(value: Any, of_tensor: Callable[[torch.Tensor], Any], depth: int = _DEPTH) -> Any:
    """What can be compared of any value. It is equal for equal values, in any process."""
    kind: Any = type(value)
    if kind in ATOMS:
        return repr(value) if kind is float or (kind is int and abs(value) >> 63) else value
    if issubclass(kind, torch.Tensor):
        return of_tensor(value)
    if depth == 0 or _is_closed(kind):
        return kind.__name__
    if isinstance(value, tuple | list | deque):
        return tuple([outline(each, of_tensor, depth - 1) for each in value])
    if isinstance(value, dict | Mapping):
        return tuple([outline(item, of_tensor, depth) for item in value.items()])
    if isinstance(value, set | frozenset):
        return tuple(sorted(repr(outline(each, of_tensor, depth - 1)) for each in value))
    if isinstance(value, (*_CONSTANTS, enum.Enum, np.generic, complex, range)):
        return str(value)
    if kind is slice:
        return outline((value.start, value.stop, value.step), of_tensor, depth)
    if kind is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes())
    return outline(_fields(value), of_tensor, depth - 1)


def version(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. An inference tensor does not count."""
    return 0 if tensor.is_inference() else version_of(tensor)


def checksum(tensor: torch.Tensor) -> Any:
    """Of a sample of the elements."""
    if isinstance(tensor, nn.Parameter | Placeholder) or is_foreign(tensor) or tensor.is_meta or tensor.is_nested:
        return "tensor"
    if not has_own_memory(tensor):
        return "tensor"
    flat = tensor.detach().to_dense().flatten()
    sample = flat[:: len(flat) // _SAMPLED | 1].cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
    return zlib.crc32(sample.view(torch.uint8).numpy().tobytes()) if len(sample) else 0


@functools.lru_cache(maxsize=1024)
def _is_closed(kind: Any) -> bool:
    is_data = issubclass(kind, (tuple, list, dict, enum.Enum, *_CONSTANTS))
    return issubclass(kind, _CLOSED) or (is_from_library(kind) and not is_data)


def _fields(value: Any) -> Any:
    if (kind := kind_of(type(value))) and kind.has_attributes:
        return kind.open(value)[0]  # which is the same after it has been rebuilt
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__")
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}
