"""The two processes of a run, and how they time contenders against each other."""

import contextlib
import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import tensorlink as tl

T = TypeVar("T")

# One unit of work. Both processes call it, and in the first it returns only once all the work is done.
Step = Callable[[], Any]
Setup = Callable[[], contextlib.AbstractContextManager[Any]]

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_TURN_SECONDS = 0.04
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 1000
_WARM_UP_STEPS = 3
# A turn's first steps are not counted: they refill the caches and pools that went cold during the others' turns.
_UNCOUNTED_STEPS = 2
_LONG_STEP_SECONDS = 1.0  # steps longer than this hardly notice, so all of them count


@dataclass(frozen=True)
class Options:
    rows: list[str]
    sizes: list[int] | None
    skipped: list[str]  # contenders
    seconds: float
    quick: bool
    plot: str | None
    mpi: bool
    address: str
    folder: str


@dataclass(frozen=True)
class Timing:
    seconds: float
    variant: str = ""

    def per(self, count: int) -> "Timing":
        return Timing(self.seconds / count, self.variant)


class Pair:
    """One process's view of the pair. Both run the same code, and keep in step over gloo."""

    def __init__(self, rank: int, options: Options) -> None:
        self.rank, self.other, self.first = rank, 1 - rank, rank == 0
        self.options = options
        self._numbers = itertools.count()

    def sized(self, full: T, quick: T) -> T:
        return quick if self.options.quick else full

    def wants(self, contender: str) -> bool:
        return contender not in self.options.skipped

    def fresh_name(self) -> str:
        """The same in both processes."""
        return f"name{next(self._numbers)}"

    def meet(self) -> None:
        dist.barrier()

    def share(self, value: T) -> list[T]:
        """Each process's value, by rank."""
        values = [value] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def join(self, group: str, transport: str = "auto", encrypt: bool | None = None) -> tl.GroupClient:
        return tl.GroupClient(self.options.address, group=group, transport=transport, encrypt=encrypt)

    @contextlib.contextmanager
    def client(self, transport: str = "auto", encrypt: bool | None = None) -> Iterator[tl.GroupClient]:
        """A new client with default settings, in a group with the other process's."""
        with self.join(self.fresh_name(), transport, encrypt) as client:
            yield client
            self.meet()

    def race(
        self, steps: Mapping[str, Step], check: Callable[[Any], bool], around: Mapping[str, Setup] | None = None
    ) -> dict[str, Timing]:
        """The median time of each contender's step. They take short turns, in an order shuffled every round.

        Steps named "gloo/reused" and "gloo/fresh" are variants of one contender, which gets the best of them.
        `check` is given the result of each turn's last step, outside the timing. `around` holds what some
        steps need running during their own turns, and only then.
        """

        def turn(name: str, length: int) -> list[float]:
            with (around or {}).get(name, contextlib.nullcontext)():
                times, result = self._time(steps[name], length)
                if not check(result):
                    raise AssertionError(f"{name} delivered a wrong value")
            return times

        names = [name for name in steps if self.wants(name.partition("/")[0])]
        estimates = self.share({name: min(turn(name, self.sized(_WARM_UP_STEPS, 1))) for name in names})[0]
        uncounted = 0 if min(estimates.values(), default=0) > _LONG_STEP_SECONDS else self.sized(_UNCOUNTED_STEPS, 0)
        samples: dict[str, list[float]] = {name: [] for name in names}
        deadline = perf_counter() + self.options.seconds
        for number in range(self.sized(_MOST_ROUNDS, 1)):
            if number >= _LEAST_ROUNDS and self.share(perf_counter() > deadline)[0]:
                break
            for name in random.Random(number).sample(names, len(names)):
                counted = self.sized(max(2, int(_TURN_SECONDS / estimates[name])), 1)
                samples[name] += turn(name, uncounted + counted)[uncounted:]
        best: dict[str, Timing] = {}
        for seconds, name in sorted((statistics.median(times), name) for name, times in samples.items()):
            contender, _, variant = name.partition("/")
            best.setdefault(contender, Timing(seconds, variant))
        return best

    def _time(self, step: Step, count: int) -> tuple[list[float], Any]:
        self.meet()
        times = []
        for _ in range(count):
            result = None  # so that its memory is free for the next step, as in a loop that is done with it
            began = perf_counter()
            result = step()
            times.append(perf_counter() - began)
        self.meet()  # what follows must not take the core from a step that is still being timed
        return times, result


def payload(size: int, seed: int = 0) -> torch.Tensor:
    """That many bytes of float32, the same in both processes."""
    return torch.rand(size // 4, generator=torch.Generator().manual_seed(seed))


def all_equal(got: Any, expected: Any) -> bool:
    return len(got) == len(expected) and all(map(torch.equal, got, expected))
