"""A stage's links to the stages on either side.

All traffic between two neighbours takes one key in each direction, in program order. So a stage that waits
is always listening where news of a failure will come, and calls that do not match are noticed at once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any

from ... import GroupClient, LinkTimeout, MismatchError, PeerLost, _job_scope
from .._schedules import Position
from .gpus import Gpus
from .neighbour import Deaths, FailureNotice, Neighbour, NeighbourFailed, fold

_ECHO_SECONDS = 1.0
_LOOKUP_SECONDS = 0.05  # for a notice that is the first message on its key to find the receiver
_ONLY_ITS_JOB = (
    "A pipeline without name= meets only the stages of its own launched job. If they are in several jobs, or were "
    "given different values of MASTER_ADDR, pass each of them the same name="
)


class Chain:
    """`before` and `after` end at the first stage and the last. `upstream` and `downstream` follow the model."""

    def __init__(self, client: GroupClient, name: str, position: Position, gpus: Gpus) -> None:
        index, length = position.stage, position.num_stages
        self.index = index
        self.gpus = gpus
        self.is_ring = position.chunks > 1  # a later chunk of the first stage follows one of the last
        sides = [each % length for each in (index - 1, index + 1) if self.is_ring or 0 <= each < length]
        self._deaths = Deaths(client, ask=length > 1)
        with gpus.selected():
            links = {side: Neighbour(client, name, index, side, self._deaths) for side in dict.fromkeys(sides)}
        self._links, self._length = links, length
        self.before = links[index - 1] if index > 0 else None
        self.after = links[index + 1] if index < length - 1 else None
        self._label = f"stage {index} of {name!r} on {client.name!r}"
        self._is_kept_to_job = (scope := _job_scope(client)) is not None and name.endswith(scope)
        self._is_closed = False
        self._own_name = client.name
        self._failure: FailureNotice | None = None

    @functools.cached_property
    def upstream(self) -> Neighbour:
        return self._links[(self.index - 1) % self._length]

    @functools.cached_property
    def downstream(self) -> Neighbour:
        return self._links[(self.index + 1) % self._length]

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Encloses a call that all stages make. An exception in it stops them all."""
        if self._failure is not None:
            raise PeerLost(
                f"the pipeline has stopped, because {self._failure.text}. To go on, make new stages under a new name",
                self._failure.peer,
            )
        try:
            with self.gpus.selected():
                self.gpus.finish_collectives("the start of a call")  # the program may have its own between calls
                yield
                self.gpus.settle("the end of a call")
            for neighbour in self._links.values():
                neighbour.flush()
        except NeighbourFailed as news:
            failure: FailureNotice = news.args[0]
            self._stop(failure, _ECHO_SECONDS)
            raise PeerLost(failure.text, failure.peer) from None
        except BaseException as error:
            if isinstance(error, LinkTimeout) and self._deaths.earlier:
                error.add_note(f"Before this stage was made, these members had died: {self._deaths.earlier}")
            if isinstance(error, LinkTimeout) and self._is_kept_to_job and not self._has_met_all():
                error.add_note(_ONLY_ITS_JOB)
            culprit = error.peer if isinstance(error, PeerLost) else self._own_name
            text = f"{self._label} failed with {type(error).__name__}: {error}".removesuffix(": ")
            may_linger = isinstance(error, Exception) and not isinstance(error, LinkTimeout)
            self._stop(FailureNotice(text, culprit), _ECHO_SECONDS if may_linger else 0)
            raise

    def close_ring(self, call: str) -> None:
        """Before the ring's first use, wait until all have agreed to it. A last stage without one would not tell."""
        if self.is_ring and not self._is_closed:
            self.confirm(call, self.after, self.before)
            self._is_closed = True

    def fold(self, call: str, own: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine one value from each stage, first to last, and give every stage the same result."""
        return fold(call, self.before, self.after, own, combine)

    def gather(self, call: str, own: Any) -> list[Any]:
        """Every stage's value, on every stage. None returns before all have called."""
        values: list[Any] = self.fold(call, [own], list.__add__)
        return values

    def broadcast(self, call: str, value: Any, source: int) -> Any:
        """Word goes down the chain and back, so that a failure reaches all. The value crosses each link once."""
        if self.before:
            its_source, passed = self.before.recv(call)
            if its_source != source:
                raise MismatchError(f"the source of {call}() is {source} here but {its_source} on the first stage")
            value = passed if source < self.index else value
        if self.after:
            self.after.send(call, (source, value if source <= self.index else None))
            passed = self.after.recv(call)
            value = passed if source > self.index else value
        if self.before:
            self.before.send(call, value if source >= self.index else None)
        return value

    def confirm(self, call: str, source: Neighbour | None, onward: Neighbour | None) -> None:
        """Pass on word from the stage that finishes last, so that a failure in a call fails that call everywhere."""
        if source:
            source.recv(call)
        if onward:
            onward.send(call, None)

    def _has_met_all(self) -> bool:
        return all(neighbour.has_spoken for neighbour in self._links.values())

    def _stop(self, failure: FailureNotice, seconds: float) -> None:
        """Tell the neighbours, which tell theirs. All are told before any is waited for, or a ring would stall."""
        self._failure, neighbours = failure, self._links.values()
        for neighbour in neighbours:
            neighbour.announce(failure)
        deadline = monotonic() + seconds
        for neighbour in neighbours:
            neighbour.await_echo(deadline)
        sleep(_LOOKUP_SECONDS)
        for neighbour in neighbours:
            neighbour.withdraw_notice()
