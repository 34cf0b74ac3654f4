"""A stage on a GPU: which one, and how its transfers keep clear of its collectives.

NCCL may deadlock when two communicators are at work on one GPU, unless all ranks launch in one order. Transfers are
ordered among themselves, but DDP and FSDP know nothing of that. So where any stage has them, the pipeline takes turns:

    collectives before the passes | the passes, with their transfers | collectives after the passes

Between two turns word goes down the stages and back, on the CPU. A stage passes it on only when it has received all
that it was sent, and its GPU has finished its collectives.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..._torch import gpus_of
from ..._torch.meshes import is_dtensor
from .._tensors.trees import Tree
from .neighbour import Neighbour, fold


class Gpus:
    def __init__(self, parameters: Callable[[], Sequence[torch.Tensor]], has_collectives: bool) -> None:
        self.take_turns = False
        self._parameters = parameters
        self._has_collectives = has_collectives
        self._has_agreed = False
        self._before: Neighbour | None = None  # of those that have agreed
        self._after: Neighbour | None = None

    @property
    def want_to_agree(self) -> bool:
        return not self._has_agreed and _are_in_use()

    def selected(self) -> contextlib.AbstractContextManager[Any]:
        """CUDA tensors arrive on the current device, so make that one of the stage's."""
        own = gpus_of(self._parameters()) if torch.cuda.is_initialized() else []  # listing them takes time
        return torch.cuda.device(own[0]) if own else contextlib.nullcontext()

    def agree(self, call: str, before: Neighbour | None, after: Neighbour | None) -> None:
        """Called on every stage from the first one that wants to."""
        self._before, self._after, self._has_agreed = before, after, True
        self.take_turns = self._any(call, bool(self._of_collectives()))

    def forget_agreement(self) -> None:
        """A stage of the new round may know nothing of it."""
        self.take_turns = self._has_agreed = False

    @contextlib.contextmanager
    def collectives(self, call: str) -> Iterator[None]:
        """Entered on every stage. No transfer of the pipeline's is under way meanwhile."""
        self.settle(call)
        yield
        self.finish_collectives(call)

    def finish_collectives(self, call: str) -> None:
        for index in self._of_collectives() if self.take_turns else ():
            torch.cuda.synchronize(index)
        self.settle(call)

    def settle(self, call: str) -> None:
        if self.take_turns:
            self._any(call, False)

    def _of_collectives(self) -> list[int]:
        """FSDP2 may keep the parameters on the CPU, and still gather them on the current GPU."""
        parameters: Sequence[Any] = self._parameters() if self._has_collectives else ()
        if own := gpus_of(parameters):
            return own
        is_offloaded = any(is_dtensor(each) and each.device_mesh.device_type == "cuda" for each in parameters)
        return [torch.cuda.current_device()] if is_offloaded else []

    def _any(self, call: str, own: bool) -> bool:
        return bool(fold(call, self._before, self._after, own, operator.or_))


def near(module: nn.Module, value: Any) -> Any:
    """The value with its CUDA tensors on the module's GPUs. A stage's chunks may each have another."""
    own = gpus_of(module.parameters())
    if not own:
        return value
    tree = Tree(value)
    strays = {path: each for path, each in tree.tensors.items() if each.is_cuda and each.get_device() not in own}
    return tree.replace({path: each.cuda(own[0]) for path, each in strays.items()}) if strays else value


def _are_in_use() -> bool:
    return bool(torch.cuda.is_initialized())
