"""What `split` must know of tensors and modules to replay a forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as everywhere
from torch.utils.hooks import RemovableHandle

if torch.__version__ < "2.9":  # its first import fails on the meta device, where a model for `checkpoint=` is built
    import torch._dynamo

BUFFERS, CHILDREN = "_buffers", "_modules"  # among a module's attributes


def take_history(tensor: torch.Tensor) -> torch.Tensor:
    """A new Python object in the tensor's place in the graph. Whoever holds the old one is left a detached alias."""
    heir = tensor.detach()
    if tensor.requires_grad and not _swap(tensor, heir):
        return tensor
    return heir


def held_by_python(reference: Callable[[], torch.Tensor | None]) -> torch.Tensor | None:
    """A weak reference's tensor, unless only torch keeps it alive, as it does one that autograd has saved."""
    tensor: Any = reference()
    if tensor is None:
        return None
    tensor._fix_weakref()
    if tensor._use_count() == 1 or type(tensor) is not torch.Tensor or vars(tensor):
        return tensor  # type: ignore[no-any-return]
    # For a moment another object stands for what torch holds. The first then lives on only if Python refers to it.
    heir = tensor.detach()
    if _swap(tensor, heir):
        del tensor
        if (tensor := reference()) is not None:
            _swap(tensor, heir)
    return tensor  # type: ignore[no-any-return]


def _swap(one: torch.Tensor, other: torch.Tensor) -> bool:
    try:
        torch._C._swap_tensor_impl(one, other)
    except RuntimeError:  # torch refers to it weakly, as after `retain_grad()`
        return False
    return True


is_in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active  # such as `vmap`


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """What a tensor stands for inside such a transform."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


class Hook(NamedTuple):
    number: int  # they count up, in the order of registration
    function: Callable[..., Any]
    is_before: bool
    takes_kwargs: bool


def next_hook_number() -> int:
    return RemovableHandle.next_id


def forward_hooks(module: torch.nn.Module) -> list[Hook]:
    """Its own, apart from those that are registered for all modules."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if not (before or after):
        return []
    return [
        *(Hook(number, each, True, number in module._forward_pre_hooks_with_kwargs) for number, each in before.items()),
        *(Hook(number, each, False, number in module._forward_hooks_with_kwargs) for number, each in after.items()),
    ]


def has_global_forward_hooks() -> bool:
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)
