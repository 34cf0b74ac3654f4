"""Makes `DistributedDataParallel` reduce once a step, during the last backward pass.

DDP arms its reducer in a forward pass and fires it in whichever backward pass comes next. In a pipeline that is
another micro-batch's. So every forward pass runs under `no_sync`, and the reducer is armed by hand.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class Replicas:
    def __init__(self, module: torch.nn.Module) -> None:
        self._wrappers: list[Any] = [each for each in module.modules() if isinstance(each, DistributedDataParallel)]
        if any(wrapper.static_graph for wrapper in self._wrappers):
            raise ValueError("DistributedDataParallel cannot accumulate micro-batches with static_graph=True")

    @contextlib.contextmanager
    def held_back(self) -> Iterator[list[Any]]:
        """Yields the wrappers to reduce, which are those that the caller has not put under `no_sync` itself."""
        due = [each for each in self._wrappers if each.require_backward_grad_sync and torch.is_grad_enabled()]
        with contextlib.ExitStack() as stack:
            for wrapper in due:
                stack.enter_context(wrapper.no_sync())
            yield due


def arm(wrappers: list[Any]) -> list[torch.Tensor]:
    """Returns roots to add to the last backward pass. They reach the parameters that its micro-batch left out."""
    roots = []
    for wrapper in wrappers:
        parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
        roots.append(_Reach.apply(*parameters))  # type: ignore[no-untyped-call]
        wrapper.reducer.prepare_for_backward(roots[-1:])
        wrapper.require_forward_param_sync = True  # the next step starts by broadcasting the buffers, as usual
    return roots


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
