"""What the handles of `isend` and `irecv` share, and waiting for any of several."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from .._base.errors import LinkTimeout, TensorlinkError
from .._base.keys import RECENT_KEYS
from .._core.core import Core
from .._core.operation import Operation
from .._runtime.member import Member
from .._torch import outside_graphs

T = TypeVar("T")
H = TypeVar("H", bound="Handle[Any]")

_turns = itertools.count()
_turns_of_keys: WeakKeyDictionary[Member, OrderedDict[object, int]] = WeakKeyDictionary()


class Handle(ABC, Generic[T]):
    _awaits: dict[object, Generator[Any, None, T]] = {}  # noqa: RUF012  # by task, and replaced to add one

    def __init__(self, member: Member, key: str, operation: Operation, timeout: float) -> None:
        self._member = member
        self._hold = member.hold()  # until the call is over
        self._key = key
        self._operation = operation
        self._timeout = timeout
        self._turn = next(_turns)

    @abstractmethod
    def wait(self, timeout: float | None = None) -> T: ...

    @abstractmethod
    def cancel(self) -> bool: ...

    @outside_graphs
    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return self._operation.done or self._member.call(self._poll)

    def __await__(self) -> Generator[Any, None, T]:
        """As `wait()`, without blocking the event loop. If it times out or is cancelled, so is the call."""
        return self._wait_async().__await__()

    # These three make it a coroutine to asyncio, which then tells it of a task that is cancelled before its start.

    def send(self, value: None) -> Any:
        """For asyncio, which resumes an `await` with it. It sends no message."""
        return self._resume(lambda steps: steps.send(value))

    def throw(self, *error: Any) -> Any:
        """For asyncio, which cancels an `await` with it."""
        if asyncio.current_task() not in self._awaits:
            self.cancel()
        return self._resume(lambda steps: steps.throw(*error))

    def close(self) -> None:
        """For asyncio, if it could not make a task. It does nothing, as that task has not awaited the handle."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self._key!r}, {'done' if self._operation.done else 'pending'}>"

    def _resume(self, resume: Callable[[Generator[Any, None, T]], Any]) -> Any:
        task = asyncio.current_task()
        steps = self._awaits.pop(task, None) or self.__await__()
        awaited = resume(steps)
        self._awaits = {**self._awaits, task: steps}
        return awaited

    def _poll(self) -> bool:
        if self._member.is_running:
            _take_news(self._member, [self._operation])
        return self._operation.done or not self._member.is_running

    def _sleep(self, timeout: float) -> None:
        """Under the lock, until the operation is done."""
        try:
            while not self._operation.done:
                self._member.wait([self._operation], timeout)
        except LinkTimeout as error:
            raise self._still_pending(error) from None

    async def _wait_async(self) -> T:
        """Whoever awaits a call seldom keeps its handle, and so could never take it back."""
        try:
            while not self._operation.done:
                await self._member.wait_async(self._operation, self._timeout)
            return self.wait()
        except TensorlinkError:
            if self._withdraw():
                raise
        except GeneratorExit:  # the collector may be closing it, in the middle of any call
            raise
        except BaseException:
            self.cancel()
            raise
        return self.wait()

    def _withdraw(self) -> bool:
        """Cancel the call after an error. False if it has succeeded just too late for that."""
        self.cancel()
        return True

    def _still_pending(self, error: LinkTimeout) -> LinkTimeout:
        return error


class DerivedHandle(Handle[T]):
    """Stands for another handle, from whose result a subclass's `wait` makes its own."""

    def __init__(self, source: Handle[Any]) -> None:
        super().__init__(source._member, source._key, source._operation, source._timeout)
        self._source = source

    def cancel(self) -> bool:
        """Take the call back. True only if it has had no effect."""
        return self._source.cancel()


@outside_graphs
def wait_any(handles: Iterable[H], timeout: float | None = None) -> H:
    """Sleep until one of the handles' `wait()` would not block, and return that handle. It consumes nothing.

    The handles must belong to one client, whose `timeout` is the default. Those that are done take turns.
    """
    if isinstance(handles, Handle):
        raise TypeError("wait_any() takes a list of handles, not a single one")
    candidates = list(handles)
    for each in candidates:
        if not isinstance(each, Handle):
            raise TypeError(
                f"wait_any() takes the handles of isend(), irecv() and icall(), not a {type(each).__name__}"
            )
    if not candidates:
        raise ValueError("wait_any() needs at least one handle")
    member = candidates[0]._member
    if any(each._member is not member for each in candidates):
        raise ValueError("wait_any() takes handles of one client, but these belong to several")
    return member.call(_choose, member, candidates, member.settings.limit(timeout))


def _choose(member: Member, handles: list[H], timeout: float) -> H:
    operations = list({each._operation: None for each in handles})
    if member.is_running:
        _take_news(member, operations)
    while not (done := [each for each in handles if each._operation.done]):
        member.wait(operations, timeout)
    return _next_in_turn(_turns_of_keys.setdefault(member, OrderedDict()), handles, done)


def _next_in_turn(turns: OrderedDict[object, int], handles: list[H], done: list[H]) -> H:
    """A key keeps its turn beyond its handles, so that a program which makes new ones each round starves none."""
    lines = {each: (type(each), each._key) for each in handles}
    for each, line in lines.items():
        turns.setdefault(line, each._turn)
        turns.move_to_end(line)
    while len(turns) > max(RECENT_KEYS, len(handles)):
        turns.popitem(last=False)
    chosen = min(done, key=lambda each: (turns[lines[each]], each._turn))
    chosen._turn = turns[lines[chosen]] = next(_turns)
    return chosen


def _take_news(member: Member, operations: list[Operation]) -> None:
    """The news may be that the client has ended, which is for a wait to raise."""
    try:
        member.poll()
    except TensorlinkError:
        if member.is_running:
            raise
    else:
        member.step(Core.watch, *operations)
