"""Tensors whose values are on another stage. Meta tensors alone would not do: some kernels read them in silence."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn

from .._torch import pytree, without_torch_function
from .._torch.weights import is_converting_module, is_finding_modules_device
from ._errors import SplitError

_Tensor: Any = torch.Tensor
_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_leaf", "is_meta", "is_cpu", "is_cuda")
_KINDS = ("is_sparse", "is_nested", "is_quantized")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "is_inference", "__len__")
_CONVERSIONS = ("to", "cpu", "cuda", "xpu", "type", "float", "double", "half", "bfloat16")

# The calls that read no element.
LOOKS = {getattr(_Tensor, name).__get__ for name in (*_PROPERTIES, *_KINDS)} | {
    *(getattr(_Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    torch.numel,
}
_WHERE: dict[Any, Callable[[torch.device], Any]] = {
    _Tensor.device.__get__: lambda device: device,
    _Tensor.is_meta.__get__: lambda device: False,
    _Tensor.is_cpu.__get__: lambda device: device.type == "cpu",
    _Tensor.is_cuda.__get__: lambda device: device.type == "cuda",
}


class _RunningModel(threading.local):
    """Set while this thread runs a split model."""

    borrow: Callable[[torch.Tensor], None] | None = None
    device = torch.device("cpu")
    module = "the model"


current = _RunningModel()


class _Foreign:
    """A weight of another stage. It reports its use in a pass. Outside of one, it only keeps out of a module's way."""

    stage_device: Callable[[], torch.device]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if current.borrow is not None:
            if func in _WHERE:
                return _WHERE[func](current.device)
            for each in () if func in LOOKS else pytree.tree_leaves((args, kwargs)):
                if isinstance(each, _Foreign | Placeholder):
                    current.borrow(each)  # type: ignore[arg-type]
        with without_torch_function():
            if args and isinstance(args[0], _Foreign) and (tensor := cast(Any, args[0])).is_meta:
                if func == _Tensor.device.__get__ and is_finding_modules_device():
                    return tensor.stage_device()
                if getattr(func, "__name__", "") in _CONVERSIONS and is_converting_module():
                    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.stage_device())
                    return _recast(tensor, func(empty, *args[1:], **(kwargs or {})).dtype)
            return func(*args, **(kwargs or {}))


def _recast(tensor: Any, dtype: torch.dtype) -> torch.Tensor:
    """It stays on the meta device, wherever the module goes."""
    converted: torch.Tensor = tensor.detach().to(dtype)
    if not isinstance(tensor, nn.Parameter):  # a buffer is replaced by the result, where a parameter takes its data
        mark(converted, tensor.stage_device)
    return converted


class ForeignParameter(_Foreign, nn.Parameter):
    pass


class ForeignBuffer(_Foreign, torch.Tensor):
    pass


def is_foreign(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, _Foreign)


def mark(tensor: torch.Tensor, stage_device: Callable[[], torch.device] | None) -> None:
    """As foreign, or with None as the stage's own. In place, so that every reference to the tensor is covered."""
    kinds = (nn.Parameter, ForeignParameter) if isinstance(tensor, nn.Parameter) else (torch.Tensor, ForeignBuffer)
    tensor.__class__ = kinds[stage_device is not None]
    vars(tensor).pop("stage_device", None)
    if stage_device is not None:
        vars(tensor)["stage_device"] = stage_device


class Placeholder(torch.Tensor):
    """Stands for an activation, or an entry of a cache, that stayed on its own stage."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if func in _WHERE and current.borrow is not None:
                return _WHERE[func](current.device)
            if func in LOOKS or func is _Tensor.__repr__:
                return func(*args, **(kwargs or {}))
        raise placeholder_error()


def placeholder_error() -> SplitError:
    return SplitError(
        f"{current.module} uses a tensor that stayed on another stage, such as the cache of a layer there. "
        "Put the modules that share it on one stage, with at="
    )


def placeholder(shape: Sequence[int] = (0,), dtype: torch.dtype | None = None) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    tensor.__class__ = Placeholder
    return tensor
