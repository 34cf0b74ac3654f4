"""Backward passes: whole, or split into the input gradient and the weight gradient."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._torch import backward_from_edges, has_hooks, is_autocast_on, run_node, run_toward

# A reentrant checkpoint refuses a pass that stops at chosen inputs, and compiled code one that keeps its graph.
_INDIVISIBLE = ("Checkpoint", "CompiledFunction")


def run_backward(roots: list[torch.Tensor], seeds: list[torch.Tensor]) -> None:
    """Straight to the engine, which checks the seeds itself. `torch.autograd.backward` would do that twice."""
    if roots and is_autocast_on():
        _without_autocast(roots, backward_from_edges, roots, seeds)
    elif roots:
        backward_from_edges(roots, seeds)


def nodes_below(roots: Iterable[torch.Tensor]) -> list[Any]:
    """The whole graph, in an order that is the same in every process."""
    nodes: list[Any] = list(dict.fromkeys(get_gradient_edge(root).node for root in roots))
    seen = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def inside_a_backward_pass(function: Callable[[], None], wanted: Sequence[GradientEdge] = ()) -> None:
    """Call `function` from a pass that does nothing else, and that claims to want the gradients at those edges."""
    leaf = torch.empty((), device="cpu", requires_grad=True)
    with torch.enable_grad():
        root: Any = leaf.clone()
    root.grad_fn.register_prehook(lambda _: function())
    run_toward(root, leaf.detach(), [leaf, *wanted])


class SplitBackward:
    """A backward pass in two halves, which together do no more work than the whole.

    The first half runs the nodes that lead to `anchor`. Some of them, such as a matrix product, are forks: they
    also lead to weights. The second half asks the forks for those other results, and goes on from there.
    """

    def __init__(self, roots: list[torch.Tensor], seeds: list[torch.Tensor], anchor: torch.Tensor) -> None:
        self._roots = roots  # they keep the graph alive
        self._seeds = seeds
        self._anchor = anchor
        self._forks: dict[Any, dict[int, GradientEdge]] = {}  # each with those of its edges that lead to weights
        self._entering: dict[Any, Sequence[torch.Tensor | None]] = {}  # what the first half gave each fork
        self._starts: list[tuple[GradientEdge, torch.Tensor]] = []  # of the second half

    def input_gradient(self) -> None:
        nodes = nodes_below(self._roots)
        early = _leading_to(get_gradient_edge(self._anchor).node, nodes)
        for node in filter(early.__contains__, nodes):
            edges = enumerate(node.next_functions)
            if late := {i: GradientEdge(*edge) for i, edge in edges if edge[0] is not None and edge[0] not in early}:
                self._forks[node] = late
        is_whole = any(is_custom(node) and any(word in node.name() for word in _INDIVISIBLE) for node in nodes)
        # A hook on a fork's results would see only half of them.
        if is_whole or any(not is_custom(node) and has_hooks(node) for node in self._forks):
            run_backward(self._roots, self._seeds)
            self._roots, self._seeds, self._forks = [], [], {}
            return
        roots, seeds = [], []
        for root, seed in zip(self._roots, self._seeds, strict=True):
            if (edge := get_gradient_edge(root)).node in early:
                roots.append(root)
                seeds.append(seed)
            else:
                self._starts.append((edge, seed.clone()))
        with contextlib.ExitStack() as stack:
            for node in self._forks:
                self._watch(node, stack)
            if roots:
                grad = functools.partial(torch.autograd.grad, retain_graph=True, allow_unused=True)
                _without_autocast(roots, grad, roots, self._anchor, seeds)

    def weight_gradient(self) -> None:
        if self._entering:
            wanted = [edge for node in self._entering for edge in self._forks[node].values()]
            _without_autocast(self._roots, inside_a_backward_pass, self._run_forks, wanted)
        if self._starts:
            _without_autocast(self._roots, backward_from_edges, *zip(*self._starts, strict=True))

    def _watch(self, node: Any, stack: contextlib.ExitStack) -> None:
        if is_custom(node):  # it computes all its results at once, and may not bear a second call
            hook = node.register_hook(lambda results, _: self._keep(node, results, is_copied=True))
        else:
            hook = node.register_prehook(functools.partial(self._note, node))
        stack.callback(hook.remove)

    def _note(self, node: Any, gradients: Sequence[torch.Tensor | None]) -> None:
        """Copies, since a fork may pass its gradient on as it is, to a hook or a function that changes it in place."""
        self._entering[node] = [each if each is None else each.clone() for each in gradients]

    def _run_forks(self) -> None:
        """Directly, since the engine would run their hooks again, and all that lies between two uses of a weight."""
        while self._entering:
            node, gradients = self._entering.popitem()
            if any(gradient is not None for gradient in gradients):
                self._keep(node, run_node(node, gradients))

    def _keep(self, node: Any, results: Sequence[Any], is_copied: bool = False) -> None:
        for i, edge in self._forks[node].items():
            if results[i] is not None:
                self._starts.append((edge, results[i].clone() if is_copied else results[i]))


def _leading_to(goal: Any, nodes: list[Any]) -> set[Any]:
    above = defaultdict(list)
    for node in nodes:
        for following, _ in node.next_functions:
            above[following].append(node)
    found, pending = {goal}, [goal]
    while pending:
        new = set(above[pending.pop()]) - found
        found |= new
        pending += new
    return found


def _without_autocast(roots: list[torch.Tensor], function: Callable[..., Any], *args: Any) -> Any:
    """The caller's autocast is meant for forward passes. It is turned off for one kind of device at a time."""
    for root in roots:
        kind = root.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return _without_autocast(roots, function, *args)
    return function(*args)
