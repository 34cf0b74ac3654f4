"""What a service offers: the target's methods, and the optimizer with each caller's gradients."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._base.errors import listed
from .history import History, Moment
from .modes import ThreadModes, TrainingMode

KeptGradients = dict[torch.Tensor, torch.Tensor]  # one caller's, by parameter


class Target:
    def __init__(self, target: Any, methods: Iterable[str], optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        self.optimizer = optimizer
        self.roots = _modules_of(target)
        self.mode = TrainingMode(self.roots)
        self.thread_modes = ThreadModes()
        self._target = target
        self._methods = _check_methods(target, methods)
        self._norms = [each for root in self.roots for each in root.modules() if hasattr(each, "running_var")]
        self._weights, self._statistics = History(), History()
        self._lending = threading.Lock()  # of the parameters' `.grad`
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

    def before_call(self, has_graph: bool) -> list[Moment]:
        """What the call's backward pass will have to restore."""
        moments = [self._weights.now()] if has_graph and self.optimizer is not None else []
        if self._norms:
            # Training changes the running statistics in place, and the backward pass of an evaluation reads them.
            updated = (buffer for norm in self._norms if norm.training for buffer in norm.buffers(recurse=False))
            self._statistics.before_change(updated)
            if has_graph and not all(norm.training for norm in self._norms):
                moments.append(self._statistics.now())
        return moments

    @contextlib.contextmanager
    def gradients_of(self, kept: KeptGradients) -> Iterator[None]:
        """Put a caller's gradients in the place of the owner's own, and take back what has become of them."""
        with self._lending:
            own = {parameter: parameter.grad for parameter in self._parameters()}
            try:
                for parameter in own:
                    parameter.grad = kept.get(parameter)
                yield
            finally:
                kept.clear()
                for parameter, gradient in own.items():
                    if parameter.grad is not None:
                        kept[parameter] = parameter.grad
                    parameter.grad = gradient

    def _parameters(self) -> Iterator[torch.Tensor]:
        assert self.optimizer is not None
        return (parameter for group in self.optimizer.param_groups for parameter in group["params"])

    def _before_step(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # which will make the gradients
        self._weights.before_change(each for each in self._parameters() if has_closure or each.grad is not None)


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
