"""The random numbers of one micro-batch on one stage, which can be drawn again for a replay.

torch's default generators belong to the process. A thread that has them to itself borrows them. Any other
thread leaves them alone, and hands generators of its own to each operator. Both ways draw the same numbers.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import TorchDispatchMode, arguments_of

_CPU = torch.device("cpu")
_THREADS_THAT_NEVER_DRAW = ("tensorlink", "tqdm", "QueueFeederThread")
_borrowing = threading.RLock()


def derive_seed(*coordinates: object) -> int:
    """A hash, because sums of offsets would give two places one stream."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest(), "little")


class Stream:
    """With no seed, the first pass draws on the caller's generators, as it would outside a pipeline."""

    def __init__(self, seed: int | None, devices: list[torch.device]) -> None:
        self._seed = seed
        self._devices = [_CPU, *(device for device in devices if device.type == "cuda")]
        self._starts: dict[torch.device, torch.Tensor] = {}
        self._drew_privately = False

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        if self._drew_privately or _has_company():
            with _PrivateDraws(functools.cache(self._private_generator)):
                yield
        elif self._seed is None and not self._starts:
            self._starts = {device: _default_generator(device).get_state() for device in self._devices}
            yield
        else:
            with contextlib.ExitStack() as stack:
                for device in self._devices:
                    stack.enter_context(_as_default(self._generator(device)))
                yield

    def in_backward(self) -> contextlib.AbstractContextManager[Any]:
        """A checkpoint inside the module would replay the default generators, which its forward did not use."""
        return _PrivateDraws(_refuse_to_draw) if self._drew_privately else contextlib.nullcontext()

    def _private_generator(self, device: torch.device) -> torch.Generator:
        self._drew_privately = True
        return self._generator(device)

    def _generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        if device in self._starts:
            return generator.set_state(self._starts[device])
        if self._seed is None:
            self._seed = int(torch.randint(1 << 62, (), device=_CPU))
        rank = self._devices.index(device) if device in self._devices else str(device)
        return generator.manual_seed(derive_seed(self._seed, rank))


class _PrivateDraws(TorchDispatchMode):
    """Gives this thread's random operators the generators of `generator_on`."""

    supports_higher_order_operators = True

    def __init__(self, generator_on: Callable[[torch.device], torch.Generator]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator_on = generator_on

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled, and its request for a seed comes here

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Attention's backward operators have the tag too, but reuse the numbers of their forward pass.
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()) or "backward" in func.name():
            return func(*args, **kwargs)
        named = {each.name: each.default_value for each in arguments_of(func)}
        named |= dict(zip(named, args, strict=False)) | kwargs
        is_off = any(named.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))
        if is_off or named.get("generator") is not None:
            return func(*args, **kwargs)
        generator = self._generator_on(_device_of(named))
        if overload := _overload_with_generator(func):
            return overload(*args, **{**kwargs, "generator": generator})
        with _as_default(generator):  # fused GPU kernels take no generator
            return func(*args, **kwargs)


def _refuse_to_draw(device: torch.device) -> torch.Generator:
    raise RuntimeError(
        "the module draws random numbers in its backward pass, as activation checkpointing does. With other "
        "threads in the process, they would not be those of its forward pass. Use Stage(recompute=True) in place "
        "of the module's own checkpointing, or give the stage a process to itself"
    )


def _has_company() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return not all(thread.name.startswith(_THREADS_THAT_NEVER_DRAW) for thread in others)


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _as_default(generator: torch.Generator) -> Iterator[None]:
    default = _default_generator(generator.device)
    with _borrowing:
        callers = default.get_state()
        default.set_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(default.get_state())
            default.set_state(callers)


def _device_of(arguments: dict[str, Any]) -> torch.device:
    tensors = (each for each in arguments.values() if isinstance(each, torch.Tensor))
    device = torch.device(arguments.get("device") or next((tensor.device for tensor in tensors), _CPU))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@functools.cache
def _overload_with_generator(operator: Any) -> Any:
    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in arguments_of(overload) if each.name != "generator"]

    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        if len(signature(overload)) < len(arguments_of(overload)) and signature(overload) == signature(operator):
            return overload
    return None
