"""All that is behind one `RemoteModule` and its stand-in parameter."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler

from .._base.errors import GradientError
from .._torch.stand_ins import StandIn
from . import arithmetic
from .arithmetic import Chain
from .copies import Pin
from .gradient import RemoteGradient
from .line import Line
from .scaling import Scaling
from .tabs import Tab, Tabs


class Caller:
    """What a service tells apart. It does not refer to the stand-in, so that neither waits for the collector."""

    def __init__(self, line: Line, original: "Caller | None" = None) -> None:
        self.line = line
        self.tabs = Tabs(line)
        self.scaling = Scaling(line.key)
        self.pin: Pin = Pin(line, None if original is None else original.pin)

    def __deepcopy__(self, memo: object) -> "Caller":
        return Caller(self.line.twin(), self)

    def __str__(self) -> str:
        return f"the weights of the service {self.line.key!r}"

    def step(self, scaler: GradScaler | None) -> None:
        self.line.unclaimed.raise_failure()
        tabs, scaling, pin = self.tabs.in_view(), self.scaling, self.pin
        unscaling = scaling.unscaling(tabs, scaler)
        was_counted = any(tab.overflow is not None for tab in tabs)
        if scaling.has_overflowed(tabs, scaler):
            self.tabs.clear(tabs, must=False)
            return
        if tabs:
            pin.before_step()
        new_pins = tuple(pin.unsent)
        is_finite = self.tabs.step(tabs, unscaling, pin.number if tabs else 0, new_pins)
        pin.confirm(new_pins)
        if tabs:
            pin.after_step()
        scaling.after_step(scaler, is_finite, was_counted)
        self.line.unclaimed.raise_failure()

    def zero_grad(self, set_to_none: bool) -> None:
        self.line.unclaimed.raise_failure()
        self.tabs.zero_grad(set_to_none)
        self.line.unclaimed.raise_failure()

    # What torch does to the stand-in.

    def gradient(self, stand_in: StandIn) -> torch.Tensor | None:
        return RemoteGradient.of(self, stand_in) if self._visible() else None

    def set_gradient(self, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            self.clear()
        elif isinstance(gradient, RemoteGradient):
            gradient.assign_to(self)
        elif self._visible():
            raise self.refusal("be replaced by another tensor")

    def on_optimizer_step(self) -> None:
        for tab in self._visible():
            tab.is_passed_over = True

    def on_replicated(self) -> None:
        self.scaling.is_replicated |= dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    # What it does to the stand-in's gradient.

    @property
    def changes(self) -> int:
        return sum(tab.changes for tab in self._visible())

    def clear(self) -> None:
        """`optimizer.step()`, `optimizer.zero_grad()` and then `remote.step()` is one step, and must lose nothing."""
        tabs = self._visible()
        self.tabs.clear([tab for tab in tabs if not tab.is_passed_over])
        for tab in tabs:
            tab.is_set_aside = tab.is_passed_over

    def measure(self, chain: Chain, reduction: str, order: float) -> float:
        if self.scaling.is_replicated:
            raise GradientError(
                f"each replica has its own gradients of {self}, so their norms would differ and the replicas drift "
                "apart. Clip `[p for p in model.parameters() if p.numel()]` here, and the rest in a served method"
            )
        return self._measure(chain, reduction, order)

    def change(self, chain: Chain) -> None:
        if chain and (tabs := self._visible()):
            self.tabs.change(tabs, chain)

    def unscale(self, overflow: torch.Tensor, factor: float) -> None:
        """A fused optimizer only has them checked, with a factor of 1."""
        if not self.scaling.is_replicated and not self._measure((("isfinite", ()),), "all", 0):
            overflow.fill_(1)
        self.change((("mul", (factor,)),) if factor != 1 else ())
        for tab in self._visible():
            tab.overflow = overflow
            tab.is_unscaled |= factor != 1

    def refusal(self, complaint: str) -> GradientError:
        return GradientError(
            f"the gradient of {self} is at their owner, and cannot {complaint} here. Do that in a method that the "
            "service offers, and use `[p for p in model.parameters() if p.numel()]` for the rest of the model"
        )

    def _measure(self, chain: Chain, reduction: str, order: float) -> float:
        tabs = self._visible()
        return self.tabs.measure(tabs, chain, reduction, order) if tabs else arithmetic.combine([], reduction, order)

    def _visible(self) -> Sequence[Tab]:
        return [tab for tab in self.tabs.in_view() if not tab.is_set_aside]
