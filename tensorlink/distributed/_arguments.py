"""Checks of a call's own arguments. They raise what gloo does, before anything is sent, so the group is intact."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp

from .._collectives import Combine
from .._torch import is_fake, is_wrapper_subclass
from .._torch.parallel import awaited

NCCL_ADVICE = (
    "the tensorlink backend takes only CPU tensors. For CUDA tensors use torch's NCCL backend: call "
    "init_process_group('nccl'), and new_group(backend='tensorlink') for the rest"
)

_NO_TIME = timedelta(0)
_FLOATING = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPLEX = {torch.complex64, torch.complex128}
_INTEGRAL = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


class Reduction(NamedTuple):
    name: str
    combine: Combine
    dtypes: set[torch.dtype]
    is_mean: bool = False


# By hash, which a `ReduceOp` shares with its kind, and which costs a tenth of comparing them.
_REDUCTIONS = {
    hash(getattr(ReduceOp, each.name)): each
    for each in (
        Reduction("SUM", torch.add, _FLOATING | _INTEGRAL | _COMPLEX),
        Reduction("AVG", torch.add, _FLOATING | _COMPLEX, is_mean=True),
        Reduction("PRODUCT", torch.mul, _FLOATING | _INTEGRAL),
        Reduction("MIN", torch.minimum, _FLOATING | _INTEGRAL),
        Reduction("MAX", torch.maximum, _FLOATING | _INTEGRAL),
        Reduction("BAND", torch.bitwise_and, _INTEGRAL),
        Reduction("BOR", torch.bitwise_or, _INTEGRAL),
        Reduction("BXOR", torch.bitwise_xor, _INTEGRAL),
    )
}


class WithoutData(Exception):
    """The call's tensors are meta or fake ones, so there is nothing to do."""


def reduction(op: Any, dtype: torch.dtype) -> Reduction:
    found = _REDUCTIONS.get(hash(op))
    if found is None:
        raise RuntimeError(f"Cannot use ReduceOp.{getattr(op, 'op', op).name} with tensorlink")
    if dtype not in found.dtypes:
        what = "non-integral dtype" if found.dtypes == _INTEGRAL else "dtype"
        raise RuntimeError(f"Cannot use ReduceOp.{found.name} with {what} {dtype}")
    return found


def one(tensors: Any) -> Any:
    """torch wraps each argument in a list, which once had an entry for each of a process's devices."""
    if type(tensors) is not list and isinstance(tensors, torch.Tensor):  # the second test alone is slow
        return tensors
    if len(tensors) != 1:
        raise RuntimeError(f"the tensorlink backend requires a single-element tensor list, but got {len(tensors)}")
    return tensors[0]


def one_list(lists: Any) -> Sequence[Any]:
    return lists if not lists or isinstance(lists[0], torch.Tensor) else one(lists)  # type: ignore[no-any-return]


def plain(tensor: torch.Tensor, may_be_sparse: bool = False) -> torch.Tensor:
    """A tensor of torch's own class, on the same memory."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
        return tensor
    tensor = awaited(tensor)
    if tensor.is_meta or is_fake(tensor):
        raise WithoutData
    if not tensor.is_cpu:
        raise RuntimeError(f"got a tensor on {tensor.device}, but {NCCL_ADVICE}")
    if is_wrapper_subclass(tensor):
        raise RuntimeError(f"got a {type(tensor).__name__}, which has no memory of its own: pass the local tensor")
    if tensor.layout is torch.sparse_coo and may_be_sparse:
        return tensor
    if tensor.layout is not torch.strided:
        raise RuntimeError(f"got a tensor of layout {tensor.layout}, but only all_reduce takes sparse COO tensors")
    return tensor.data.as_subclass(torch.Tensor)


def for_each_rank(call: str, tensors: Sequence[torch.Tensor], size: int, like: torch.Tensor) -> list[torch.Tensor]:
    if len(tensors) != size:
        raise RuntimeError(f"{call}: invalid tensor list (expected length {size}, the world size, got {len(tensors)})")
    for index, tensor in enumerate(tensors):
        check_dtype(call, tensor, like, index)
    return [plain(each) for each in tensors]


def check_dtype(call: str, tensor: torch.Tensor, like: torch.Tensor, index: int = 0) -> None:
    if tensor.dtype != like.dtype:
        raise RuntimeError(f"{call}: invalid tensor type at index {index} (expected {like.dtype}, got {tensor.dtype})")


def check_size(call: str, tensor: torch.Tensor, like: torch.Tensor, index: int) -> None:
    if tensor.numel() != like.numel():
        raise RuntimeError(
            f"{call}: invalid tensor size at index {index} (expected {tuple(like.shape)}, got {tuple(tensor.shape)})"
        )


def check_whole(call: str, whole: torch.Tensor, part: torch.Tensor, size: int) -> None:
    check_dtype(call, whole, part)
    if whole.numel() != size * part.numel():
        raise RuntimeError(
            f"{call}: invalid tensor size. A tensor of shape {tuple(whole.shape)} must have world_size times the "
            f"elements of one of shape {tuple(part.shape)}, and world_size is {size}"
        )


def check_rank(call: str, role: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise RuntimeError(f"{call}: invalid {role} rank: {rank}, in a group of {size}")


def split_sizes(tensor: torch.Tensor, rows: Sequence[int], size: int) -> list[int]:
    """How many elements of `all_to_all_single`'s tensor each rank has."""
    if tensor.dim() == 0:
        raise RuntimeError("all_to_all_single: a tensor without dimensions cannot be split")
    if not len(rows):
        if len(tensor) % size:
            raise RuntimeError(f"Tensor's dim 0 does not divide equally across group size: {len(tensor)} by {size}")
        rows = [len(tensor) // size] * size
    if len(rows) != size:
        raise RuntimeError(f"Number of tensor splits not equal to group size: {len(rows)} for {size}")
    if min(rows) < 0 or sum(rows) != len(tensor):
        raise RuntimeError(f"Split sizes doesn't match total dim 0 size: {list(rows)} for {len(tensor)}")
    return [int(each) * math.prod(tensor.shape[1:]) for each in rows]


def seconds(timeout: timedelta | None, default: float) -> float:
    """torch passes 0, or a negative time, where the caller has given none."""
    return timeout.total_seconds() if timeout is not None and timeout > _NO_TIME else default


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def amount(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} {dtype_name(tensor.dtype)}"
