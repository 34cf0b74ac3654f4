"""What taking a value apart and building it again need from a GPU."""

from typing import Any, Protocol

import torch


class Gpu(Protocol):
    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is in this kind of device's memory."""

    def empty(self, nbytes: int) -> torch.Tensor:
        """Bytes that the caller's stream may use at once."""

    def clone(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A copy on the caller's stream, if its memory is what a transfer takes. It keeps its dtype and shape."""

    def mark(self, buffer: torch.Tensor) -> Any:
        """An event for the work on `buffer` that the caller's stream has been given so far."""

    def deliver(self, data: torch.Tensor, target: torch.device, copy: bool) -> torch.Tensor:
        """Finished data on `target`, in a storage of its own if `copy`, and ready for any stream."""

    def finish(self, tensor: torch.Tensor) -> None:
        """Wait for a copy on the caller's stream, so that any stream may read the result."""
