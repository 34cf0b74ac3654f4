"""Makes `DistributedDataParallel` and FSDP2 reduce once a step.

DDP arms its reducer in a forward pass and fires it in whichever backward pass comes next. In a pipeline that is
another micro-batch's. So every forward pass runs under `no_sync`, and the reducer is armed by hand.

FSDP gathers its parameters once and keeps them until the call ends. Its collectives then do not depend on how many
micro-batches a replica has or skips, and a weight gradient that has been put off still finds its weights.

Both give every replica the same weight. So a replica's gradients are scaled, on their way back, by how its
micro-batches weigh beside those of the others. The first replicated stage that they reach does that.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ..._torch.meshes import is_dtensor
from ..._torch.parallel import (
    finish_fsdp_backward,
    forget_fsdp_passes,
    fsdp_held_back,
    fsdp_process_groups,
    prepare_ddp_forward,
    store_of,
    takes_cpu_tensors,
)
from .._exchange.gpus import Gpus
from .._exchange.plan import Plan
from .._tensors.backward import is_custom, nodes_below, run_backward
from . import StepHook

# Any other custom function may run a backward pass of its own, as a reentrant checkpoint does.
_NEVER_REENTRANT = ("_EnterBackward", "_DDPSinkBackward", "CompiledFunctionBackward")


class ProcessGroups(StepHook):
    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._everything = list(dict.fromkeys(each for module in modules for each in module.modules()))
        self.sharded = self._find_sharded()
        self._wrappers: list[Any] = [each for each in self._everything if isinstance(each, DistributedDataParallel)]
        groups = [each.process_group for each in self._wrappers]
        self._groups = list(dict.fromkeys(groups + [each for one in self.sharded for each in fsdp_process_groups(one)]))
        self.ranks = [group.rank() for group in self._groups]  # which replica this is
        self._due: list[Any] = []  # the wrappers that are still to reduce in this call
        self.has_collectives = bool(self._wrappers or self.sharded)
        self.watches_passes = bool(self._wrappers)
        if any(wrapper.static_graph for wrapper in self._wrappers):
            raise ValueError("DistributedDataParallel cannot accumulate micro-batches with static_graph=True")

    def begin(self, plan: Plan) -> None:
        if len(self._find_sharded()) != len(self.sharded):
            raise ValueError("this stage's module was sharded after Stage() was made. Call fully_shard() before that")
        if self.has_collectives:
            self._reshard()  # the caller may have run the module since
            plan.has_epilogue = True
            plan.is_replicated |= torch.is_grad_enabled()

    def on_failure(self) -> None:
        forget_fsdp_passes(self.sharded, with_gradients=torch.is_grad_enabled())

    def factor_for(self, total: float) -> float:
        """For the gradients of a replica whose weights add up to `total`. All replicas ask, once in a step."""
        mean = total
        for group in self._groups:
            mean = _sum_over(group, mean) / group.size()
        return total / mean if mean else 1.0

    def place_among_all(self) -> tuple[list[int], int]:
        """Its ranks in all its groups, also those of tensor parallelism, and how many ranks those reach together."""
        groups = self._all_groups()
        return [group.rank() for group in groups], math.prod(group.size() for group in groups)

    def of_first(self, own: int) -> int:
        """The number of the rank that is first in all those groups. A float must hold it."""
        for group in self._all_groups():
            own = int(_sum_over(group, 0 if group.rank() else own))
        return own

    def on_any(self, own: bool) -> bool:
        for group in self._all_groups():
            own = bool(_sum_over(group, float(own)))
        return own

    def around_passes(self, gpus: Gpus, call: str) -> contextlib.AbstractContextManager[None]:
        """A stage without collectives must take its turns too, if another has any."""
        return self._held_back(gpus, call) if self.has_collectives or gpus.take_turns else contextlib.nullcontext()

    def before_backward(self, roots: list[torch.Tensor], is_final: bool) -> list[torch.Tensor]:
        """Have DDP reduce during the final pass, where that is safe."""
        if not (is_final and self._due):
            return []
        if any(is_custom(node) and node.name() not in _NEVER_REENTRANT for node in nodes_below(roots)):
            return []
        due, self._due = self._due, []
        return [_arm(wrapper) for wrapper in due]

    def _all_groups(self) -> list[Any]:
        parameters: Iterator[Any] = (each for module in self._everything for each in module.parameters(recurse=False))
        meshes = dict.fromkeys(each.device_mesh for each in parameters if is_dtensor(each))
        groups = dict.fromkeys([*self._groups, *(each for mesh in meshes for each in mesh.get_all_groups())])
        return [each for each in groups if each.size() > 1]

    def _find_sharded(self) -> list[Any]:
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
        return [each for each in self._everything if isinstance(each, kind)] if kind else []

    def _reshard(self) -> None:
        """Make FSDP's modules show the parameters that an optimizer holds, and not gathered ones."""
        for module in self.sharded:
            module.reshard()

    @contextlib.contextmanager
    def _held_back(self, gpus: Gpus, call: str) -> Iterator[None]:
        """Encloses a call's passes, and then reduces whatever the caller has not held back itself."""
        is_training = torch.is_grad_enabled()
        self._due = [each for each in self._wrappers if each.require_backward_grad_sync and is_training]
        with contextlib.ExitStack() as stack:
            stack.callback(self._reshard)
            with fsdp_held_back(self.sharded):
                for wrapper in self._due:
                    stack.enter_context(wrapper.no_sync())
                if gpus.take_turns:
                    with gpus.collectives(call):  # those of the first forward pass
                        for wrapper in self._wrappers:
                            prepare_ddp_forward(wrapper)
                        for module in self.sharded:
                            module.unshard()
                yield
            with gpus.collectives(call):
                for wrapper in reversed(self._due):
                    root = _arm(wrapper)
                    run_backward([root], [torch.ones_like(root)])
                if is_training:
                    finish_fsdp_backward(self.sharded)


def _sum_over(group: Any, own: float) -> float:
    """Transfers are under way, beside which NCCL could deadlock. So it is summed on the CPU."""
    if not takes_cpu_tensors(group):
        return sum_in_store(store_of(group), group.rank(), group.size(), own)
    total = torch.tensor(own, dtype=torch.float64, device="cpu")
    torch.distributed.all_reduce(total, group=group)
    return float(total)


def sum_in_store(store: Any, rank: int, size: int, own: float) -> float:
    number = store.add(f"tensorlink/sums/{rank}", 1)
    store.set(f"tensorlink/sum{number}/{rank}", repr(own))
    total = sum(float(store.get(f"tensorlink/sum{number}/{each}")) for each in range(size))
    if number > 1:  # all have begun this sum, so they are done with the one before
        store.delete_key(f"tensorlink/sum{number - 1}/{rank}")
    return total


def _arm(wrapper: Any) -> torch.Tensor:
    """Returns a root that reaches all its parameters, including those that the last micro-batch left out."""
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    root: torch.Tensor = _TouchAll.apply(*parameters)  # type: ignore[no-untyped-call]
    wrapper.reducer.prepare_for_backward([root])
    wrapper.require_forward_param_sync = True  # the next step starts by broadcasting the buffers, as usual
    return root


class _TouchAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
