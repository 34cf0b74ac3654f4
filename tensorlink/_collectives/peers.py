"""What the algorithms need of their caller, and how they cut tensors into messages."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

# Up to this size a call's time goes into its rounds, and above it into its bytes.
SMALL_BYTES = 32 << 10
# No message is longer. That bounds the extra memory, and a piece is still in the cache when it is combined.
PIECE_BYTES = 1 << 20

Combine = Callable[..., torch.Tensor]  # commutative, and called as `torch.add` is: `combine(a, b, out=c)`


class Peers(Protocol):
    """One rank's way to the others. Messages are contiguous tensors of one dimension, which do not require grad."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def send(self, peer: int, tensor: torch.Tensor, /) -> None:
        """Send the tensor as it is now, to another rank. It may wait until earlier messages have been received."""

    def recv(self, peer: int, /) -> torch.Tensor:
        """That rank's next message, on the device of the call's tensors. The algorithm may write to it."""


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its elements in one dimension: its own memory if that is contiguous, or else a copy for `write_back`."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_contiguous():
        tensor = tensor.contiguous()
    return tensor if tensor.dim() == 1 else tensor.view(-1)


def write_back(tensor: torch.Tensor, elements: torch.Tensor) -> None:
    if elements is not tensor and not tensor.is_contiguous():
        tensor.detach().copy_(elements.view(tensor.shape))


def pieces(elements: torch.Tensor) -> Sequence[torch.Tensor]:
    """At least one, so that ranks meet over an empty tensor too."""
    return (elements,) if elements.nbytes <= PIECE_BYTES else elements.split(PIECE_BYTES // elements.itemsize)
