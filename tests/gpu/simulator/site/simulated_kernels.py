"""Replaces torch's CUDA kernels by its CPU kernels, which run on the same memory.

A plain copy is queued on its stream, and may be captured, as on a GPU. Any other kernel waits for its stream and then
runs at once. So a test that wants a stream to fall behind the host uses `torch.cuda._sleep` and copies.
"""

import contextlib
import ctypes
import functools
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")

# These launch no kernel, so torch's own code for them works.
NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"),
    *("as_strided", "view", "view_as_real", "view_as_complex", "unfold", "_reshape_alias", "_efficientzerotensor"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
}

_runtime = ctypes.CDLL(os.environ["SIMULATED_CUDA_LIBRARY"])
_runtime.simulator_await.argtypes = [ctypes.c_void_p]
_runtime.simulator_sleep.argtypes = [ctypes.c_void_p, ctypes.c_long]
_runtime.cudaMemcpyAsync.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
_aten = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):  # each override warns
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, name = qualified.split("::")
            base, _, overload = name.partition(".")
            if namespace == "aten" and base not in NATIVE and base != "copy_":
                _aten.impl(name, functools.partial(_run, base, overload or "default"), "CUDA")
        _aten.impl("copy_", _copy, "CUDA")
    torch.cuda._sleep = lambda cycles: _runtime.simulator_sleep(_stream(torch.cuda.current_device()), cycles)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    _redirect_nccl()


def _redirect_nccl():
    """The preloaded library takes torch's calls of NCCL, but ctypes asks for the real one by its path."""
    load = ctypes.CDLL.__init__

    def load_ours(self, name, *arguments, **options):
        load(self, _runtime._name if "libnccl" in str(name) else name, *arguments, **options)

    ctypes.CDLL.__init__ = load_ours


def _stream(index):
    return torch._C._cuda_getCurrentRawStream(index)


def _await_stream(device):
    with torch.cuda.device(device):
        _runtime.simulator_await(_stream(device.index))


def _on_host(tensor):
    """The same memory as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    alias, storage = torch.empty(0, dtype=tensor.dtype, device=CPU), tensor.untyped_storage()
    if not tensor.numel():
        return alias.resize_(tensor.shape)
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _form(tensor):
    return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()


def _lie_alike(one, other):
    """Whether both are without gaps, and in the same order."""
    if one.is_contiguous():
        return other.is_contiguous()
    order = sorted(range(one.ndim), key=one.stride, reverse=True)
    return one.permute(order).is_contiguous() and other.permute(order).is_contiguous()


def _copy(target, source, non_blocking=False):
    is_plain = _form(target) == _form(source) and _lie_alike(target, source)
    indices = {target.get_device(), source.get_device()}
    if is_plain and len(indices - {-1}) == 1:
        before = torch.cuda._exchange_device(index := max(indices))
        _runtime.cudaMemcpyAsync(target.data_ptr(), source.data_ptr(), source.nbytes, 0, _stream(index))
        if -1 in indices and not non_blocking:
            _runtime.simulator_await(_stream(index))
        torch.cuda._maybe_exchange_device(before)
        return target
    for index in indices - {-1}:
        _await_stream(torch.device("cuda", index))
    with torch.no_grad():
        _on_host(target).copy_(_on_host(source))
    return target


def _run(base, overload, *arguments, **options):
    operator = getattr(getattr(torch.ops.aten, base), overload)
    device = _device_of(operator, tree_leaves((arguments, options)))
    originals = {}  # by the id of each alias, with the alias

    def down(value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            alias = _on_host(value)
            originals[id(alias)] = value, alias
            return alias
        return CPU if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value

    def up(value):
        if not isinstance(value, torch.Tensor):
            return value
        original = originals[id(value)][0] if id(value) in originals else None
        if original is not None and original.shape == value.shape:
            return original
        result = torch.empty_like(value, device=device) if original is None else original.resize_(value.shape)
        _on_host(result).copy_(value)
        return result

    _await_stream(device)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    drawing = _drawing(options.get("generator"), device) if is_random else contextlib.nullcontext()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), drawing:
        return tree_map(up, operator(*tree_map(down, arguments), **tree_map(down, options)))


def _device_of(operator, values):
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    may_mix = "index" in operator.name()
    devices = {each.device for each in tensors if each.is_cuda or (each.ndim and not may_mix)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} was given {devices}")
    device = devices.pop() if devices else next(each for each in values if isinstance(each, torch.device))
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


@contextlib.contextmanager
def _drawing(generator, device):
    """Has the CPU's generator draw numbers that the state of the GPU's decides."""
    generator = generator or torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(abs(hash((generator.initial_seed(), offset))))
        yield
