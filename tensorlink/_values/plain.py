"""Plain values, which programs send again and again with one layout: containers of host tensors and numbers.

The accelerator recognises such a value without the walk, and builds one in a single call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _channel
from .._channel import Message
from .._channel.twin import LONGEST_NUMBERED
from .capture import Flattened
from .decode import Blank, new_tensor
from .layout import Layout, dense_strides, parse_layout
from .skeleton import DenseSpec, NumberSpec, as_object, rebuild

Attach = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]  # gives what stands for the tensors that require grad
Recent = list[Layout | bytes]  # the last layouts of one key, each parsed once it has come a second time

_RECENT_LAYOUTS = 6


def note_layout(recent: Recent, data: bytes) -> None:
    """For a value that was not recognised."""
    if data not in recent:
        recent[:] = [data, *recent[: _RECENT_LAYOUTS - 1]] if len(data) <= LONGEST_NUMBERED else recent
    elif (layout := parse_layout(data)) not in recent and _is_recognisable(layout):
        recent[:] = [layout, *(each for each in recent if each != data)][:_RECENT_LAYOUTS]


def _is_recognisable(layout: Layout) -> bool:
    return layout.is_plain and all(
        not spec.dtype.is_complex and spec.strides == dense_strides(spec.shape, False) for spec in layout.dense
    )


def plain_value(message: Message, blanks: list[Blank] | None, attach: Attach | None = None) -> Any:
    """The value of a message with a plain layout and an inline payload. `blanks` for its tensors may be at hand."""
    layout = message.layout
    blanks = blanks or [*map(new_tensor, layout.dense)]
    if attach is None or not layout.trainable:
        return assemble(message, blanks)
    if layout.is_lone:
        return attach([assemble(message, blanks)])[0]
    leaves = _leaves(message, blanks)
    leaves.update(zip(layout.trainable, attach([*map(leaves.__getitem__, layout.trainable)]), strict=True))
    return rebuild(layout.skeleton, leaves.__getitem__, as_object)


def _leaves(message: Message, blanks: list[Blank]) -> dict[Any, Any]:
    layout, leaves = message.layout, {}
    for spec, (tensor, address) in zip(layout.dense, blanks, strict=True):
        message.copy_to(address, spec.offset, spec.offset + spec.nbytes)
        leaves[spec] = tensor
    if layout.numbers:
        numbers = layout.number_format.unpack(message.tail(layout.number_format.size))
        leaves.update(zip(layout.numbers, numbers, strict=True))
    return leaves


def _assemble(message: Message, blanks: list[Blank]) -> Any:
    return rebuild(message.layout.skeleton, _leaves(message, blanks).__getitem__, as_object)


recognise: Callable[[Recent, object, bool], Flattened | None] | None = None
assemble: Callable[[Message, list[Blank]], Any] = _assemble

if _channel.OBSTACLE is None:
    _channel.native.know_values(torch.Tensor, torch.nn.Parameter, DenseSpec, NumberSpec, Flattened)
    recognise, assemble = _channel.native.recognise, _channel.native.assemble
