"""How a loss was reduced to one number, as its last operations show.

In grad mode they are in the loss's graph. Without a graph, a dispatch mode notes them as they run.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..._torch import ThreadDispatchMode, named_arguments, saved_in

SUM, MEAN, OTHER = "sum", "mean", "other"
_REDUCTIONS = {1: MEAN, 2: SUM}  # as torch's operators number them
_NEUTRAL = {
    *("add", "sub", "neg", "view", "unsafeview", "reshapealias", "squeeze", "unsqueeze", "clone", "alias", "detach"),
    *("tocopy", "totorchtensor", "redistribute"),
}
_NARROWER = {torch.int64: torch.int32, torch.float64: torch.float32}
_CONSTANT = re.compile("zeros|ones|full|liftfresh|scalartensor")  # these have no node in a graph


class CrossEntropy(NamedTuple):
    labels: torch.Tensor
    ignored: int
    class_weights: torch.Tensor | None


class Term(NamedTuple):
    """One of the numbers that add up to a loss."""

    kind: str
    divisor: Any = None  # a number or a tensor, where it shows. For a sum, that of a constant factor.
    cross_entropy: CrossEntropy | None = None


class _RecordedOp(NamedTuple):
    name: str
    inputs: list[Any]  # those that other operations have made
    argument: Callable[[str], Any]  # None for one that it lacks


class LossRecorder(ThreadDispatchMode):
    """Notes how each tensor of one element is made."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: dict[int, int] = {}  # for the id of a tensor, the number of its operation
        self._operations: list[tuple[_RecordedOp, torch.Tensor]] = []  # the tensor is kept, and with it its id

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = func(*args, **(kwargs or {}))
        result = results[0] if isinstance(results, tuple) and results else results
        if isinstance(result, torch.Tensor) and result.numel() == 1 and hasattr(func, "overloadpacket"):
            if _CONSTANT.search(name := _plain(func.__name__)):
                return results
            named = named_arguments(func, args, kwargs or {})
            named["self_sym_sizes"] = getattr(named.pop("self", None), "shape", None)
            named["total_weight"] = results[-1] if isinstance(results, tuple) else None
            inputs = [self._made.get(id(each)) for each in args if isinstance(each, torch.Tensor)]
            self._made[id(result)] = len(self._operations)
            self._operations.append((_RecordedOp(name, inputs, named.get), result))
        return results

    def terms(self, loss: torch.Tensor) -> list[Term]:
        return list(_terms(self._made.get(id(loss)), lambda number: self._operations[number][0]))


def terms_in_graph(loss: torch.Tensor) -> list[Term]:
    return list(_terms(loss.grad_fn, _of_node))


def _of_node(node: Any) -> _RecordedOp:
    return _RecordedOp(
        _plain(node.name()), [each for each, _ in node.next_functions], functools.partial(saved_in, node)
    )


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """The same for an operator and its node, as in `nll_loss_forward.default` and `NllLossBackward0`."""
    return re.sub(r"\..*|Backward\d*$|forward|2[dD]|_", "", name).lower()


def _terms(last: Any, describe: Callable[[Any], _RecordedOp]) -> Iterator[Term]:
    """From left to right. Each place that is pending has the term that a sum would be there."""
    pending, seen = [(last, Term(SUM))], {None}
    while pending:
        place, as_sum = pending.pop()
        if place in seen:
            continue
        seen.add(place)
        name, inputs, argument = describe(place)
        if name in _NEUTRAL or (name in (SUM, MEAN) and argument("self_sym_sizes") == ()):
            pending += [(each, as_sum) for each in reversed(inputs)]
        elif name == "mul":
            factor = argument("other")
            is_constant = isinstance(factor, int | float) or (isinstance(factor, torch.Tensor) and factor.is_cpu)
            is_first = is_constant and as_sum == Term(SUM) and not getattr(factor, "requires_grad", False)
            scaled = Term(SUM, 1 / abs(factor)) if is_first and factor else Term(MEAN)
            pending += [(each, scaled) for each in reversed(inputs)]
        elif name == "div":
            pending.append((inputs[0], Term(MEAN, _as_written(argument("other")))))
        else:
            kind = name if name in (SUM, MEAN) else _REDUCTIONS.get(argument("reduction"), OTHER)
            yield as_sum if kind == SUM else _mean(name, argument) if kind == MEAN else Term(OTHER)


def _as_written(value: Any) -> Any:
    """A graph saves a Python number as a tensor, which unlike a real one yields to a narrower dtype."""
    if type(value) is torch.Tensor and not value.ndim and value.dtype in _NARROWER:
        narrower = torch.empty((), dtype=_NARROWER[value.dtype], device="cpu")
        return value.item() if torch.result_type(value, narrower) is narrower.dtype else value
    return value


def _mean(name: str, argument: Callable[[str], Any]) -> Term:
    if name != "nllloss":
        shape = getattr(argument("self"), "shape", argument("self_sym_sizes"))
        return Term(MEAN, None if shape is None else torch.Size(shape).numel())
    labels, total = argument("target"), argument("total_weight")
    if type(labels) is not torch.Tensor or type(total) is not torch.Tensor:
        return Term(MEAN)
    ignored = (argument("ignore_index") + 2**63) % 2**64 - 2**63  # a node may give it unsigned
    return Term(MEAN, total, CrossEntropy(labels, ignored, argument("weight")))
