"""A model's parameters and buffers, by name."""

import itertools

import torch
from torch import nn

from .._torch import buffer_slots, parameter_slots
from .._torch.weights import Deferred


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """With every name of one that has several."""
    parameters, buffers = model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    return dict(itertools.chain(parameters, buffers))


def put(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    (parameter_slots(module) if key in parameter_slots(module) else buffer_slots(module))[key] = tensor


def refill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """It stays the same object, for an optimizer that has it already, even if it moves from the meta device."""
    new = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values.detach()
    vars(new).update(vars(tensor))
    torch.utils.swap_tensors(tensor, new)


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A slice is copied, or it would keep the rest of what was read."""
    values = tensor.read() if isinstance(tensor, Deferred) else tensor.detach()
    return values.clone() if values.untyped_storage().nbytes() > values.nbytes else values


def without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
