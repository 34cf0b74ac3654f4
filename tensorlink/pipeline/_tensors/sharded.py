"""DTensors, as FSDP2 and tensor parallelism make them. Each function also takes a plain tensor."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ... import MismatchError
from ..._torch.meshes import is_dtensor
from ..._torch.parallel import awaited

ShardNote = dict[str, Any]  # how a DTensor is spread over its mesh, as plain data


def _library() -> Any:
    """Importing it takes a second, and no DTensor can exist until somebody has."""
    return sys.modules.get("torch.distributed.tensor")


def local(tensor: Any) -> torch.Tensor:
    """This rank's share."""
    if type(tensor) is torch.Tensor:
        return tensor
    return awaited(tensor.to_local() if is_dtensor(tensor) else tensor)


def whole(tensor: Any) -> torch.Tensor:
    """All of it, on every rank. The mesh's ranks must all ask."""
    return awaited(tensor.full_tensor() if is_dtensor(tensor) else tensor)


def spread_like(tensor: torch.Tensor, model: Any) -> torch.Tensor:
    """The reverse of `whole`, which takes no communication."""
    tensor = tensor.to(model.device)
    if not is_dtensor(model):
        return tensor
    mesh = model.device_mesh
    spread: torch.Tensor = _library().DTensor.from_local(tensor, mesh).redistribute(mesh, _settled(model))
    return spread


def take_apart(tensor: Any) -> tuple[torch.Tensor, ShardNote | None]:
    """What crosses a link. Each rank sends its own share to its counterpart in the next stage."""
    if not is_dtensor(tensor):
        return awaited(tensor), None
    library, mesh = _library(), tensor.device_mesh
    placements = [each if type(each) is library.Shard else library.Replicate() for each in tensor.placements]
    return local(tensor.detach().redistribute(mesh, placements)), {
        "dims": [each.dim if each.is_shard() else None for each in placements],
        "shape": tuple(tensor.shape),
        "mesh": (tuple(mesh.shape), mesh.mesh_dim_names, tuple(mesh.get_coordinate())),
    }


def put_together(share: torch.Tensor, sharding: ShardNote | None, nearby: Iterable[Any]) -> torch.Tensor:
    """The reverse of `take_apart`, on a mesh of the `nearby` tensors."""
    if sharding is None:
        return share
    shape, names, coordinate = sharding["mesh"]
    meshes = dict.fromkeys(tensor.device_mesh for tensor in nearby if is_dtensor(tensor))
    meshes |= dict.fromkeys(each[names] for each in meshes if set(names or [None]) < set(each.mesh_dim_names or ()))
    alike = [each for each in meshes if (tuple(each.shape), tuple(each.get_coordinate())) == (shape, coordinate)]
    if mesh := next((each for each in alike if each.mesh_dim_names == names), alike[0] if len(alike) == 1 else None):
        library = _library()
        placements = [library.Replicate() if dim is None else library.Shard(dim) for dim in sharding["dims"]]
        like = torch.empty(sharding["shape"], device="meta")
        tensor: torch.Tensor = library.DTensor.from_local(
            share.contiguous(), mesh, placements, shape=like.shape, stride=like.stride()
        )
        return tensor
    if all(dim is None for dim in sharding["dims"]):
        return share
    raise MismatchError(
        f"a DTensor's shard came from place {coordinate} of a mesh of shape {shape}, and no parameter of this stage "
        "is at that place of such a mesh. Have the sending stage return its full_tensor()"
    )


def describe_shard(tensor: Any) -> ShardNote | None:
    """Which shard this rank has, as JSON. Unlike `take_apart`, it takes no communication, whatever the placements."""
    if not is_dtensor(tensor):
        return None
    return {"shape": list(tensor.shape), "mesh": _place_in(tensor.device_mesh), "placements": _named(tensor.placements)}


def from_shard(share: torch.Tensor, shard: ShardNote, nearby: Iterable[Any]) -> torch.Tensor:
    """The reverse, with a mesh and placements of the `nearby` tensors."""
    library, like = _library(), torch.empty(shard["shape"], device="meta")
    for near in (each for each in nearby if is_dtensor(each) and _place_in(each.device_mesh) == shard["mesh"]):
        kinds = [library.Replicate(), *map(library.Shard, range(like.ndim)), *near.placements]
        placements = list(map(dict(zip(_named(kinds), kinds, strict=True)).get, shard["placements"]))
        if None not in placements:
            tensor: torch.Tensor = library.DTensor.from_local(
                share, near.device_mesh, placements, shape=like.shape, stride=like.stride()
            )
            return tensor
    raise MismatchError(f"a DTensor was saved as {shard}, and no parameter of this stage is sharded in that way")


def norms(tensors: Sequence[Any], order: float = 2) -> list[float]:
    """The norm of each whole tensor, for an `order` of 2 or infinity. It takes one collective for each sharding."""
    groups: dict[Any, dict[int, torch.Tensor]] = {}
    for number, tensor in enumerate(tensors):
        key: tuple[Any, ...] = tensor.device, None, ()
        if is_dtensor(tensor):
            placements = _settled(tensor)
            key = tensor.device, tensor.device_mesh, tuple(not each.is_replicate() for each in placements)
            tensor = local(tensor.redistribute(tensor.device_mesh, placements))
        groups.setdefault(key, {})[number] = _norm(tensor, order)
    found: dict[int, float] = {}
    for (_, mesh, is_cut), group in groups.items():
        values = torch.stack(list(group.values()))
        if mesh is not None:
            library = _library()
            placements = [library.Shard(0) if each else library.Replicate() for each in is_cut]
            by_rank = whole(library.DTensor.from_local(values.double()[None], mesh, placements))
            values = torch.linalg.vector_norm(by_rank, order, dim=0)
        found |= zip(group, values.tolist(), strict=True)
    return [found[number] for number in range(len(tensors))]


def _norm(tensor: torch.Tensor, order: float) -> torch.Tensor:
    elements = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    if not elements.numel() and type(elements) is torch.Tensor:  # a RemoteModule's gradient only looks empty
        return torch.zeros((), device=tensor.device)
    dtype = torch.promote_types(elements.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(elements, order, dtype=dtype)
    return norm


def _settled(tensor: Any) -> list[Any]:
    """Its placements, once the sums that are pending have been taken."""
    return [_library().Replicate() if each.is_partial() else each for each in tensor.placements]


def _place_in(mesh: Any) -> list[list[int]]:
    return [list(mesh.shape), list(mesh.get_coordinate())]


def _named(placements: Sequence[Any]) -> list[str]:
    """In words that do not depend on torch's version."""
    details = ("dim", "split_factor")
    return [
        " ".join([type(one).__name__, *(str(getattr(one, each)) for each in details if hasattr(one, each))])
        for one in placements
    ]
