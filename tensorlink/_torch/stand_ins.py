"""A parameter that stands for weights in another process, and what torch's training tools must know of one.

`zero_grad`, `requires_grad_`, clipping and `GradScaler` find their work through `parameters()`. So does code that must
pass a stand-in by, and has no hook for that: an optimizer's step, the wrappers that replicate a model, and what saves
or converts a module. It is recognised by its frames.
"""

import copy
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.amp.grad_scaler import OptState
from torch.utils import _foreach_utils

from . import outside_graphs

_ON_OWN_WEIGHTS = ("_apply", "_save_to_state_dict", "_load_from_state_dict")
_WRAPPERS = ("torch.nn.parallel.", "torch.distributed.utils", "torch.distributed.fsdp._", "torch.distributed._compos")


class Original(Protocol):
    """What a stand-in stands for."""

    def gradient(self, stand_in: "StandIn") -> torch.Tensor | None: ...

    def set_gradient(self, gradient: torch.Tensor | None) -> None: ...

    def on_optimizer_step(self) -> None: ...

    def on_replicated(self) -> None: ...


class StandIn(torch.nn.Parameter):
    """It has no elements, and its `.grad` is its original's affair."""

    original: Original

    @classmethod
    def of(cls, original: Original) -> "StandIn":
        with torch.inference_mode(False):
            stand_in = torch.Tensor._make_subclass(cls, torch.empty(0, device="cpu"), True)
        stand_in.original = original
        return stand_in

    @property
    @outside_graphs
    def grad(self) -> torch.Tensor | None:
        if _is_optimizers_step(sys._getframe(1)):
            self.original.on_optimizer_step()
            return None
        return self.original.gradient(self)

    @grad.setter
    @outside_graphs
    def grad(self, gradient: torch.Tensor | None) -> None:
        self.original.set_gradient(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.original.set_gradient(None)

    def follow(self, converted: torch.Tensor) -> None:
        """Take that dtype and device, since programs read a model's from its first parameter."""
        if torch._has_compatible_shallow_copy_type(self, converted):
            self.data = converted

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        twin = memo[id(self)] = StandIn.of(copy.deepcopy(self.original, memo))
        twin.follow(self.detach().clone())
        twin.requires_grad = self.requires_grad
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter standing for {self.original}"


class _Slots(dict[str, Any]):
    """A stand-in is not saved. DDP would wait for its gradient in every step, and want it on the others' device."""

    def items(self) -> Any:
        frame: FrameType | None = sys._getframe(1)
        if frame is not None and frame.f_code.co_name in _ON_OWN_WEIGHTS:
            return self._others()
        while frame is not None and frame.f_globals.get("__name__") == torch.nn.Module.__module__:
            frame = frame.f_back
        if frame is None or not frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
            return super().items()
        for each in self.values():
            if isinstance(each, StandIn):
                each.original.on_replicated()
        return self._others()

    def _others(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in super().items() if not isinstance(each, StandIn)]


def give_stand_in(module: torch.nn.Module, name: str, stand_in: StandIn) -> None:
    module._parameters = _Slots({name: stand_in})


def _is_optimizers_step(frame: FrameType) -> bool:
    while frame.f_code.co_name in ("<listcomp>", "<genexpr>", "<lambda>") and frame.f_back is not None:
        frame = frame.f_back
    code = frame.f_code
    is_method = code.co_varnames[:1] == ("self",) and code.co_name != "zero_grad"
    return is_method and isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)


def allow_foreach(cls: type[torch.Tensor]) -> None:
    """Or one such gradient would make torch clip all the others one by one."""
    _foreach_utils._foreach_supported_types.append(cls)


def without_subclasses() -> Any:
    """A context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def scaler_round(scaler: Any) -> object:
    """An object that each `update()` replaces."""
    return scaler._per_optimizer_states


def may_have_rescaled(scaler: Any) -> bool:
    """Whether the last thing that it did was an `update()` that changed the scale."""
    has_changed = not scaler._get_growth_tracker() and scaler.get_scale() != scaler._init_scale
    return has_changed and not scaler._per_optimizer_states


def overflow_beside(scaler: Any, flag: torch.Tensor) -> bool:
    """Whether the scaler found an overflow, on any device, in the optimizer for which it made this flag."""
    records = (each["found_inf_per_device"].values() for each in scaler._per_optimizer_states.values())
    flags: Sequence[torch.Tensor] = next((list(each) for each in records if any(one is flag for one in each)), [flag])
    return any(flags)


def record_step(scaler: Any, stepper: object, overflowed: bool) -> None:
    """Have its next `update()` count this step as it does an optimizer's."""
    if scaler._scale is not None:
        record = scaler._per_optimizer_states[id(stepper)]
        found = record["found_inf_per_device"].setdefault(scaler._scale.device, torch.zeros_like(scaler._scale))
        found.add_(overflowed)
        record["stage"] = OptState.STEPPED
