"""What it takes to load a module's weights one by one, and to keep up a module that lacks some."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.nn.utils import clip_grad

from . import pytree

_clipping_checks: list[weakref.WeakMethod[Callable[[list[torch.Tensor]], None]]] = []


class Deferred(torch.Tensor):
    """A CPU tensor without memory. An operator on it is only noted, and runs when the result is read."""

    read: Callable[[], torch.Tensor]  # computes the values anew
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(like: torch.Tensor, read: Callable[[], torch.Tensor]) -> "Deferred":
        tensor: Any = torch.Tensor._make_wrapper_subclass(
            Deferred, like.shape, strides=like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        tensor.read = read
        return tensor  # type: ignore[no-any-return]

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.read = _reader(value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.dtype}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        arguments, layout = pytree.tree_flatten((args, kwargs or {}))
        readers = [_reader(each) for each in arguments]

        def run(values: list[Any]) -> Any:
            args, kwargs = pytree.tree_unflatten(values, layout)
            return func(*args, **kwargs)

        def read(number: int) -> torch.Tensor:
            result: torch.Tensor = pytree.tree_leaves(run([each() for each in readers]))[number]
            return result

        if func._schema.is_mutable:
            values = [each() for each in readers]
            run(values)
            if isinstance(args[0], Deferred):
                args[0].data = values[0]
            return args[0]
        try:
            results, structure = pytree.tree_flatten(run([_on_meta(each) for each in arguments]))
        except RuntimeError:  # the result depends on the values, as that of `equal` does
            return run([each() for each in readers])
        deferred = [Deferred.of(each, functools.partial(read, number)) for number, each in enumerate(results)]
        return pytree.tree_unflatten(deferred, structure)


def _reader(value: Any) -> Callable[[], Any]:
    return value.read if isinstance(value, Deferred) else lambda: value


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def is_converting_module() -> bool:
    """Whether this `__torch_function__` was reached from a module's `to`, `half`, `cuda` or the like."""
    return any(frame.f_code is torch.nn.Module._apply.__code__ for frame in _callers())


def is_finding_modules_device() -> bool:
    """Whether it was reached from a property named `device`, which libraries read off the first parameter."""
    return any(frame.f_code.co_name == "device" for frame in _callers())


def _callers() -> Iterator[FrameType]:
    """Where the torch call was made, and that frame's caller, since the first is often a lambda or a generator."""
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code.co_name == "__torch_function__":  # those of modes too, such as a default device's
        frame = frame.f_back
    return filter(None, (frame, frame and frame.f_back))


def before_clipping(check: Callable[[list[torch.Tensor]], None]) -> None:
    """Call this method with the parameters of every `clip_grad_norm_` in the process, while its object lives."""
    _watch_clipping()
    _clipping_checks.append(weakref.WeakMethod(check, _clipping_checks.remove))


@functools.cache
def _watch_clipping() -> None:
    """`clip_grad_norm_` looks this helper up in each call, so it does not matter how a program has imported it."""
    clip = clip_grad._clip_grads_with_norm_

    def checked(parameters: Any, *args: Any, **kwargs: Any) -> None:
        for reference in () if torch.compiler.is_dynamo_compiling() else list(_clipping_checks):
            if check := reference():
                check(parameters)
        clip(parameters, *args, **kwargs)

    clip_grad._clip_grads_with_norm_ = checked
