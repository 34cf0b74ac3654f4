"""The random numbers of one micro-batch on one stage, which can be drawn again for a replay.

torch's default generators belong to the process. A thread that has them to itself borrows them. Any other
thread leaves them alone, and hands generators of its own to each operator. Both ways draw the same numbers, and
under both a module may save and restore the random state, as activation checkpointing does.
"""

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import TorchDispatchMode, active_dispatch_modes, arguments_of

_CPU = torch.device("cpu")
# Threads that start in these packages run none of the program's code.
_NEVER_DRAW = ("tensorlink._loop.", "tensorlink._gpu.", "tensorlink_server.", "tqdm.", "multiprocessing.queues.")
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
            with _state_calls.redirected(), _PrivateDraws(functools.cache(self._private_generator)):
                yield
        elif self._seed is None and not self._starts:
            self._starts = {device: _default_generator(device).get_state() for device in self._devices}
            yield
        else:
            with contextlib.ExitStack() as stack:
                for device in self._devices:
                    stack.enter_context(_as_default(self._generator(device)))
                yield

    @contextlib.contextmanager
    def in_backward(self) -> Iterator[None]:
        """A checkpoint inside the module restores the state that it saved, which may be a private generator's."""
        if self._drew_privately:
            with _state_calls.redirected(), _PrivateDraws(functools.cache(torch.Generator), must_restore=True):
                yield
        else:
            yield

    def _private_generator(self, device: torch.device) -> torch.Generator:
        self._drew_privately = True
        return self._generator(device)

    def _generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        if device in self._starts:
            return generator.set_state(self._starts[device])
        if self._seed is None:
            self._seed = int(torch.randint(1 << 62, (), device=_CPU, generator=torch.default_generator))
        rank = self._devices.index(device) if device in self._devices else str(device)
        return generator.manual_seed(derive_seed(self._seed, rank))


class _PrivateDraws(TorchDispatchMode):
    """Gives this thread's random operators the generators of `generator_on`."""

    supports_higher_order_operators = True

    def __init__(self, generator_on: Callable[[torch.device], torch.Generator], must_restore: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator_on = generator_on
        self._may_draw = not must_restore

    def get_state(self, device: torch.device) -> torch.Tensor:
        return self._generator_on(device).get_state()

    def set_state(self, device: torch.device, state: torch.Tensor) -> None:
        self._generator_on(device).set_state(state)
        self._may_draw = True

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
        if not self._may_draw:
            raise RuntimeError(
                "the module draws random numbers in its backward pass without torch.set_rng_state(), so they are not "
                "those of its forward pass. Use Stage(recompute=True) in place of the module's own checkpointing, or "
                "checkpoint with preserve_rng_state=True"
            )
        generator = self._generator_on(_device_of(named))
        if overload := _overload_with_generator(func):
            return overload(*args, **{**kwargs, "generator": generator})
        with _as_default(generator):  # fused GPU kernels take no generator
            return func(*args, **kwargs)


class _StateCalls:
    """torch's `get_rng_state` and `set_rng_state` are not operators, so no mode sees them.

    They are wrapped for as long as any thread draws privately. For all other threads they do as before.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    @contextlib.contextmanager
    def redirected(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._wrap(torch, "cpu")
                self._wrap(torch.random, "cpu")
                self._wrap(torch.cuda, "cuda")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()

    def _wrap(self, namespace: Any, kind: str) -> None:
        get_state, set_state = namespace.get_rng_state, namespace.set_rng_state

        def device_of(device: Any = kind) -> torch.device:
            return _device_of({"device": torch.device(kind, device) if isinstance(device, int) else device})

        def get_rng_state(*args: Any, **kwargs: Any) -> Any:
            mode = _private_draws()
            return mode.get_state(device_of(*args, **kwargs)) if mode else get_state(*args, **kwargs)

        def set_rng_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if mode := _private_draws():
                mode.set_state(device_of(*args, **kwargs), new_state)
            else:
                set_state(new_state, *args, **kwargs)

        self._undo.callback(vars(namespace).update, get_rng_state=get_state, set_rng_state=set_state)
        vars(namespace).update(get_rng_state=get_rng_state, set_rng_state=set_rng_state)


_state_calls = _StateCalls()


def _private_draws() -> _PrivateDraws | None:
    """Found among the modes, which unlike a thread-local follow a backward pass to a device's thread."""
    return next((mode for mode in reversed(active_dispatch_modes()) if isinstance(mode, _PrivateDraws)), None)


def _has_company() -> bool:
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    starts = (vars(thread).get("_target") or thread.run for thread in others)
    return not all(f"{getattr(start, '__module__', '')}.".startswith(_NEVER_DRAW) for start in starts)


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
