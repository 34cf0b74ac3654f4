"""Finds that a tensor has the elements of an earlier one in its value, so that they travel once."""

import torch

from .layout import dense_strides


def strides_within(first: torch.Tensor, channels_last: bool, tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The strides that read `tensor` out of `first` as it arrives, or None. The two have one address and size."""
    if _reading(first) != _reading(tensor):
        return None
    if first.is_contiguous() and tensor.is_contiguous():
        return dense_strides(tensor.shape, False)
    steps = _steps(first)
    if steps != _steps(tensor) or len(set(steps)) != len(steps):
        return None
    places = zip(first.shape, first.stride(), strict=True)
    on_arrival = dict(zip(places, dense_strides(first.shape, channels_last), strict=True))
    return tuple(on_arrival[step] if step in steps else 0 for step in zip(tensor.shape, tensor.stride(), strict=True))


def _reading(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


def _steps(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The length and stride of each dimension that moves, in an order that a transpose does not change."""
    return sorted(step for step in zip(tensor.shape, tensor.stride(), strict=True) if step[0] > 1 and step[1])
