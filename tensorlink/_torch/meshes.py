"""What publishing needs to know about a DTensor, and about the job whose ranks hold it."""

import sys
import uuid
import weakref
from typing import Any

import torch

from .parallel import awaited, store_of

_jobs: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()  # by default process group


def dtensor_class() -> Any:
    """None if nobody has imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    return type(value) is not torch.Tensor and isinstance(value, dtensor_class() or ())


def local_tensor(tensor: Any) -> torch.Tensor:
    """This rank's shard itself, with no operator in between. Any other tensor is its own."""
    return awaited(tensor._local_tensor) if is_dtensor(tensor) else tensor


def cut_of(placement: Any) -> tuple[int, int] | None:
    """The dimension that a placement shards, and its split factor. Raises `ValueError` for an unknown kind."""
    kinds = sys.modules["torch.distributed.tensor.placement_types"]
    if type(placement) is kinds.Replicate:
        return None
    if type(placement) is kinds.Shard:
        return placement.dim, 1
    if type(placement) is kinds._StridedShard:  # FSDP2's, on top of tensor parallelism
        return placement.dim, int(placement.split_factor)
    raise ValueError(
        f"has the placement {type(placement).__name__}, which is not supported; redistribute it to Shard or Replicate"
    )


def job_id() -> bytes:
    """The same on all the ranks of the default process group, and on no others. No rank waits for another."""
    group = torch.distributed.group.WORLD
    if group not in _jobs:
        _jobs[group] = bytes(store_of(group).compare_set("tensorlink/job", "", uuid.uuid4().hex))
    return _jobs[group]
