"""Two ways in which `forward` could go otherwise than it seems to: by its variables, and by torch's fast path."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._cuts.partition import ModulePlace
from .._errors import SplitError, label
from .._values import outline


def variables_of(caller: Any, of_tensor: Callable[[torch.Tensor], Any]) -> list[tuple[str, dict[str, Any]]]:
    """The local variables of each function of the model, up to `caller`. If these differ, so might all that follows."""
    frame, found = inspect.currentframe(), []
    while frame and frame.f_code is not caller.__code__:
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "tensorlink.")):
            variables = frame.f_locals
            outlines = {name: outline(value, of_tensor) for name, value in variables.items()}
            found.append((frame.f_code.co_qualname, outlines))
            if type(variables) is dict:  # before Python 3.13 a snapshot, which would keep tensors in use
                variables.clear()
        frame = frame.f_back
    return found


def check_path(place: ModulePlace, args: Any, kwargs: Any) -> None:
    """torch's encoder leaves its fast path under any mode, and only that path gives zeros at padded positions."""
    encoder = place.module
    if isinstance(encoder, nn.TransformerEncoder) and encoder.use_nested_tensor and not encoder.layers[0].training:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in encoder.layers[0].parameters())
        is_padded = given.get("src_key_padding_mask") is not None and given.get("mask") is None
        if is_padded and not is_trained and torch.backends.mha.get_fastpath_enabled():
            raise SplitError(
                f"{label(place.name)} would use nested tensors here, which change its output at padded positions and "
                "cannot cross a cut. Set its use_nested_tensor to False, or make it with enable_nested_tensor=False"
            )
