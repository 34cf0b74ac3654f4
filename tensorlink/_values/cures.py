"""What to send in place of a value that cannot be sent. Each cure keeps the value's data."""

import types
from collections import UserString
from collections.abc import Sequence, Set, ValuesView

import numpy as np
import torch

from .._torch import is_fake, is_wrapper_subclass

_BY_TYPE: list[tuple[type | types.UnionType, str]] = [
    (torch.nn.Module | torch.optim.Optimizer, "send value.state_dict()"),
    (np.ma.MaskedArray, "send (np.asarray(value), np.ma.getmaskarray(value))"),
    (np.ndarray | memoryview, "send np.asarray(value)"),
    (bytes | bytearray, "send bytes(value)"),
    (str, "send str.__str__(value)"),  # str() would ask the subclass
    (UserString, "send value.data"),
    (int, "send int(value)"),
    (float, "send float(value)"),
    (complex, "send np.complex128(value)"),
    (tuple, "send tuple(value)"),
    (Sequence | Set | ValuesView | types.GeneratorType | map | filter | zip, "send list(value)"),
]


def cure_for(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return _for_subclass(value)
    for kind, cure in _BY_TYPE:
        if isinstance(value, kind):
            return cure
    if any(base.__module__ == "transformers.cache_utils" for base in type(value).__mro__):
        return "call the model with use_cache=False, or describe the cache with tensorlink.register_type"
    if not isinstance(value, type) and (hasattr(value, "__array__") or hasattr(value, "__array_interface__")):
        return "send np.asarray(value)"
    return "convert it to tensors and plain data, make it a dataclass, or describe it with tensorlink.register_type"


def _for_subclass(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "it has no data until its module has run once"
    if is_fake(tensor):
        return "it has no data"
    if not is_wrapper_subclass(tensor):
        return "send value.as_subclass(torch.Tensor)"
    if tensor.is_nested:
        return "send list(value.unbind())"
    if hasattr(tensor, "full_tensor"):
        return (
            "send value.full_tensor(), which every rank must call, or value.to_local() for this rank's part. "
            "Only publish() takes a DTensor as it is"
        )
    if hasattr(tensor, "trigger_wait"):  # whose own wait() would cut the graph
        return "send value.clone()"
    return "it only wraps other tensors, so send those"
