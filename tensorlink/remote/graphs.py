"""The owner's half of a call's autograd graph."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._base.errors import GradientError
from .._torch import backward_from_edges
from .arithmetic import add
from .history import Stash

Gradients = Sequence[torch.Tensor | None]

with torch.inference_mode(False):
    _CALLER = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)  # what the arguments come from


class _RunningBackward(threading.local):
    graph: "Graph | None" = None  # whose backward pass this thread is running
    gradients: list[torch.Tensor | None]  # of its inputs


_pass = _RunningBackward()


class _Output(NamedTuple):
    """Where a tensor of the result is in the graph. Its memory is not needed."""

    edge: GradientEdge
    device: torch.device
    keeper: torch.Tensor | None  # the edge to a custom function does not keep that function's graph alive

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Output":
        edge = get_gradient_edge(tensor)
        return cls(edge, tensor.device, tensor if isinstance(edge.node, BackwardCFunction) else None)


class Graph:
    """It exists from the moment that the request is read, so that a release can never come before it."""

    def __init__(self) -> None:
        self.stashes: list[Stash] = []
        self.training: bool | None = None
        self.entry = object()  # identifies it to the node of its inputs, which must not keep it alive
        self._input_count = 0
        self._outputs: dict[int, _Output] = {}  # by position, until a pass has used them up

    @property
    def is_freed(self) -> bool:
        return not self._outputs

    def begin_at(self, inputs: list[torch.Tensor]) -> Any:
        self._input_count = len(inputs)
        # They go in as a list, so that they come out as new results that accept in-place operations.
        return _Inputs.apply(self.entry, inputs, _CALLER)  # type: ignore[no-untyped-call]

    def end_at(self, outputs: list[torch.Tensor]) -> None:
        self._outputs = dict(enumerate(map(_Output.of, outputs)))

    def leaves(self) -> Iterator[torch.Tensor]:
        """The owner's tensors that its backward pass can give a gradient."""
        nodes: list[Any] = [output.edge.node for output in self._outputs.values()]
        seen = {None, *nodes}
        for node in nodes:
            if not node.next_functions and (leaf := getattr(node, "variable", _CALLER)) is not _CALLER:
                yield leaf
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    nodes.append(following)

    def backward(self, gradients: Gradients, accumulates: bool, retains: bool) -> Gradients:
        """The gradients of the inputs. Those of the parameters are computed only if it `accumulates`."""
        outputs = self._outputs
        used = {index for index, gradient in enumerate(gradients) if gradient is not None}
        if not used <= outputs.keys():
            raise GradientError(
                "this is a second backward pass through a part of the result whose graph has been freed. "
                "Add the losses up and run one pass, or give the first one retain_graph=True"
            )
        edges = [outputs[index].edge for index in used]
        seeds = [on_device(gradients[index], outputs[index].device) for index in used]
        # An output that lies on the way from another, as logits do from a loss, is used up as well.
        hooks = [
            outputs[index].edge.node.register_prehook(lambda _, index=index: used.add(index))
            for index in outputs.keys() - used
        ]
        _pass.graph, _pass.gradients = self, [None] * self._input_count
        try:
            # On this thread, because a device's one engine thread may be waiting for this very pass.
            with torch.autograd.set_multithreading_enabled(False):
                backward_from_edges(edges, seeds, retain_graph=retains, inputs=() if accumulates else (_CALLER,))
            return _pass.gradients
        finally:
            _pass.graph, _pass.gradients = None, []
            for hook in hooks:
                hook.remove()
            if not retains:
                self._outputs = {index: output for index, output in outputs.items() if index not in used}


def on_device(gradient: Any, device: torch.device) -> Any:
    return gradient if gradient is None or gradient.device == device else gradient.to(device)


class _Inputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entry: object, inputs: list[torch.Tensor], edge: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.entry = entry
        return tuple(inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, None, None]:
        if _pass.graph is not None and _pass.graph.entry is ctx.entry:
            # A reentrant checkpoint's own pass comes here too, if its function uses an argument that it was not given.
            _pass.gradients = list(map(add, _pass.gradients, gradients))
        elif any(gradient is not None for gradient in gradients):
            raise GradientError(
                "a gradient has reached the arguments of a remote call from outside that call's backward pass, and "
                "cannot return to its caller. Detach what the target keeps between calls or runs backward() on, or "
                "return it to the caller and take it as an argument"
            )
        return None, None, None
