"""Keeps tensorlink's calls out of `torch.compile`'s graphs, and shows them in `torch.profiler`'s traces."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler

F = TypeVar("F", bound=Callable[..., Any])


class _NoSpan:
    """As `nullcontext`, in half the time: these built-ins take any arguments, and return something false."""

    __enter__ = __exit__ = staticmethod("".format)


_NO_SPAN = cast(contextlib.AbstractContextManager[None], _NoSpan())


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, without the two seconds that importing the compiler adds to every start."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        disabled: F = torch.compiler.disable(function)
        return disabled
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def span(action: str, key: str | Callable[[], str]) -> contextlib.AbstractContextManager[Any]:
    if not profiler._is_profiler_enabled:
        return _NO_SPAN
    return profiler.record_function(f"tensorlink.{action} {key() if callable(key) else key}")
