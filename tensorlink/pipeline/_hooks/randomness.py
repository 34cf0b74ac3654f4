"""The random numbers of one micro-batch on one stage, which can be drawn again for a replay.

torch's default generators belong to the process. A thread that has them to itself borrows them. Any other
thread leaves them alone, and hands generators of its own to each operator. Both ways draw the same numbers, and
under both a module may save and restore the random state, as activation checkpointing does.
"""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Iterator

import torch

from .private_draws import (
    CPU,
    as_default,
    default_generator,
    draw_seed,
    private_draws,
    private_draws_once_saved,
    unrestored_generator,
)

_SERVICE_THREAD = "tensorlink_server.wire.threads", "ServiceThread"  # by name, since the class is not public
_stage_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def derive_seed(*coordinates: object) -> int:
    """A hash, because sums of offsets would give two places one stream."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest(), "little")


class Stream:
    """With no seed, the first pass draws on the caller's generators, as it would outside a pipeline."""

    def __init__(self, seed: int | None, devices: list[torch.device]) -> None:
        self._seed = seed
        self._devices = [CPU, *(device for device in devices if device.type == "cuda")]
        self._starts: dict[torch.device, torch.Tensor] = {}
        self._drew_privately = False

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        if self._drew_privately or _other_threads():
            with private_draws(self._private_generator):
                yield
        elif self._seed is None and not self._starts:
            self._starts = {device: default_generator(device).get_state() for device in self._devices}
            yield
        else:
            with contextlib.ExitStack() as stack:
                for device in self._devices:
                    stack.enter_context(as_default(self._generator(device)))
                yield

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


class SharedStream(Stream):
    """For a stage with no seed and no replay, among others on threads.

    It shares the default generators with them until its module saves the random state. Another thread's draws would
    come between those that the module means to repeat.
    """

    def __init__(self) -> None:
        super().__init__(None, [])

    @contextlib.contextmanager
    def from_the_start(self) -> Iterator[None]:
        with private_draws_once_saved(self._private_generator):
            yield


def enrol_thread() -> None:
    """Declare that the calling thread runs a stage."""
    _stage_threads.add(threading.current_thread())


def is_among_stages() -> bool:
    """Whether another stage may run in this process. One that is off the main thread cannot tell, and assumes so."""
    if threading.current_thread() is not threading.main_thread():
        return True
    return any(thread in _stage_threads for thread in _other_threads())


def _other_threads() -> list[threading.Thread]:
    """Any thread may draw, except those that tensorlink starts for its clients and servers."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return [each for each in others if (type(each).__module__, type(each).__name__) != _SERVICE_THREAD]
