"""All that is behind one `RemoteModule` and its stand-in parameter."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler

from .._base.errors import GradientError
from .._torch.stand_ins import StandIn
from . import arithmetic
from .arithmetic import ElementwiseOps
from .copies import Pin
from .gradient import RemoteGradient
from .proxies import Proxies, Proxy
from .requester import Requester
from .scaling import Unscaler


class Caller:
    """What a service tells apart. It does not refer to the stand-in, so that neither waits for the collector."""

    def __init__(self, requester: Requester, original: "Caller | None" = None) -> None:
        self.requester = requester
        self.proxies = Proxies(requester)
        self.unscaler = Unscaler(requester.key)
        self.pin: Pin = Pin(requester, None if original is None else original.pin)

    def __deepcopy__(self, memo: object) -> "Caller":
        return Caller(self.requester.copy(), self)

    def __str__(self) -> str:
        return f"the weights of the service {self.requester.key!r}"

    def step(self, scaler: GradScaler | None) -> None:
        self.requester.unclaimed.raise_failure()
        proxies, unscaler, pin = self.proxies.in_view(), self.unscaler, self.pin
        unscaling = unscaler.unscaling(proxies, scaler)
        was_counted = any(proxy.overflow is not None for proxy in proxies)
        if unscaler.has_overflowed(proxies, scaler):
            self.proxies.clear(proxies, must=False)
            return
        if proxies:
            pin.before_step()
        new_pins = tuple(pin.unsent)
        is_finite = self.proxies.step(proxies, unscaling, pin.number if proxies else 0, new_pins)
        pin.confirm(new_pins)
        if proxies:
            pin.after_step()
        unscaler.after_step(scaler, is_finite, was_counted)
        self.requester.unclaimed.raise_failure()

    def zero_grad(self, set_to_none: bool) -> None:
        self.requester.unclaimed.raise_failure()
        self.proxies.zero_grad(set_to_none)
        self.requester.unclaimed.raise_failure()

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
        for proxy in self._visible():
            proxy.is_passed_over = True

    def on_replicated(self) -> None:
        self.unscaler.is_replicated |= dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    # What it does to the stand-in's gradient.

    @property
    def changes(self) -> int:
        return sum(proxy.changes for proxy in self._visible())

    def clear(self) -> None:
        """`optimizer.step()`, `optimizer.zero_grad()` and then `remote.step()` is one step, and must lose nothing."""
        proxies = self._visible()
        self.proxies.clear([proxy for proxy in proxies if not proxy.is_passed_over])
        for proxy in proxies:
            proxy.is_set_aside = proxy.is_passed_over

    def measure(self, ops: ElementwiseOps, reduction: str, order: float) -> float:
        if self.unscaler.is_replicated:
            raise GradientError(
                f"each replica has its own gradients of {self}, so their norms would differ and the replicas drift "
                "apart. Clip `[p for p in model.parameters() if p.numel()]` here, and the rest in a served method"
            )
        return self._measure(ops, reduction, order)

    def change(self, ops: ElementwiseOps) -> None:
        if ops and (proxies := self._visible()):
            self.proxies.change(proxies, ops)

    def unscale(self, overflow: torch.Tensor, factor: float) -> None:
        """A fused optimizer only has them checked, with a factor of 1."""
        if not self.unscaler.is_replicated and not self._measure((("isfinite", ()),), "all", 0):
            overflow.fill_(1)
        self.change((("mul", (factor,)),) if factor != 1 else ())
        for proxy in self._visible():
            proxy.overflow = overflow
            proxy.is_unscaled |= factor != 1

    def refusal(self, complaint: str) -> GradientError:
        return GradientError(
            f"the gradient of {self} is at their owner, and cannot {complaint} here. Do that in a method that the "
            "service offers, and use `[p for p in model.parameters() if p.numel()]` for the rest of the model"
        )

    def _measure(self, ops: ElementwiseOps, reduction: str, order: float) -> float:
        proxies = self._visible()
        return (
            self.proxies.measure(proxies, ops, reduction, order)
            if proxies
            else arithmetic.combine([], reduction, order)
        )

    def _visible(self) -> Sequence[Proxy]:
        return [proxy for proxy in self.proxies.in_view() if not proxy.is_set_aside]
