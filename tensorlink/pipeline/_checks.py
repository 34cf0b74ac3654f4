"""Checks of the arguments. They come before any traffic, so a refused call can be made again."""

import operator
from collections.abc import Sequence
from typing import Any

from .. import GradientError
from ._boundary import trainable

MicroBatches = Sequence[Any] | None


def check_type(what: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{what} must be a {kind.__name__}, not {type(value).__name__}")


def check_int(what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, not {type(value).__name__}") from None


def check_data(index: int, num_stages: int, inputs: MicroBatches, targets: MicroBatches) -> None:
    if index == 0 and inputs is None:
        raise ValueError("the first stage needs inputs: a list of micro-batches")
    if index > 0 and inputs is not None:
        raise ValueError(f"only the first stage passes inputs, and this is stage {index}; pass targets by keyword")
    if 0 < index < num_stages - 1 and targets is not None:
        raise ValueError(f"only the first or the last stage passes targets, and this is stage {index}")
    for what, value in [("inputs", inputs), ("targets", targets)]:
        if value is not None and not isinstance(value, list | tuple):
            raise TypeError(f"{what} must be a list of micro-batches, such as x.chunk(4), not {type(value).__name__}")
        if value is not None and not value:
            raise ValueError(f"{what} must hold at least one micro-batch")
    if inputs is not None and targets is not None:
        check_one_target_each(len(inputs), targets)
    if index < num_stages - 1 and trainable(targets):
        raise GradientError(
            "these targets require grad, but no gradient comes back for targets passed on the first stage. "
            "Detach them, pass them on the last stage, or make them part of the inputs and of each stage's output"
        )


def check_one_target_each(count: int, targets: Sequence[Any]) -> None:
    if len(targets) != count:
        raise ValueError(f"there are {count} micro-batches of inputs but {len(targets)} of targets")
