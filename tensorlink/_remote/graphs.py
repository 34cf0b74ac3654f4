"""The owner's half of a call's autograd graph."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from .._base.errors import GradientError
from .history import Moment

Gradients = Sequence[torch.Tensor | None]

with torch.inference_mode(False):
    _CALLER = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)  # what the arguments come from


class _Pass(threading.local):
    graph: "Graph | None" = None  # whose backward pass this thread is running
    gradients: list[torch.Tensor | None]  # of its inputs


_pass = _Pass()


class Graph:
    """It exists from the moment that the request is read, so that a release can never come before it."""

    def __init__(self) -> None:
        self.outputs: list[Any] = []  # the result's tensors that require grad; None once a pass has used one up
        self.moments: list[Moment] = []
        self.training: bool | None = None
        self.entry = object()  # identifies it to the node of its inputs, which must not keep it alive
        self._input_count = 0

    @property
    def is_freed(self) -> bool:
        return all(output is None for output in self.outputs)

    def attach(self, inputs: list[torch.Tensor]) -> Any:
        self._input_count = len(inputs)
        # They go in as a list, so that they come out as new results that accept in-place operations.
        return _Inputs.apply(self.entry, inputs, _CALLER)  # type: ignore[no-untyped-call]

    def backward(self, gradients: Gradients, accumulates: bool, retains: bool) -> Gradients:
        """The gradients of the inputs. Those of the parameters are computed only if it `accumulates`."""
        used = {index for index, gradient in enumerate(gradients) if gradient is not None}
        if any(self.outputs[index] is None for index in used):
            raise GradientError(
                "this is a second backward pass through a part of the result whose graph has been freed. "
                "Add the losses up and run one pass, or give the first one retain_graph=True"
            )
        roots = [(self.outputs[index], gradient) for index, gradient in enumerate(gradients) if gradient is not None]
        # An output that lies on the way from another, as logits do from a loss, is used up as well.
        hooks = [
            output.grad_fn.register_prehook(lambda _, index=index: used.add(index))
            for index, output in enumerate(self.outputs)
            if index not in used and output is not None and output.grad_fn is not None
        ]
        _pass.graph, _pass.gradients = self, [None] * self._input_count
        try:
            # On this thread, because a device's one engine thread may be waiting for this very pass.
            with torch.autograd.set_multithreading_enabled(False):
                torch.autograd.backward(
                    [output for output, _ in roots],
                    [gradient.to(output.device) for output, gradient in roots],
                    retain_graph=retains,
                    inputs=None if accumulates else [_CALLER],
                )
            return _pass.gradients
        finally:
            _pass.graph, _pass.gradients = None, []
            for hook in hooks:
                hook.remove()
            if not retains:
                self.outputs = [None if index in used else output for index, output in enumerate(self.outputs)]
                self.moments = [] if self.is_freed else self.moments


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entry: object, inputs: list[torch.Tensor], edge: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.entry = entry
        return tuple(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        if _pass.graph is not None and _pass.graph.entry is ctx.entry:
            _pass.gradients = list(gradients)
        elif any(gradient is not None for gradient in gradients):
            raise GradientError(
                "a gradient has reached the arguments of a remote call from outside that call's backward pass, and "
                "cannot return to its caller. Detach what the target keeps between calls or runs backward() on, or "
                "return it to the caller and take it as an argument"
            )
        return None, None, None
