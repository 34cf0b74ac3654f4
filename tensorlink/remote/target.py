"""What a service offers: the target's methods, and the optimizer with each caller's gradients."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from .._base.errors import GradientError, listed
from .._torch import version_of
from .._torch.stand_ins import StandIn
from .contributors import Contributors
from .history import History, Stash
from .modes import ThreadModes, TrainingMode
from .swapping import GradSwap
from .turns import current_turn

if TYPE_CHECKING:
    from .accumulators import Accumulator
    from .graphs import Graph

_CHANGED_IN_THE_PAST = (
    "the weights cannot be changed now, since a call is running at earlier ones, from before a step. "
    "Change them in a method that the service offers, before that method calls any other service"
)


class Target:
    def __init__(
        self, target: Any, methods: Iterable[str], optimizer: torch.optim.Optimizer | None, threads: int
    ) -> None:
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.roots = _modules_of(target)
        self.mode = TrainingMode(self.roots)
        self.thread_modes = ThreadModes()
        self.is_concurrent = threads > 1
        self.grad_swap = GradSwap(self.parameters)
        self.contributors = Contributors(self.parameters)
        self.prepared: WeakKeyDictionary[Accumulator, int] = WeakKeyDictionary()  # each with its step's token
        self.steps = 0
        self._target = target
        self._is_module = isinstance(getattr(target, "__self__", target), torch.nn.Module)
        self._found: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._is_rewound = False
        self._methods = _check_methods(target, methods)
        self._norms = [each for root in self.roots for each in root.modules() if hasattr(each, "running_var")]
        self._weights, self._statistics = History(), History()
        self._hook: Any = None

    def watch_optimizer(self) -> None:
        """By a hook, so that a step of the owner's own is as harmless as a caller's."""
        if self.optimizer is not None:
            self._hook = self.optimizer.register_step_pre_hook(self._before_step)

    def unwatch_optimizer(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def method(self, name: str) -> Callable[..., Any]:
        if name not in self._methods:
            raise AttributeError(f"{name!r} is not offered; the methods are {listed(map(repr, self._methods))}")
        is_target = name == "forward" and callable(self._target)
        function: Callable[..., Any] = self._target if is_target else getattr(self._target, name)
        return function

    def parameters(self) -> list[torch.Tensor]:
        """Those whose gradients are the callers' concern. A stand-in's are at another service."""
        found: Iterable[torch.Tensor]
        if self.optimizer is not None:
            found = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        else:
            used = [ref() for ref in self._found.valuerefs()]  # unlike `values`, safe while another pass adds to it
            own = (each for root in self.roots for each in root.parameters())
            found = dict.fromkeys([*own, *(each for each in used if each is not None)])
        return [each for each in found if type(each) is not StandIn]

    def find_parameters(self, graph: "Graph") -> None:
        """Only its graph tells which ones a function uses."""
        for leaf in () if self._is_module else graph.leaves():
            self._found[id(leaf)] = leaf

    def stamp(self) -> object:
        """It differs from an earlier one if the weights have changed."""
        tensors = [*self.parameters(), *(each for root in self.roots for each in (*root.parameters(), *root.buffers()))]
        return self.steps, [(id(each), each.is_inference() or version_of(each)) for each in tensors]

    def weights_now(self) -> Stash | None:
        return None if self.optimizer is None else self._weights.now()

    @contextlib.contextmanager
    def rewound(self, stash: Stash, is_checked: bool = False) -> Iterator[None]:
        """For a handler that runs alone. What it changes in those tensors is undone."""
        was_rewound, self._is_rewound = self._is_rewound, True
        try:
            with stash.restored():
                yield
                if is_checked and not stash.is_intact():
                    raise GradientError(_CHANGED_IN_THE_PAST)
        finally:
            self._is_rewound = was_rewound

    def before_call(self, has_graph: bool) -> list[Stash]:
        """What the call's backward pass will have to restore."""
        stashes = [self._weights.now()] if has_graph and self.optimizer is not None else []
        if self._norms:
            # Training changes the running statistics in place, and the backward pass of an evaluation reads them.
            updated = (buffer for norm in self._norms if norm.training for buffer in norm.buffers(recurse=False))
            self._statistics.before_change(updated)
            if has_graph and not all(norm.training for norm in self._norms):
                stashes.append(self._statistics.now())
        return stashes

    def _before_step(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_rewound:
            raise GradientError(_CHANGED_IN_THE_PAST)
        if self.grad_swap.is_swapped and current_turn() is None:
            raise GradientError(
                "the optimizer cannot step now, since `.grad` holds a caller's gradients while its call runs. "
                "Step in a method that the service offers"
            )
        self.steps += 1
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which will make the gradients
        self._weights.before_change(each for each in self.parameters() if has_closure or each.grad is not None)


def _modules_of(target: Any) -> list[torch.nn.Module]:
    """The target, the module whose method it is, or the modules among its attributes."""
    holder = getattr(target, "__self__", target)
    if isinstance(holder, torch.nn.Module):
        return [holder]
    return [each for each in getattr(holder, "__dict__", {}).values() if isinstance(each, torch.nn.Module)]


def _check_methods(target: Any, methods: Iterable[str]) -> dict[str, None]:
    if isinstance(methods, str):
        raise TypeError(f"methods takes a list of names, such as [{methods!r}]")
    names = dict.fromkeys(["forward"] if callable(target) else [])
    for name in methods:
        if not isinstance(name, str):
            raise TypeError(f"methods takes names, not a {type(name).__name__}")
        if name not in names and not callable(getattr(target, name, None)):
            raise ValueError(f"methods names {name!r}, but the {type(target).__name__} has no such method")
        names[name] = None
    if not names:
        raise TypeError(f"a {type(target).__name__} cannot be called, so name what it offers in methods=")
    return names
