"""The random numbers of one micro-batch on one stage, which can be drawn again for a replay.

torch's default generators belong to the process. A thread that has them to itself borrows them. Any other
thread leaves them alone, and hands generators of its own to each operator. Both ways draw the same numbers, and
under both a module may save and restore the random state, as activation checkpointing does.
"""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._schedules import Action, Position
from .private_draws import (
    CPU,
    as_default,
    default_generator,
    draw_seed,
    private_draws,
    privately_once_saved,
    unrestored_generator,
)

_SERVICE_THREAD = "tensorlink_server.wire.threads", "ServiceThread"  # by name, since the class is not public
_stage_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # those apart from the main one

StreamFor = Callable[[Action], "RandomStream | None"]  # None where a forward pass needs no care


def derive_seed(*coordinates: object) -> int:
    """A hash, because sums of offsets would give two places one stream."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest(), "little")


class Randomness:
    """A stage's seed and its count of calls, which are all its state. It gives each forward pass a stream."""

    def __init__(self, seed: int | None, position: Position, devices: Callable[[], list[torch.device]]) -> None:
        self.seed = seed
        self.calls = {"step": 0, "forward": 0}
        self._position = position
        self._devices = devices

    def streams(self, call: str, is_replayed: bool) -> StreamFor:
        """For the call that the calling thread is about to run."""
        if threading.current_thread() is not threading.main_thread():
            _stage_threads.add(threading.current_thread())
        if self.seed is None and not is_replayed:
            return _shared_stream
        devices, place, part = self._devices(), (self.seed, call, self.calls[call]), self._position.part
        if self.seed is None:
            return lambda action: RandomStream(None, devices)
        return lambda action: RandomStream(derive_seed(*place, part(action.chunk), action.micro_batch), devices)


class RandomStream:
    """With no seed, the first pass draws on the caller's generators, as it would outside a pipeline."""

    def __init__(self, seed: int | None, devices: list[torch.device]) -> None:
        self._seed = seed
        self._devices = [CPU, *(each for each in devices if each.type == "cuda")] if devices else [CPU]
        self._starts: dict[torch.device, torch.Tensor] = {}
        self._drew_privately = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it with this stream's numbers, from their start."""
        with contextlib.ExitStack() as stack:
            if self._drew_privately or _has_other_threads():
                stack.enter_context(private_draws(self._private_generator))
            elif self._seed is None and not self._starts:
                self._starts = {device: default_generator(device).get_state() for device in self._devices}
            else:
                for device in self._devices:
                    stack.enter_context(as_default(self._generator(device)))
            return function(*args)

    def in_backward(self) -> contextlib.AbstractContextManager[None]:
        """A checkpoint inside the module restores the state that it saved, which may be a private generator's."""
        return private_draws(unrestored_generator) if self._drew_privately else contextlib.nullcontext()

    def _private_generator(self, device: torch.device) -> torch.Generator:
        self._drew_privately = True
        return self._generator(device)

    def _generator(self, device: torch.device) -> torch.Generator:
        generator = torch.Generator(device)
        if device in self._starts:
            return generator.set_state(self._starts[device])
        if self._seed is None:
            self._seed = draw_seed()
        rank = self._devices.index(device) if device in self._devices else str(device)
        return generator.manual_seed(derive_seed(self._seed, rank))


class SharedStream(RandomStream):
    """For a stage with no seed and no replay, among others on threads.

    It shares the default generators with them until its module saves the random state. Another thread's draws would
    come between those that the module means to repeat.
    """

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return privately_once_saved(self._private_generator, function, *args)


def _shared_stream(action: Action) -> RandomStream | None:
    """If another stage may run in this process. One that is off the main thread cannot tell, and assumes so."""
    is_among_stages = threading.current_thread() is not threading.main_thread() or (
        _stage_threads and any(map(_stage_threads.__contains__, threading.enumerate()))
    )
    return SharedStream(None, []) if is_among_stages and torch.is_grad_enabled() else None


def _has_other_threads() -> bool:
    """Any thread may draw, except those that tensorlink starts for its clients and servers."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return any((type(each).__module__, type(each).__name__) != _SERVICE_THREAD for each in others)
