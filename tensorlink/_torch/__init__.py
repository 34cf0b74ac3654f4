"""Everything of torch's that tensorlink uses and torch does not call public.

A new torch may change any of it. tests/test_torch.py checks each name here, and tests/test_private_names.py that no
other module has such a use.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad, profiler
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack, _pop_mode, _push_mode

__all__ = ["TorchDispatchMode", "pytree"]

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# The operators around each draw of a compiled checkpoint: `(op, *args)` and `(state, op, *args)`.
SAVES_RANDOM_STATE, RESTORES_RANDOM_STATE = "run_and_save_rng_state", "run_with_rng_state"

_FIRST_IN_LINE = 1 << 62
_NO_LIMIT = 1 << 20

COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
_modes_entered = 0
_counting_modes = threading.Lock()


class _NoSpan:
    """As `nullcontext`, in half the time: these built-ins take any arguments, and return something false."""

    __enter__ = __exit__ = staticmethod("".format)


NO_SPAN = cast(contextlib.AbstractContextManager[None], _NoSpan())


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, without the two seconds that importing the compiler adds to every start."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        disabled: F = torch.compiler.disable(function)
        return disabled
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def span(action: str, key: str | Callable[[], str]) -> contextlib.AbstractContextManager[Any]:
    """A range in `torch.profiler`'s trace, which costs almost nothing while the profiler is off."""
    if not profiler._is_profiler_enabled:
        return NO_SPAN
    return profiler.record_function(f"tensorlink.{action} {key() if callable(key) else key}")


def without_recompile_limits() -> contextlib.AbstractContextManager[Any]:
    patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(
        recompile_limit=_NO_LIMIT, accumulated_recompile_limit=_NO_LIMIT
    )
    return patch


backward_pass_id: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward pass


is_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled  # for any kind of device


def in_backward_pass() -> bool:
    return backward_pass_id() != -1


keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph  # this pass's retain_graph


def will_run(node: Any) -> bool | None:
    """Whether the current backward pass runs this node. None for a leaf whose gradient `autograd.grad` wants."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return None


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, without the Python wrapper unless one of `torch.func`'s transforms needs that."""
    if torch._C._are_functorch_transforms_active():
        return function.apply
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


increment_versions: Callable[[Iterable[torch.Tensor]], None] = torch._C._increment_version


def run_first(node: Any) -> None:
    """Have autograd run this node as soon as it is ready, ahead of all others."""
    node._set_sequence_nr(_FIRST_IN_LINE)


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class handles its operators itself, and so may keep its data anywhere."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is all zeros without any memory, as some gradients are."""
    return tensor._is_zerotensor()


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it stands in for another tensor, inside `vmap`, `grad`, `jvp` or `functionalize`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)


def has_own_memory(tensor: torch.Tensor) -> bool:
    return not (is_wrapper_subclass(tensor) or is_transformed(tensor) or is_zero_tensor(tensor))


def in_dual_level() -> bool:
    """Whether any tensor can have a forward-mode tangent now."""
    return forward_ad._current_level >= 0


def has_tangent(tensor: torch.Tensor) -> bool:
    """Whether it is a dual tensor of forward-mode autograd."""
    if not in_dual_level() or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def plainly(function: Callable[..., T], *arguments: Any) -> T:
    """Call it with operators that act on real memory, whatever modes and transforms the caller is in."""
    modes = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    if not modes and not torch._C._len_torch_function_stack():
        return function(*arguments)
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        return function(*arguments)


def state_dict_metadata(mapping: Any) -> Any:
    """The versions of its submodules that a module's `state_dict()` carries, or None."""
    return getattr(mapping, "_metadata", None)


def with_state_dict_metadata(mapping: Any, metadata: Any) -> Any:
    if metadata is not None:
        mapping._metadata = metadata
    return mapping


def pytree_functions(cls: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """How pytree flattens and unflattens exactly this class. A constant's context is the object itself, so not that."""
    node = pytree.SUPPORTED_NODES.get(cls)
    return None if node is None or cls in pytree.CONSTANT_NODES else (node.flatten_fn, node.unflatten_fn)


def unchecked_tensordict(cls: Any, entries: dict[str, Any], **description: Any) -> Any:
    """A `TensorDict` made as pytree makes one, without looking at the shapes of its entries."""
    return cls._new_unsafe(entries, **description)


def tensorclass_parts(value: Any) -> tuple[Any, dict[str, Any]]:
    """The `TensorDict` inside one of tensordict's tensorclasses, and the fields that it keeps beside that."""
    return value._tensordict, dict(value._non_tensordict)


def tensorclass_from_parts(cls: Any, tensordict: Any, others: dict[str, Any]) -> Any:
    return cls._from_tensordict(tensordict, others)


def buffer_slots(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    """The module's own buffers, in a dict that can be changed without running any hook."""
    return module._buffers


def arguments_of(operator: Any) -> Any:
    """The arguments in an operator's schema, each with a `name`, a `type` and a `default_value`."""
    return operator._schema.arguments


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of one call of an operator, with the defaults of the others."""
    defaults = {each.name: each.default_value for each in arguments_of(operator)}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def active_dispatch_modes() -> list[Any]:
    """This thread's modes, the innermost last."""
    return _get_current_dispatch_mode_stack()


@contextlib.contextmanager
def mode_at_depth(mode: Any, depth: int) -> Iterator[None]:
    """Enter a dispatch mode as if that had been done when this thread was in `depth` others."""
    inner = [_pop_mode() for _ in active_dispatch_modes()[depth:]]
    for each in (mode, *reversed(inner)):
        _push_mode(each)
    try:
        yield
    finally:
        _pop_mode()


def renew_dispatch_modes() -> None:
    """Compiled code restores the dispatcher's state as it returns, which silences a mode that was entered inside it."""
    for mode in reversed([_pop_mode() for _ in active_dispatch_modes()]):
        _push_mode(mode)


class ThreadDispatchMode(TorchDispatchMode):
    """A mode that several threads may enter and leave in any order.

    torch's own would then leave its process-wide flag set. torch 2.8 cannot run compiled code under a mode, and
    compiles nothing while that flag is set. So there it is set for just as long as any thread is inside.
    """

    def __enter__(self) -> "ThreadDispatchMode":
        _count_modes(1)
        _push_mode(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _pop_mode()
        _count_modes(-1)


def _count_modes(change: int) -> None:
    global _modes_entered
    if not COMPILES_UNDER_MODES:
        with _counting_modes:
            _modes_entered += change
            _python_dispatch._is_in_non_infra_torch_dispatch_mode = _modes_entered > 0


def is_compiling_here() -> bool:
    """Whether the compiler is at work on this thread. `torch.compiler.is_compiling` speaks of the whole process."""
    return CompileContext.try_get() is not None or TracingContext.try_get() is not None


def run_node(node: Any, gradients: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
    """Run one built-in autograd node, without its hooks. Inside a pass, it computes only what that pass wants."""
    results = node(*gradients)
    return results if isinstance(results, tuple) else (results,)


def has_hooks(node: Any) -> bool:
    """Whether Python code has called an autograd node's `register_hook`. Only a handle shows the others."""
    with node.register_hook(slice) as handle:
        return len(handle.hooks_dict_ref()) > 1


def saved_in(node: Any, name: str) -> Any:
    """What a built-in autograd node has saved under that name. None too if a checkpoint would have to compute it."""
    saved = getattr(node, f"_raw_saved_{name}", None)
    if getattr(getattr(saved, "unpack_hook", None), "__module__", None) == "torch.utils.checkpoint":
        return None
    if saved is None or hasattr(saved, "unpack_hook") or saved_tensors_hook():
        return getattr(node, f"_saved_{name}", None)
    # torch 2.8 does not show the hook. But a checkpoint sets hooks before it computes, and that can be forbidden.
    with contextlib.suppress(RuntimeError), torch.autograd.graph.disable_saved_tensors_hooks(""):
        return getattr(node, f"_saved_{name}", None)
    return None


def backward_from_edges(
    edges: Sequence[Any], gradients: Sequence[torch.Tensor], *, retain_graph: bool = False, inputs: tuple[Any, ...] = ()
) -> None:
    """Go on from a node's results, which unlike those that `backward` takes may have a broadcast shape."""
    torch.autograd.graph._engine_run_backward(
        tuple(edges), tuple(gradients), retain_graph, False, inputs, allow_unreachable=True, accumulate_grad=True
    )


def run_toward(root: torch.Tensor, gradient: torch.Tensor, inputs: Sequence[Any]) -> Any:
    """`torch.autograd.grad` with `allow_unused`, without the checks that take longer than a small pass."""
    return torch.autograd.graph._engine_run_backward(
        (root,), (gradient,), False, False, tuple(inputs), allow_unreachable=True, accumulate_grad=False
    )


def gpus_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """The current one comes first. It starts no CUDA."""
    if not torch.cuda.is_initialized():
        return []
    current, found = torch.cuda.current_device(), dict.fromkeys(each.device.index for each in tensors if each.is_cuda)
    return sorted(found, key=lambda index: index != current)


def parameter_slots(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own parameters, in a dict that can be changed without running any hook."""
    return module._parameters


def child_slots(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike `named_children`, with every name of a child that has several."""
    return module._modules


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, `module.compile()` or TorchScript."""
    is_wrapper = "_orig_mod" in module._modules or torch.jit.ScriptModule in type(module).__mro__
    return is_wrapper or module._compiled_call_impl is not None


def wrap_call(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Wrap this one module's `forward`, or the compiled code around it."""
    name = "forward" if module._compiled_call_impl is None else "_compiled_call_impl"
    vars(module)[name] = wrap(getattr(module, name))


def without_torch_function() -> contextlib.AbstractContextManager[Any]:
    """Neither modes nor tensor subclasses see the calls in it."""
    context: contextlib.AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


@contextlib.contextmanager
def set_aside(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Leave a mode for a while, if it is the innermost."""
    if torch.overrides._get_current_function_mode() is mode:
        with torch.overrides._pop_mode_temporarily():
            yield
    else:
        yield


def inside_custom_function() -> bool:
    """Whether this is the `forward` of an `autograd.Function`, which turns forward-mode autograd off."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensors_hook() -> Any:
    """The innermost hook that packs saved tensors, such as a checkpoint's, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None
