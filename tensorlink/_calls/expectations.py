"""The arguments of a receive: what it expects of a message, and where the value is to go."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._base.errors import GradientError, MismatchError
from .._base.settings import check_device
from .._values.decode import Blank, new_tensor
from .._values.expect import check_classes, check_tensor
from .._values.layout import Layout
from .._values.out import STRICT, Leeway, address_in, check_out
from .autograd import is_owed

Tokens = torch.Tensor | Sequence[torch.Tensor] | None
Device = torch.device | str | int | None


class Expectations:
    __slots__ = ("shape", "dtype", "device", "out", "after", "plain", "leeway")

    def __init__(
        self,
        shape: Sequence[int] | None,
        dtype: Any,
        device: Device,
        out: Any,
        after: Tokens,
        plain: bool,
        leeway: Leeway = STRICT,
    ) -> None:
        self.shape = None if shape is None else _check_shape(shape)
        self.dtype = None if dtype is None else _check_dtype(dtype)
        self.device = None if device is None else check_device(device)
        self.out = out
        self.after = () if after is None else _check_tokens(after)
        self.plain = bool(plain)
        self.leeway = leeway

    def blanks_for(self, layout: Layout) -> list[Blank] | None:
        """Where the tensors of a message with this plain layout would go, if `check` is sure to pass it."""
        spec = layout.skeleton
        if self.device is not None or self.after:
            return None
        if self.shape is not None or self.dtype is not None or self.out is not None:
            if (
                not layout.is_lone
                or self.shape not in (None, spec.shape)
                or not (self.dtype is None or self.dtype is spec.dtype)
            ):
                return None
            if self.out is not None:
                return [(self.out, address)] if (address := address_in(spec, self.out)) else None
        return [*map(new_tensor, layout.dense)]

    def check(self, layout: Layout, attached: bool, key: str, sender: str) -> int:
        """`attached` is whether the value will join the graph. Returns the address in `out` for the payload, or 0."""
        address = 0
        try:
            if self.shape is not None or self.dtype is not None:
                check_tensor(layout.skeleton, self.shape, self.dtype)
            if layout.records and not self.plain:
                check_classes(layout)
            if self.out is not None and not (layout.is_lone and (address := address_in(layout.skeleton, self.out))):
                check_out(layout.skeleton, self.out, self.leeway)
        except MismatchError as error:
            raise still_queued(key, sender, error) from None
        if attached and self.out is not None:
            raise GradientError(
                f"{_subject(key, sender)} expects a gradient, which out= cannot carry, so it is still queued. Receive "
                "it without out=, or under torch.no_grad(), or with grad='off' or grad='manual'"
            )
        if self.after and not attached and is_owed(self.after):
            raise GradientError(
                f"after= holds a token that is owed a gradient, but nothing in {_subject(key, sender)} will require "
                "grad, so no backward pass could reach the token. The message is still queued. Receive it without "
                "after=, and call client.backward(loss, token)"
            )
        return address


ANYTHING = Expectations(None, None, None, None, None, False)


def still_queued(key: str, sender: str, error: MismatchError) -> MismatchError:
    return MismatchError(f"{_subject(key, sender)} is still queued: {error}")


def _subject(key: str, sender: str) -> str:
    return f"the message on {key!r} from {sender!r}"


def _check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be a sequence of ints, such as (2, 3), not {shape!r}") from None


def _check_dtype(dtype: Any) -> Any:
    if isinstance(dtype, torch.dtype | np.dtype):
        return dtype
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        return np.dtype(dtype)
    raise TypeError(f"dtype must be a torch or numpy dtype, such as torch.float32, not {dtype!r}")


def _check_tokens(after: Tokens) -> Sequence[torch.Tensor]:
    tokens: Any = after if isinstance(after, list | tuple) else [after]
    if not all(isinstance(token, torch.Tensor) for token in tokens):
        raise TypeError("after= takes a token from send(), or a list of them; for an isend(), use handle.wait()")
    if any(token.ndim for token in tokens):
        raise ValueError("after= takes the tokens that send() returns, not the values that were sent")
    return [token for token in tokens if token.requires_grad]
