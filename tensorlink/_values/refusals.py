"""What a walk refuses to send, and how it says where in the value that is."""

from typing import Any

import torch

from .._base import limits
from .._kinds import Kind, Unsendable, name_of
from .._torch import sparse_parts
from . import layout as fmt
from .skeleton import Record


class BadLeaf(Exception):
    """Collects the place of the offending leaf as it passes up through the containers."""

    def __init__(self, kind: type[Exception], complaint: str) -> None:
        self.kind = kind
        self.complaint = complaint
        self.place = ""


def subscript(key: object) -> str:
    """One step of a place in a value, as Python would spell it."""
    if type(key) is int and key.bit_length() > 1024:  # Python refuses to print the longest
        return "[...]"
    text = repr(key)
    return f'["{text[1:-1]}"]' if isinstance(key, str) and '"' not in key else f"[{text}]"


def open_object(kind: Kind, value: object) -> Record:
    try:
        return Record(kind, name_of(type(value)), *kind.open(value))
    except Unsendable as error:
        raise BadLeaf(TypeError, str(error)) from None
    except Exception as error:
        raise BadLeaf(TypeError, f"is a {type(value).__qualname__} that failed to flatten: {error!r:.200}") from error


def has_container(key_node: Any) -> bool:
    """Whether a key would arrive as something unhashable, as a frozen mapping would."""
    if type(key_node) is not tuple:
        return False
    return key_node[0] == fmt.DICT or (key_node[0] == fmt.TUPLE and any(map(has_container, key_node[1])))


def check_depth(depth: int) -> None:
    if depth >= limits.MAX_DEPTH:
        raise BadLeaf(ValueError, f"is nested more than {limits.MAX_DEPTH} deep, or contains itself")


def check_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) > limits.MAX_DIMENSIONS:
        raise BadLeaf(ValueError, f"has more than {limits.MAX_DIMENSIONS} dimensions")
    if not fmt.has_strides(shape):
        raise BadLeaf(ValueError, f"has the shape {shape}, which is too large to index")
    return shape


def zeros_like(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """In the memory of one element."""
    return (
        torch.zeros(tensor.element_size(), dtype=torch.uint8, device=device).view(tensor.dtype)[0].expand(tensor.shape)
    )


def check_sparse(tensor: torch.Tensor) -> None:
    """As the receiver will, but on the CPU, where a failure does not spoil the device."""
    indices, values = sparse_parts(tensor)
    try:
        torch.sparse_coo_tensor(
            indices.cpu().contiguous(),
            zeros_like(values, "cpu"),
            tensor.shape,
            device="cpu",
            is_coalesced=tensor.is_coalesced(),
            check_invariants=True,
        )
    except RuntimeError as error:
        raise BadLeaf(ValueError, f"is not a valid sparse tensor: {error!s:.200}") from None
