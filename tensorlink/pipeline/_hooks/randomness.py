"""The random numbers of one micro-batch on one stage, which can be drawn again for a replay.

torch's default generators belong to the process. A thread that has them to itself borrows them. Any other
thread leaves them alone, and hands generators of its own to each operator. Both ways draw the same numbers, and
under both a module may save and restore the random state, as activation checkpointing does.

A stage without a seed draws from the default generators. But one script often seeds every process alike, and layers on
different stages would then get the same masks. So a stage with such a *twin* before it derives a stream of its own.
"""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._torch.compiled_draws import compiling_for_default_generators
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
from .ties import identity_of

# Threads that draw nothing. By name, since their classes are not public.
_QUIET_THREADS = {("tensorlink_server.wire.threads", "ServiceThread"), ("tqdm._monitor", "TMonitor")}
_QUIET_TASKS = ("QueueFeederThread", "(_pin_memory_loop)")  # those of a `DataLoader`
_NOTHING = contextlib.nullcontext()
_stage_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # those apart from the main one

StreamFor = Callable[[Action], "RandomStream | None"]  # None where a forward pass needs no care


def derive_seed(*coordinates: object) -> int:
    """A hash, because sums of offsets would give two places one stream."""
    return int.from_bytes(hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest(), "little")


class Randomness:
    """A stage's seed and its count of calls, which are all its state. It gives each forward pass a stream."""

    def __init__(
        self, seed: int | None, position: Position, ranks: Sequence[int], devices: Callable[[], list[torch.device]]
    ) -> None:
        """`ranks` are this stage's among its replicas."""
        self.seed = seed
        self.calls = {"step": 0, "forward": 0}  # that have succeeded, without the steps that have only evaluated
        self.evaluations = 0  # since the last step that has trained
        self._position = position
        self._replica = tuple(ranks) if any(ranks) else ()
        self._devices = devices
        self._has_twin = False  # a later replica cannot tell, and assumes so
        self._takes_generators = False  # in this call

    def compare(self, earlier: Sequence[Any]) -> list[Any]:
        """With the seeds of the earlier stages' processes. Returns what this stage adds to those."""
        if self.seed is not None:
            return []
        generators = [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]
        process = identity_of(torch.default_generator)
        seeds = {each.initial_seed() % (1 << 32) for each in generators}  # the CPU's generator ignores the other bits
        self._has_twin = bool(self._replica)
        for other, *its_seeds in earlier:
            self._has_twin |= other != process and not seeds.isdisjoint(its_seeds)
        return [[process, *seeds]]

    def restore(self, seed: int | None, calls: dict[str, int]) -> None:
        self.seed, self.calls, self.evaluations = seed, calls, 0

    def count_step(self, has_trained: bool) -> None:
        self.calls["step"] += has_trained
        self.evaluations = 0 if has_trained else self.evaluations + 1

    def apart(self) -> contextlib.AbstractContextManager[None]:
        """Encloses the passes that `streams` was last asked for."""
        return self._reseeded() if self._takes_generators else _NOTHING

    def streams(self, call: str, is_replayed: bool) -> StreamFor | None:
        """For the call that the calling thread is about to run. None where its passes need no care."""
        if threading.current_thread() is not threading.main_thread():
            _stage_threads.add(threading.current_thread())
        if self.seed is not None:
            devices, part = self._devices(), self._position.part
            # A run that is resumed may repeat a validation, which must not shift the masks of its training.
            repeats = [self.evaluations] if self.evaluations and call == "step" and not torch.is_grad_enabled() else []
            place = self.seed, *self._replica, call, self.calls[call] + 1, *repeats
            return lambda action: RandomStream(derive_seed(*place, part(action.chunk), action.micro_batch), devices)
        is_alone = not _has_other_threads()
        self._takes_generators = self._has_twin and is_alone
        salt = (self._position.stage, *self._replica) if self._has_twin and not is_alone else None
        if salt is None and not is_replayed:
            return None if is_alone else _shared_stream
        devices = self._devices()
        return lambda action: RandomStream(None, devices, salt)

    @contextlib.contextmanager
    def _reseeded(self) -> Iterator[None]:
        """The caller's generators move on only if the passes drew, for processes that shuffle their data in step."""
        gpus = [each for each in self._devices() if each.type == "cuda"] if torch.cuda.is_initialized() else []
        generators = [torch.default_generator, *map(default_generator, gpus)]
        callers = [each.get_state() for each in generators]
        try:
            seed = draw_seed()
            advanced = torch.default_generator.get_state()
            starts = [
                each.manual_seed(derive_seed(seed, self._position.stage, *self._replica, number)).get_state()
                for number, each in enumerate(generators)
            ]
            yield
            if not all(map(torch.equal, starts, [each.get_state() for each in generators])):
                callers[0] = advanced
        finally:
            self._takes_generators = False
            for generator, state in zip(generators, callers, strict=True):
                generator.set_state(state)


class RandomStream:
    """With no seed, the first pass draws on the caller's generators, as it would outside a pipeline.

    With a `salt` too, it draws only a seed from them.
    """

    def __init__(self, seed: int | None, devices: list[torch.device], salt: object = None) -> None:
        self._seed = seed
        self._salt = salt
        self._devices = [CPU, *(each for each in devices if each.type == "cuda")] if devices else [CPU]
        self._starts: dict[torch.device, torch.Tensor] = {}
        self._drew_privately = False

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it with this stream's numbers, from their start."""
        with compiling_for_default_generators(), contextlib.ExitStack() as stack:
            if self._drew_privately or self._salt or _has_other_threads():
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
            self._seed = derive_seed(draw_seed(), self._salt)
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
    """Any thread may draw, except those that are known not to."""
    current = threading.current_thread()
    for each in threading.enumerate():
        is_quiet = (type(each).__module__, type(each).__name__) in _QUIET_THREADS or each.name.endswith(_QUIET_TASKS)
        if each is not current and not is_quiet:
            return True
    return False
