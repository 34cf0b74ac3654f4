"""Runs a target under a caller's modes: training or evaluation, grad mode and autocast."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from .messages import GRAD, INFERENCE, Head
from .module import RemoteModule


class TrainingMode:
    """Switches the target's modules for the handlers that run together, and back after the last of them."""

    def __init__(self, roots: list[torch.nn.Module]) -> None:
        self._roots = roots
        self._lock = threading.Lock()
        self._users = 0
        self._owners_choice: dict[torch.nn.Module, tuple[bool, bool | None]] = {}

    def switch_for(self, training: bool | None) -> bool | None:
        """None if the modules are as wanted already, so that such calls need not wait for each other."""
        if training is None:
            return None
        with self._lock:
            modes = self._owners_choice if self._users else self._modes()
            return training if any(chosen != training for _, chosen in modes.values()) else None

    @contextlib.contextmanager
    def switched(self, training: bool) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._owners_choice = self._modes()
                    for root in self._roots:
                        root.train(training)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._switch_back()

    def _modes(self) -> dict[torch.nn.Module, tuple[bool, bool | None]]:
        """Each module's flag, and the mode that decides what it does."""
        modules = (module for root in self._roots for module in root.modules())
        return {
            each: (each.training, each.chosen_mode if isinstance(each, RemoteModule) else each.training)
            for each in modules
        }

    def _switch_back(self) -> None:
        for root in self._roots:
            root.train(self._owners_choice[root][0])  # a module's own `train` may do more than set the flag
        for module, (training, chosen) in self._owners_choice.items():
            module.training = training
            if isinstance(module, RemoteModule):
                module.chosen_mode = chosen


class ThreadModes:
    """Grad mode and autocast belong to a thread. A service's threads are otherwise in grad mode."""

    def __init__(self) -> None:
        self._cached_dtypes: dict[str, str] = {}  # by device type

    def enter(self, stack: contextlib.ExitStack, head: Head) -> None:
        if head.grad_mode != GRAD:
            stack.enter_context(torch.inference_mode() if head.grad_mode == INFERENCE else torch.no_grad())
        # All threads share torch's one cast of a weight, so it must have a graph, and the dtype that each expects.
        caches = head.grad_mode == GRAD and all(
            self._cached_dtypes.setdefault(device, name) == name for device, name in head.autocast
        )
        for device, name in head.autocast:
            if device == "cpu" or torch.cuda.is_available():
                dtype = getattr(torch, name.removeprefix("torch."))
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=caches))
