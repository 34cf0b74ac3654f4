"""Checks a model that is split over peers against the unsplit one."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import GroupClient
from .._torch import without_recompile_limits
from ..pipeline._passes.share import arguments_for
from ..pipeline._tensors.trees import map_tensors
from ._compare import TOLERANCES, Named, Outcome, compare, leaves_of, named, named_leaves
from ._peers import run_peers

_Backend = str | Callable[..., Any] | None


class _Variant(NamedTuple):
    dtype: torch.dtype
    backend: _Backend
    output_grads: list[torch.Tensor | None]  # one for each leaf of the output

    def __str__(self) -> str:
        return f"in {self.dtype}, {'eager' if self.backend is None else 'compiled'}"


def assert_split_matches(
    parts: Sequence[nn.Module],
    *inputs: Any,
    whole: nn.Module | None = None,
    output_grad: Any = None,
    dtypes: Sequence[torch.dtype] = tuple(TOLERANCES),
    backend: _Backend = "inductor",
    repeats: int = 5,
    tolerance: float | None = None,
    **options: Any,
) -> None:
    """Run each part on a peer of its own, and compare outputs and gradients with those of the unsplit model.

    It works on copies, in each dtype, eager and compiled. Raises `AssertionError` at the first difference.

    Args:
        parts: the modules, in order. A tuple is spread over the next one's arguments; other values are passed whole.
        inputs: the arguments of the first part.
        whole: the model whose layers the parts are made of. By default, the parts one after the other.
        output_grad: the gradient of the output, nested like it. By default, fixed random numbers.
        dtypes: the parameters, buffers and floating-point inputs are cast to each of these in turn.
        backend: the `torch.compile` backend of the compiled runs. `None` leaves them out.
        repeats: how many runs of each kind must agree bit for bit.
        tolerance: the error allowed, as a fraction of the largest output or gradient. The default suits the dtype.
        options: keywords for `run_peers`, such as `processes` or `transport`.
    """
    parts = list(parts)
    if len(parts) < 2 or not all(isinstance(part, nn.Module) for part in parts):
        raise TypeError("parts must be a list of two or more modules")
    if not dtypes or not set(dtypes) <= set(TOLERANCES):
        raise ValueError(f"dtypes must be some of {list(TOLERANCES)}, not {dtypes!r}")
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}")
    whole = _InTurn(parts) if whole is None else whole
    names = _names_in(whole, parts)
    expected, variants = {}, []
    for dtype in dtypes:
        expected[dtype], output_grads = _run_unsplit(whole, inputs, output_grad, dtype)
        variants += [_Variant(dtype, each, output_grads) for each in ([None] if backend is None else [None, backend])]
    peers = [
        functools.partial(_run_part, part, names[index], index, len(parts), inputs, variants, repeats)
        for index, part in enumerate(parts)
    ]
    by_part = run_peers(*peers, **{"time_limit": 600.0, **options})
    for variant, *repeats_by_part in zip(variants, *by_part, strict=True):
        first, *later = (_merge(runs) for runs in zip(*repeats_by_part, strict=True))
        for number, run in enumerate(later, 2):
            context = f"{variant}, run {number} differs from run 1 (is dropout on? then call eval() first)"
            compare(run, first, 0.0, context)
        if variant.backend is not None:
            first = _without_spurious_zeros(first, expected[variant.dtype])
        limit = TOLERANCES[variant.dtype] if tolerance is None else tolerance
        compare(first, expected[variant.dtype], limit, f"{variant}, the split model differs from the unsplit one")


class _InTurn(nn.Module):
    def __init__(self, parts: list[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, *inputs: Any) -> Any:
        return functools.reduce(lambda value, part: part(*arguments_for(part, value)), self.parts, inputs)


def _names_in(whole: nn.Module, parts: list[nn.Module]) -> list[list[str]]:
    """What the whole model calls each part's parameters."""
    names = {parameter: name for name, parameter in whole.named_parameters()}
    for index, part in enumerate(parts):
        for name, parameter in part.named_parameters():
            if parameter not in names:
                raise ValueError(f"{name!r} of part {index} is not a parameter of whole; make the parts of its layers")
    return [[names[parameter] for parameter in part.parameters()] for part in parts]


@torch.enable_grad()
def _run_unsplit(
    whole: nn.Module, inputs: tuple[Any, ...], output_grad: Any, dtype: torch.dtype
) -> tuple[Outcome, list[torch.Tensor | None]]:
    model, leaves = _cast_module(whole, dtype), _cast_inputs(inputs, dtype)
    output = model(*map_tensors(torch.clone, leaves))
    floats = [x for x in leaves_of(output) if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()]
    if floats and not any(each.detach().to_dense().isfinite().any() for each in floats):
        raise ValueError(
            f"in {dtype}, the unsplit model's output has no finite value, so a match would prove nothing; "
            "use other inputs, or leave that dtype out of dtypes"
        )
    if output_grad is None:
        generator = torch.Generator().manual_seed(0)
        output_grad = map_tensors(lambda x: torch.randn(x.shape, generator=generator), output)
    output_grads = leaves_of(output_grad)
    pairs = itertools.zip_longest(leaves_of(output), output_grads, fillvalue=torch.empty(0))
    if any(isinstance(grad, torch.Tensor) and grad.shape != getattr(leaf, "shape", None) for leaf, grad in pairs):
        raise ValueError("output_grad must be nested and shaped like the output, with None for no gradient")
    if (loss := _loss(output, output_grads)).requires_grad:
        loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Outcome(named("output", output), gradients | _input_gradients(leaves)), output_grads


def _run_part(
    part: nn.Module,
    names: list[str],
    index: int,
    count: int,
    inputs: tuple[Any, ...],
    variants: list[_Variant],
    repeats: int,
    client: GroupClient,
) -> list[list[Outcome]]:
    def run_once(variant: _Variant) -> Outcome:
        module = _cast_module(part, variant.dtype)  # afresh, because a run may change the buffers
        leaves = _cast_inputs(inputs, variant.dtype) if index == 0 else ()
        value = map_tensors(torch.clone, leaves) if index == 0 else client.recv(f"part{index}")
        arguments = arguments_for(module, value)
        output = module(*arguments) if variant.backend is None else _apply_compiled(module, arguments, variant.backend)
        is_last = index == count - 1
        client.backward(_loss(output, variant.output_grads) if is_last else client.send(f"part{index + 1}", output))
        client.barrier("run", count)  # so that no part computes while another one compiles
        gradients = {name: parameter.grad for name, parameter in zip(names, module.parameters(), strict=True)}
        return Outcome(named("output", output) if is_last else {}, gradients | _input_gradients(leaves))

    return [[run_once(variant) for _ in range(repeats)] for variant in variants]


def _apply(module: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return module(*arguments)


def _apply_compiled(module: nn.Module, arguments: tuple[Any, ...], backend: Any) -> Any:
    compiled = torch.compile(_apply, backend=backend, dynamic=False)
    # Past the usual limits, which a few parts and dtypes would reach, the rest would run eagerly in silence.
    with without_recompile_limits():
        return compiled(module, arguments)


def _cast_module(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    return copy.deepcopy(module).to(dtype)  # a copy has no gradients


def _cast_inputs(inputs: tuple[Any, ...], dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor

    return map_tensors(cast, inputs)


def _loss(output: Any, output_grads: list[torch.Tensor | None]) -> torch.Tensor:
    """A number whose gradient with respect to the output is `output_grads`, exactly."""
    loss = torch.zeros(())
    for leaf, gradient in zip(leaves_of(output), output_grads, strict=False):
        if isinstance(leaf, torch.Tensor) and isinstance(gradient, torch.Tensor) and leaf.shape == gradient.shape:
            loss = loss + (leaf * gradient.to(leaf)).sum().real.cpu()
    return loss


def _input_gradients(leaves: Any) -> Named:
    return {name: getattr(leaf, "grad", None) for name, leaf in named_leaves(leaves, "inputs").items()}


def _merge(runs: Sequence[Outcome]) -> Outcome:
    """A weight that several parts share gets the sum of their gradients."""
    gradients: Named = {}
    for name, gradient in (item for run in runs for item in run.gradients.items()):
        if gradient is not None:
            gradients[name] = gradients[name] + gradient if name in gradients else gradient
    return Outcome(runs[-1].outputs, gradients)


def _without_spurious_zeros(run: Outcome, expected: Outcome) -> Outcome:
    """Behind an unused output, a compiled part gives zeros where an eager one gives no gradient."""
    gradients = {
        name: gradient
        for name, gradient in run.gradients.items()
        if expected.gradients.get(name) is not None or gradient.to_dense().any()
    }
    return Outcome(run.outputs, gradients)
