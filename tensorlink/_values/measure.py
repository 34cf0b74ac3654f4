"""Finds that a value is past a limit without taking it apart, however often its parts repeat."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch

from .._base import limits
from .._kinds import kind_of
from .._torch import state_dict_metadata

LONGEST_PLAIN = 4096  # longer strings go in the payload

_SMALLEST_BUFFER_NODE = 3
_TEXT_PIECE = 1 << 18


def check_limits(buffers: int, payload_bytes: int, layout_bytes: int) -> None:
    if (
        buffers > limits.MAX_BUFFERS
        or payload_bytes > limits.MAX_PAYLOAD_BYTES
        or layout_bytes > limits.MAX_LAYOUT_BYTES
    ):
        raise ValueError(
            f"the value has at least {buffers:,} tensors, {payload_bytes:,} bytes in them and {layout_bytes:,} "
            f"bytes of structure and plain data; the limits of one message are {limits.MAX_BUFFERS:,}, "
            f"{limits.MAX_PAYLOAD_BYTES:,} and {limits.MAX_LAYOUT_BYTES:,}. Send it in parts"
        )


def check_size(value: object) -> None:
    """Raise if even a low estimate of the layout is too much. Each container is visited once."""
    _measure((value,), -1, {})


def encoded_length(text: str) -> int:
    if text.isascii():
        return len(text)
    starts = range(0, len(text), _TEXT_PIECE)
    return sum(len(text[start : start + _TEXT_PIECE].encode(errors="surrogatepass")) for start in starts)


def _measure(container: Any, depth: int, known: dict[int, tuple[int, int, Any]]) -> tuple[int, int]:
    """The container's buffers, and its bytes of layout. `known` keeps what it has measured alive, and so its id."""
    buffers, size, items = 0, 2 + len(container), container
    if isinstance(container, dict):
        others = (key for key in container if type(key) is not str)
        items = chain(container.values(), others, [state_dict_metadata(container)])
        size += sum(encoded_length(key) for key in container if type(key) is str)
    check_limits(buffers, 0, size)
    for item in items:
        kind = type(item)
        if kind is float:
            size += 8
        elif kind is int:
            size += item.bit_length() // 8
        elif (kind is str or kind is bytes) and len(item) <= LONGEST_PLAIN:
            size += len(item) if kind is bytes else encoded_length(item)
        elif kind is str or kind is bytes or isinstance(item, (torch.Tensor, np.ndarray, np.generic)):
            buffers += 1
            size += _SMALLEST_BUFFER_NODE - 1
        elif item is not None and kind is not bool:
            if id(item) not in known:
                known[id(item)] = 0, 0, item  # the walk refuses what contains itself or lies too deep
                if depth < 2 * limits.MAX_DEPTH:  # an object and its contents count as two here
                    known[id(item)] = *_measure(_opened(item), depth + 1, known), item
            buffers += known[id(item)][0]
            size += known[id(item)][1]
        if size > limits.MAX_LAYOUT_BYTES or buffers > limits.MAX_BUFFERS:
            check_limits(buffers, 0, size)
    return buffers, size


def _opened(item: Any) -> Any:
    """A container of what the item holds. It is empty for what the walk will refuse."""
    if type(item) in (list, tuple, dict, OrderedDict):
        return item
    try:
        if kind := kind_of(type(item)):
            return kind.open(item)
        return dict(item) if isinstance(item, Mapping) else ()
    except Exception:
        return ()
