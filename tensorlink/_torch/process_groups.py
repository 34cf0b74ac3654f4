"""What a `ProcessGroup` that is written in Python needs of torch's private API."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import outside_graphs, plainly

T = TypeVar("T")

_CPU = torch.device("cpu")
_ProcessGroup: Any = dist.ProcessGroup  # whose stubs differ from its bindings, and from one torch to the next
_bindings: Any = torch._C._distributed_c10d


def _keep_out_of_graphs(cls: type) -> None:
    """The compiler would trace into a subclass's methods, where gloo's are opaque to it."""
    for name, method in vars(cls).items():
        if inspect.isfunction(method):
            setattr(cls, name, outside_graphs(method))


class PythonGroup(_ProcessGroup):  # type: ignore[misc]
    """A group for CPU tensors. torch asks a group's backends for these things, so it stands in for them."""

    __init_subclass__: Any = classmethod(_keep_out_of_graphs)
    _name = _description = ""
    supports_coalescing = supports_splitting = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _get_backend(self, device: torch.device) -> "PythonGroup":
        """For any device, since a new group inherits the GPU that the default one is bound to."""
        return self

    get_backend = _get_backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    @outside_graphs
    def _allgather_base(self, *arguments: Any, **options: Any) -> Any:
        return self.all_gather_single(*arguments, **options)

    @outside_graphs
    def _reduce_scatter_base(self, *arguments: Any, **options: Any) -> Any:
        return self.reduce_scatter_single(*arguments, **options)


class PythonWork(dist.Work):
    __init_subclass__: Any = classmethod(_keep_out_of_graphs)

    def _source_rank(self) -> int:
        return self.source_rank()


def on_memory(function: Callable[..., T], *arguments: Any) -> T:
    """Call it as gloo works: on the tensors' memory, unseen by autograd, version counters and the caller's modes."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return plainly(function, *arguments)


def is_being_traced() -> bool:
    """Whether `make_fx` is recording this thread's operators."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


has_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def let_graphs_wait(work: dist.Work, outputs: Iterable[torch.Tensor]) -> None:
    """For `allow_inflight_collective_as_graph_input_ctx`, under which `wait_tensor` must find an eager call's work."""
    if _bindings._allow_inflight_collective_as_graph_input():
        for output in outputs:
            _bindings._register_work(output, work)


def requested_backends() -> dict[str, str]:
    """For each kind of device, in the group that torch is making. It tells a backend's creator nothing of the rest."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return {} if frame is None else dict(frame.f_locals["backend_config"].get_device_backend_map())


@functools.cache
def reach_python_groups() -> object:
    """Mend the calls that torch keeps from a Python group. They stay as they are for other groups."""
    if "GLOO" in c10d.monitored_barrier.__code__.co_names:  # before torch 2.14, it asks for gloo by name
        dist.monitored_barrier = c10d.monitored_barrier = _for_python_groups(c10d.monitored_barrier)
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor_out", _all_gather_into_tensor_out, "CPU")
    return library  # the kernel lasts as long as this


def _for_python_groups(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, PythonGroup):
            original(group, timeout, wait_all_ranks)
        else:
            chosen.monitored_barrier(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)

    return monitored_barrier


def _all_gather_into_tensor_out(tensor: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> Any:
    """Inductor emits this operator, whose C++ calls a method that Python cannot override."""
    group = _bindings._resolve_process_group(name) if isinstance(name, str) else name
    if not isinstance(group, PythonGroup):
        operator, usual = torch.ops._c10d_functional.all_gather_into_tensor_out.default, torch._C.DispatchKey
        return operator._op_dk(usual.CompositeExplicitAutograd, tensor, size, name, out=out)
    _bindings._register_work(out, group.all_gather_single(out, tensor))
    return out
