"""A remote step under the caller's `GradScaler`."""

import weakref
from collections.abc import Sequence

import torch
from torch.amp.grad_scaler import GradScaler

from .._base.errors import GradientError
from .._torch.stand_ins import may_have_rescaled, overflow_beside, record_step, scaler_round
from .arithmetic import ElementwiseOps
from .proxies import Proxy

_known: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()  # those that some step has been given


class Unscaler:
    is_replicated = False  # the ranks of DDP must agree on the scale, and each has remote gradients of its own

    def __init__(self, key: str) -> None:
        self._key = key
        self._scaler: GradScaler | None = None
        self._overflowed_at = 0.0

    def after_backward(self, proxy: Proxy, is_half: bool) -> None:
        proxy.is_half |= is_half
        if self._scaler is not None:
            proxy.scaler_round = scaler_round(self._scaler)

    def unscaling(self, proxies: Sequence[Proxy], scaler: GradScaler | None) -> ElementwiseOps:
        """What the step must do to the gradients first."""
        if scaler is None:
            if any(
                proxy.has_gradients and (proxy.is_half or (proxy.overflow is not None and not proxy.is_unscaled))
                for proxy in proxies
            ):
                raise GradientError(
                    f"the gradients at the service {self._key!r} may be scaled, as they come from float16 autocast or "
                    "a GradScaler. Call step(scaler), or step(GradScaler(enabled=False)) if the loss was not scaled"
                )
            return ()
        if not scaler.is_enabled():
            return ()
        is_known, was_ours, self._scaler = scaler in _known, scaler is self._scaler, scaler
        _known.add(scaler)
        if all(proxy.is_unscaled or not proxy.has_gradients for proxy in proxies):
            return ()
        rounds = [proxy.scaler_round for proxy in proxies if was_ours and proxy.scaler_round is not None]
        if any(each is not scaler_round(scaler) for each in rounds) or (not is_known and may_have_rescaled(scaler)):
            raise GradientError(
                f"the scale of the gradients at the service {self._key!r} is no longer known. "
                "Call step(scaler) after scaler.step(optimizer), and before scaler.update()"
            )
        return (("mul", (1 / scaler.get_scale(),)),)

    def has_overflowed(self, proxies: Sequence[Proxy], scaler: GradScaler | None) -> bool:
        """Whether the scaler has skipped the step of an optimizer that holds the stand-in, of which this is a part."""
        flags = [proxy.overflow for proxy in proxies if proxy.overflow is not None]
        return any(flag if scaler is None else overflow_beside(scaler, flag) for flag in flags)

    def after_step(self, scaler: GradScaler | None, is_finite: bool, was_counted: bool) -> None:
        """It `was_counted` if the scaler has seen these gradients with an optimizer's."""
        if scaler is None or not scaler.is_enabled():
            if not is_finite:
                raise GradientError(
                    f"a gradient at the service {self._key!r} is not finite, so step() has dropped all of them. "
                    "If the loss is scaled, call step(scaler), which skips such a step"
                )
            return
        if not was_counted:
            record_step(scaler, self, not is_finite and not self.is_replicated)
        if self.is_replicated:
            earlier, self._overflowed_at = self._overflowed_at, 0.0 if is_finite else scaler.get_scale()
            if 0 < earlier <= self._overflowed_at:
                raise GradientError(
                    f"the gradients at the service {self._key!r} keep overflowing, and one replica cannot lower the "
                    "scale alone. Give the GradScaler a lower init_scale and a longer growth_interval, or use bfloat16"
                )


def is_half(autocast: tuple[tuple[str, str], ...]) -> bool:
    return any(name == str(torch.float16) for _, name in autocast)
