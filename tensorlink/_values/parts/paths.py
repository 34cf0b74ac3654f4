"""Names each tensor of a value, or of a skeleton, by the path that leads to it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..._base.limits import MAX_DEPTH
from ..._kinds import PLAIN_TYPES, kind_of
from ..._torch import state_dict_metadata
from ..._torch.meshes import is_dtensor
from ..skeleton import Keyed, Record, TensorSpec, as_record, rebuild

Path = tuple[Any, ...]


class Ranks(NamedTuple):
    """Those that hold a value's DTensors."""

    all: tuple[int, ...]
    place: int  # this one's among them


def tensors_by_path(value: Any) -> dict[Path, torch.Tensor]:
    """It raises nothing, and leaves out what it cannot open."""
    found: dict[Path, torch.Tensor] = {}
    _search(value, (), found, {})
    return found


def specs_by_path(node: Any, path: Path = ()) -> Iterator[tuple[Path | None, TensorSpec]]:
    """The path is None where `out` has no plain counterpart, as in an object's context."""
    if isinstance(node, TensorSpec):
        yield path, node
    elif isinstance(node, Record) and not node.kind.is_atomic:
        yield from specs_by_path(node.contents, path)
        yield from _pathless(node.context)
    elif isinstance(node, Record | Keyed):
        yield from _pathless(node)
    elif isinstance(node, list | tuple | dict):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from specs_by_path(item, (*path, key))
        yield from _pathless(state_dict_metadata(node))


def ranks_of(tensors: Mapping[Path, Any]) -> Ranks | None:
    """None without a DTensor. Raises `ValueError` unless one mesh has the ranks of all the others, and this one."""
    meshes = {id(each.device_mesh): each.device_mesh for each in tensors.values() if is_dtensor(each)}
    if not meshes:
        return None
    groups = [set(mesh.mesh.flatten().tolist()) for mesh in meshes.values()]
    largest: set[int] = max(groups, key=len)
    ranks, own = tuple(sorted(largest)), torch.distributed.get_rank()
    if not all(group.issubset(ranks) for group in groups):
        raise ValueError("its DTensors are on several meshes, and none of those has the ranks of all the others")
    if own not in ranks:
        raise ValueError(f"its DTensors are on a mesh that this process, rank {own}, is not part of")
    return Ranks(ranks, ranks.index(own))


def _search(value: Any, path: Path, found: dict[Path, torch.Tensor], seen: dict[int, object]) -> None:
    if isinstance(value, torch.Tensor):
        found[path] = value
        return
    if id(value) in seen or len(path) > MAX_DEPTH:
        return
    seen[id(value)] = value
    if type(value) not in (dict, list, tuple) and (kind := kind_of(type(value))):
        with contextlib.suppress(Exception):  # whoever takes the value apart will say why
            _search(None if kind.is_atomic else kind.open(value)[0], path, found, seen)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(item) not in PLAIN_TYPES:
                _search(item, (*path, key), found, seen)


def _pathless(node: Any) -> list[tuple[None, TensorSpec]]:
    specs: list[Any] = []
    rebuild(node, specs.append, as_record)
    return [(None, spec) for spec in specs if isinstance(spec, TensorSpec)]
