"""A skeleton is a value with a `Spec` in place of each buffer, and a `Record` in place of each object."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .._base.errors import MismatchError
from .._kinds import Kind, Name, class_for
from .._torch import state_dict_metadata, with_state_dict_metadata
from .compression import Codec
from .windows import Sharding

_OR_PLAIN = "or take the message as dicts and tuples with plain=True"


class Spec:
    """Stands for a leaf that lies in the payload. One tensor object has one spec, however often it appears."""

    __slots__ = ()


@dataclass(slots=True, eq=False)
class TensorSpec(Spec):
    dtype: torch.dtype
    shape: tuple[int, ...]
    requires_grad: bool
    on_cuda: bool


@dataclass(slots=True, eq=False)
class DenseSpec(TensorSpec):
    strides: tuple[int, ...]
    count: int
    offset: int
    nbytes: int
    template: torch.Tensor | None = None  # an empty tensor like this one, kept by the decoder


@dataclass(slots=True, eq=False)
class PackedSpec(TensorSpec):
    """A dense tensor that has travelled compressed."""

    strides: tuple[int, ...]
    codec: Codec
    packed: DenseSpec


@dataclass(slots=True, eq=False)
class SpreadSpec(TensorSpec):
    """A dense tensor of a published value, whose elements are in the parts of the publisher's ranks."""

    strides: tuple[int, ...]
    sharding: Sharding
    method: str | None  # of compression


@dataclass(slots=True, eq=False)
class CopySpec(TensorSpec):
    """A tensor of its own, whose elements have travelled as another's."""

    strides: tuple[int, ...]
    source: TensorSpec
    source_strides: tuple[int, ...]  # those with which to read the source


@dataclass(slots=True, eq=False)
class SparseSpec(TensorSpec):
    indices: DenseSpec
    values: DenseSpec | PackedSpec
    coalesced: bool


@dataclass(slots=True, eq=False)
class ArraySpec(Spec):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_scalar: bool
    offset: int
    nbytes: int


@dataclass(slots=True, eq=False)
class BlobSpec(Spec):
    is_text: bool
    offset: int
    nbytes: int


@dataclass(slots=True, eq=False)
class NumberSpec(Spec):
    """An int or a float. It travels in the payload, so that a counter does not make each message's layout a new one."""

    is_int: bool
    offset: int


@dataclass(slots=True, eq=False)
class Record:
    """An object that its kind has opened."""

    kind: Kind
    name: Name
    contents: Any
    context: Any


Leaf = Callable[[Any], Any]


def rebuild(node: Any, leaf: Leaf, make: Callable[[Record, Leaf], Any]) -> Any:
    """A copy of a skeleton, with `leaf(spec)` in place of each spec, and `make(record, leaf)` of each record."""
    kind = type(node)
    if isinstance(node, Spec):
        return leaf(node)
    # Most items are leaves, which need no call of their own.
    if kind is list or kind is tuple:
        return kind([leaf(item) if isinstance(item, Spec) else rebuild(item, leaf, make) for item in node])
    if kind is dict:
        return {key: leaf(item) if isinstance(item, Spec) else rebuild(item, leaf, make) for key, item in node.items()}
    if kind is OrderedDict:
        rebuilt = OrderedDict({key: rebuild(item, leaf, make) for key, item in node.items()})
        return with_state_dict_metadata(rebuilt, rebuild(state_dict_metadata(node), leaf, make))
    if kind is Keyed:
        return _rebuild_keyed(node, leaf, make)
    return make(node, leaf) if kind is Record else node


@dataclass(slots=True, eq=False)
class Keyed:
    """A dict some of whose keys have to be built. `items` has the keys' skeletons in their place."""

    items: dict[Any, Any]


def as_object(record: Record, leaf: Leaf) -> Any:
    """Raises `MismatchError` if this process cannot build it."""
    cls = find_class(record)
    contents, context = rebuild(record.contents, leaf, as_object), rebuild(record.context, leaf, as_object)
    try:
        return record.kind.build(cls, contents, context)
    except Exception as error:
        raise MismatchError(f"its {record.name} cannot be built: {error!r:.300}. Mend that, {_OR_PLAIN}") from error


def as_plain(record: Record, leaf: Leaf) -> Any:
    """Needs no class, and never fails."""
    contents = rebuild(record.contents, leaf, as_plain)
    if not record.kind.is_standard:
        return contents
    try:
        return record.kind.build(find_class(record), contents, record.context)
    except Exception:  # such as a set whose members have become dicts
        return contents


def as_record(record: Record, leaf: Leaf) -> Record:
    """For a value that is only to be sent on, which needs no class."""
    contents, context = rebuild(record.contents, leaf, as_record), rebuild(record.context, leaf, as_record)
    return Record(record.kind, record.name, contents, context)


def find_class(record: Record) -> type:
    try:
        return class_for(record.kind, record.name)
    except LookupError as error:
        raise MismatchError(f"{error}, {_OR_PLAIN}") from None


def specs_in(node: Any) -> Iterator[Spec]:
    """Those of the contents, in order."""
    if isinstance(node, Spec):
        yield node
    elif isinstance(node, Record | Keyed):
        yield from specs_in(node.contents if isinstance(node, Record) else node.items)
    elif isinstance(node, list | tuple | dict):
        for item in node.values() if isinstance(node, dict) else node:
            yield from specs_in(item)


def with_keys(node: Keyed, make: Callable[[Record, Leaf], Any]) -> dict[Any, Any] | None:
    """The items' skeletons under their real keys, or None if those cannot be the keys of one dict."""
    keys = _keys(node, make)
    try:
        items = dict(zip(keys, node.items.values(), strict=True))
    except Exception:  # a class's own __hash__ or __eq__ has run
        return None
    return items if len(items) == len(keys) else None


def _keys(node: Keyed, make: Callable[[Record, Leaf], Any]) -> list[Any]:
    return [rebuild(key, lambda _: None, _as_plain_key if make is as_plain else make) for key in node.items]


def _as_plain_key(record: Record, leaf: Leaf) -> Any:
    if record.kind.is_standard:
        return as_plain(record, leaf)
    contents = rebuild(record.contents, leaf, _as_plain_key)
    return (
        tuple(contents.values()) if type(contents) is dict else tuple(contents) if type(contents) is list else contents
    )


def _rebuild_keyed(node: Keyed, leaf: Leaf, make: Callable[[Record, Leaf], Any]) -> Any:
    if (items := with_keys(node, make)) is not None:
        metadata = state_dict_metadata(node.items)
        return rebuild(with_state_dict_metadata(type(node.items)(items), metadata), leaf, make)
    if make is not as_plain:
        raise MismatchError(f"the keys of a dict in it are equal or unhashable here. Mend that, {_OR_PLAIN}")
    return tuple(zip(_keys(node, make), [rebuild(item, leaf, make) for item in node.items.values()], strict=True))
