"""The private parts of DDP, FSDP2 and the functional collectives."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor behind the pending result of a collective, without its history. Any other is left as it is."""
    if type(tensor) is torch.Tensor:
        return tensor
    collectives: Any = sys.modules.get("torch.distributed._functional_collectives")
    if not isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ())):
        return tensor
    plain: torch.Tensor = collectives.AsyncCollectiveTensor.wait(tensor)
    return plain


@contextlib.contextmanager
def fsdp_held_back(modules: Sequence[Any]) -> Iterator[None]:
    """These FSDP2 modules neither reduce their gradients nor free the parameters that they have gathered."""
    groups = dict.fromkeys(group for module in modules for group in _fsdp_groups(module._get_fsdp_state()))
    reducing = [group.reduce_grads for group in groups]
    for group in groups:
        group.reduce_grads = False
        group.reshard = lambda: None
    try:
        yield
    finally:
        for group, reduces in zip(groups, reducing, strict=True):
            group.reduce_grads = reduces
            del group.reshard


def prepare_ddp_forward(wrapper: Any) -> None:
    """Run the collectives that DDP's next forward pass would begin with, so that it has none."""
    if torch.is_grad_enabled():
        wrapper.reducer._rebuild_buckets()
    if wrapper._check_sync_bufs_pre_fwd():
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def finish_fsdp_backward(modules: Sequence[Any]) -> None:
    """Do what FSDP2 does at the end of a backward pass, which is to reduce all that it has not."""
    states = dict.fromkeys(module._get_fsdp_state() for module in modules)
    for group in (each for state in states for each in _fsdp_groups(state)):
        if group.device.type == "cpu" or torch.distributed.get_backend(group.mesh_info.mesh.get_group(0)) == "gloo":
            group.force_sum_reduction_for_comms = True  # in torch 2.8, gloo's averaging reduce-scatter only sums
    for state in states:
        if state._is_root:
            state._root_post_backward_final_callback()


def forget_fsdp_passes(modules: Sequence[Any], with_gradients: bool) -> None:
    """After an exception, FSDP2 takes itself to be inside a pass, and keeps the gradients that it has not reduced."""
    for state in dict.fromkeys(module._get_fsdp_state() for module in modules):
        state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        state._modules_to_run_forward.clear()
        for each in (state, *_fsdp_groups(state)):
            each._training_state = type(each._training_state).IDLE
        for parameter in (each for group in _fsdp_groups(state) for each in group.fsdp_params if with_gradients):
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def fsdp_process_groups(module: Any) -> list[Any]:
    """Those over which it averages its gradients, which leaves out the ranks of tensor parallelism."""
    meshes = (group.mesh_info.mesh for group in _fsdp_groups(module._get_fsdp_state()))
    return [each for mesh in meshes for each in mesh.get_all_groups()]


def takes_cpu_tensors(group: Any) -> bool:
    return torch.device("cpu") in group._device_types


def store_of(group: Any) -> Any:
    """The store of a process group, whose keys are that group's own."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def _fsdp_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # older torch has one at most
