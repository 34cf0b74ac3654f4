"""What a service keeps for its callers. Above all, each one's gradients: here, and at the services that it calls."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from . import arithmetic
from .arithmetic import ElementwiseOps
from .graphs import Graph
from .messages import Forgotten, ProxyState, Refused
from .swapping import KeptGradients
from .target import Target

if TYPE_CHECKING:
    from .proxies import Proxies, Proxy

_GONE = "the gradients of earlier backward passes have gone. Run all of them again"
_IN_DOUBT = (
    "a backward pass has failed, and may have left some of its gradients. Call zero_grad() and run all passes again"
)


class Tenant:
    """A client, and what it has left with the service by numbers of its choosing. All that goes with the client."""

    def __init__(self) -> None:
        self.graphs: dict[int, Graph] = {}
        self.accumulators: dict[int, Accumulator] = {}
        self.pins: dict[int, object] = {}  # for each deep copy, the stamp of the weights that it stands for

    def release(self, number: int) -> None:
        for kept in (self.graphs, self.accumulators, self.pins):
            kept.pop(number, None)

    def open_accumulator(self, state: ProxyState, target: Target) -> "Accumulator":
        if (accumulator := self.accumulators.get(state.number)) is None:
            accumulator = self.accumulators[state.number] = Accumulator(target)
            if state.has_gradients:
                accumulator.problem = Forgotten(_GONE)
        return accumulator


class Accumulator:
    """One caller's gradients. Without an optimizer they are in `.grad`, where those of several cannot be told apart."""

    def __init__(self, target: Target) -> None:
        self.kept: KeptGradients | None = None if target.optimizer is None else {}
        self.branches: dict[Proxies, list[Proxy]] = {}  # by each RemoteModule that the target called for this caller
        self.problem: Forgotten | Refused | None = None  # why they are not all the caller's, each once
        self._target = target

    @property
    def has_gradients(self) -> bool:
        is_here = bool(self.kept) or self in self._target.contributors
        return is_here or any(proxy.has_gradients for proxies in list(self.branches.values()) for proxy in proxies)

    @property
    def is_in_grad(self) -> bool:
        if self in (contributors := self._target.contributors):
            contributors.refresh()
        return self in contributors

    def catch_up(self, state: ProxyState) -> None:
        """Act on what has happened at the caller since its last request."""
        if state.was_cleared:
            self.clear(must=False)
        elif state.has_failed and self.is_in_grad:
            raise Refused(_IN_DOUBT)
        elif state.has_failed and not state.has_gradients:  # so all that is here comes from that pass
            self.clear(must=False)
        elif state.has_failed and self.has_gradients:
            self.problem = self.problem or Refused(_IN_DOUBT)

    def check(self) -> None:
        if self.problem is not None:
            raise type(self.problem)(*self.problem.args)

    def gradients(self, must: bool = True) -> list[torch.Tensor]:
        """Those at this service. If they are mixed with other callers', it raises, or else gives none."""
        if self.kept is not None:
            return list(self.kept.values())
        if not self.is_in_grad:
            return []
        if self._target.contributors.is_alone(self):
            return self._target.contributors.gradients()
        if must:
            raise Refused(
                "it has no optimizer, so this caller's gradients have been added to those of others. Give tl.serve "
                "the optimizer, or clear and clip them at the owner and leave this RemoteModule's parameter out"
            )
        return []

    def clear(self, must: bool) -> None:
        if self.kept is not None:
            self.kept.clear()
        elif self.gradients(must):
            self._target.contributors.zero_grad()
        self.problem = None
        for proxies, branches in list(self.branches.items()):
            proxies.clear(branches, must)

    def measure(self, ops: ElementwiseOps, reduction: str, order: float) -> float:
        self.check()
        parts = arithmetic.measure(self.gradients(), ops, reduction, order)
        parts += [proxies.measure(branches, ops, reduction, order) for proxies, branches in self.open_branches()]
        return arithmetic.combine(parts, reduction, order)

    def change(self, ops: ElementwiseOps) -> None:
        self.check()
        if ops:
            arithmetic.change(self.gradients(), ops)
            for proxies, branches in self.open_branches():
                proxies.change(branches, ops)

    def open_branches(self) -> "list[tuple[Proxies, list[Proxy]]]":
        found = [(proxies, [each for each in branches if each.is_open]) for proxies, branches in self.branches.items()]
        return [each for each in found if each[1]]

    def absorb(self, others: "Sequence[Accumulator]") -> None:
        for other in others:
            if self.kept is not None and other.kept is not None:
                add_up(self.kept, other.kept)
            self._target.contributors.merge(self, other)
            for proxies, branches in other.branches.items():
                self.branches.setdefault(proxies, []).extend(branches)
            self.problem, other.problem, other.branches = self.problem or other.problem, None, {}


def add_up(total: KeptGradients, part: KeptGradients) -> None:
    """It empties `part`."""
    while part:
        parameter, gradient = part.popitem()
        total[parameter] = arithmetic.add(total.get(parameter), gradient)  # type: ignore[assignment]
