"""Keeps one thread's random numbers apart from torch's default generators, which all threads share."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._torch import (
    RESTORES_RANDOM_STATE,
    SAVES_RANDOM_STATE,
    ThreadDispatchMode,
    active_dispatch_modes,
    arguments_of,
    is_compiling_here,
    mode_at_depth,
    named_arguments,
    renew_dispatch_modes,
    without_torch_function,
)

CPU = torch.device("cpu")
_UNRESTORED = 0x5EED_1E55_D1CE  # the seed of a backward pass's generator until the module restores another
_borrowing = threading.RLock()

GeneratorOn = Callable[[torch.device], torch.Generator]


@contextlib.contextmanager
def private_draws(generator_on: GeneratorOn) -> Iterator[None]:
    """This thread draws from the generators of `generator_on`, which is asked once for each device."""
    with _state_calls, _PrivateDraws(generator_on):
        yield


def privately_once_saved(generator_on: GeneratorOn, function: Callable[..., Any], *args: Any) -> Any:
    """Call it as under `private_draws`, but only from the moment at which it saves the random state."""
    depth, outer = len(active_dispatch_modes()), _this_thread.on_save
    stack = contextlib.ExitStack()

    def on_save() -> None:
        if _active_mode():
            renew_dispatch_modes()
        else:
            stack.enter_context(mode_at_depth(_PrivateDraws(generator_on), depth))

    with _state_calls, stack:
        _this_thread.on_save = on_save
        try:
            return function(*args)
        finally:
            _this_thread.on_save = outer


def draw_seed() -> int:
    """From the default generator, but not while another thread has borrowed it, whose numbers that would shift."""
    with _borrowing, without_torch_function():  # no mode may take it for the module's own draw
        return int(torch.randint(1 << 62, (), device=CPU, generator=torch.default_generator))


def unrestored_generator(device: torch.device) -> torch.Generator:
    """One that refuses private draws until its state has been set."""
    return torch.Generator(device).manual_seed(_UNRESTORED)


class _ThisThread(threading.local):
    on_save: Callable[[], None] | None = None


_this_thread = _ThisThread()


class _PrivateDraws(ThreadDispatchMode):
    """Gives this thread's random operators the generators of `generator_on`."""

    supports_higher_order_operators = True

    def __init__(self, generator_on: GeneratorOn) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator_on = functools.cache(generator_on)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled, and its request for a seed comes here

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__ == SAVES_RANDOM_STATE:
            return self._run_and_save(*args, **kwargs)
        if func.__name__ == RESTORES_RANDOM_STATE:
            return self._run_with(*args, **kwargs)
        # Attention's backward operators have the tag too, but reuse the numbers of their forward pass.
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()) or "backward" in func.name():
            return func(*args, **kwargs)
        named = named_arguments(func, args, kwargs)
        is_off = any(named.get(name) == 0 for name in ("dropout_p", "dropout", "train", "training"))
        if is_off or named.get("generator") is not None:
            return func(*args, **kwargs)
        generator = self.generator_on(_device_of(named))
        if generator.initial_seed() == _UNRESTORED:
            raise RuntimeError(
                "the module draws random numbers in its backward pass without torch.set_rng_state(), so they are not "
                "those of its forward pass. Use Stage(recompute=True) in place of the module's own checkpointing, or "
                "checkpoint with preserve_rng_state=True"
            )
        if overload := _overload_with_generator(func):
            return overload(*args, **{**kwargs, "generator": generator})
        with as_default(generator):  # fused GPU kernels take no generator
            return func(*args, **kwargs)

    def _run_and_save(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A compiled checkpoint wraps each draw in this, and its replay in `_run_with`. No mode sees inside them."""
        return self._generator_for(args, kwargs).get_state(), self.__torch_dispatch__(func, (), args, kwargs)

    def _run_with(self, state: torch.Tensor, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        generator = self._generator_for(args, kwargs)
        before = generator.get_state()
        generator.set_state(state)
        try:
            return self.__torch_dispatch__(func, (), args, kwargs)
        finally:
            generator.set_state(before)

    def _generator_for(self, args: Any, kwargs: Any) -> torch.Generator:
        return self.generator_on(_device_of(dict(enumerate(args)) | kwargs))


class _StateCalls:
    """torch's `get_rng_state`, `set_rng_state` and `manual_seed` are not operators, so no mode sees them.

    They are wrapped for as long as any thread may draw privately. For all other threads they do as before.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._wrap(torch, "cpu")
                self._wrap(torch.random, "cpu")
                self._wrap(torch.cuda, "cuda")
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _wrap(self, namespace: Any, kind: str) -> None:
        get, put, reseed = namespace.get_rng_state, namespace.set_rng_state, namespace.manual_seed

        def device_of(device: Any = kind) -> torch.device:
            return _device_of({"device": torch.device(kind, device) if isinstance(device, int) else device})

        def get_rng_state(*args: Any, **kwargs: Any) -> Any:
            # The compiler saves the state around its own work, which says nothing about the module.
            if _this_thread.on_save and not is_compiling_here():
                _this_thread.on_save()
            if mode := _active_mode():
                return mode.generator_on(device_of(*args, **kwargs)).get_state()
            return get(*args, **kwargs)

        def set_rng_state(new_state: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if mode := _active_mode():
                mode.generator_on(device_of(*args, **kwargs)).set_state(new_state)
            else:
                put(new_state, *args, **kwargs)

        def manual_seed(seed: int) -> Any:
            if not (mode := _active_mode()):
                return reseed(seed)
            if torch.cuda.is_initialized():
                mode.generator_on(device_of("cuda")).manual_seed(int(seed))
            return mode.generator_on(CPU).manual_seed(int(seed)) if kind == "cpu" else None

        self._undo.callback(vars(namespace).update, get_rng_state=get, set_rng_state=put, manual_seed=reseed)
        vars(namespace).update(get_rng_state=get_rng_state, set_rng_state=set_rng_state, manual_seed=manual_seed)


_state_calls = _StateCalls()


def _active_mode() -> _PrivateDraws | None:
    """Found among the modes, which unlike a thread-local follow a backward pass to a device's thread."""
    return next((mode for mode in reversed(active_dispatch_modes()) if isinstance(mode, _PrivateDraws)), None)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def as_default(generator: torch.Generator) -> Iterator[None]:
    default = default_generator(generator.device)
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
    device = torch.device(arguments.get("device") or next((tensor.device for tensor in tensors), CPU))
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
