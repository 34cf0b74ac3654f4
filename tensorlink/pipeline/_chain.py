"""A stage's links to the stages on either side.

All traffic between two neighbours takes one key in each direction, in program order. So a stage that waits
is always listening where news of a failure will come, and calls that do not match are noticed at once.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any, NamedTuple

from .. import GroupClient, LinkTimeout, MismatchError, PeerLost, TensorlinkError

_FAILURE = "failure"
_ECHO_SECONDS = 1.0
_LOOKUP_SECONDS = 0.05  # for a notice that is the first message on its key to find the receiver


class _Failure(NamedTuple):
    text: str
    peer: str


class _NeighbourFailed(Exception):
    """Carries a `_Failure` up to `Chain.call`. Unlike a `PeerLost`, it cannot be the module's own."""


class Neighbour:
    def __init__(self, client: GroupClient, name: str, own_index: int, index: int) -> None:
        self._client = client
        self._label = f"stage {index} of {name!r}"
        self._outward = f"{name}/{own_index}->{index}"
        self._inward = f"{name}/{index}->{own_index}"
        self._read_ahead: deque[tuple[str, Any]] = deque()
        self._stopped = False  # it has failed or gone
        self._notice: Any = None

    def send(self, call: str, content: Any) -> None:
        self._read_what_has_come()  # a neighbour that has failed would never make room for this
        try:
            self._client.send(self._outward, (call, content), grad="off")
        except (PeerLost, LinkTimeout):
            self._read_what_has_come()  # its last words say more
            raise

    def recv(self, call: str) -> Any:
        its_call, content = self._read_ahead.popleft() if self._read_ahead else self._read(self._next_message)
        if its_call != call:
            raise MismatchError(
                f"{self._label} is in {its_call}() while this one is in {call}(). "
                "All stages must make the same calls in the same order"
            )
        return content

    def announce(self, failure: _Failure) -> None:
        with contextlib.suppress(TensorlinkError):
            self._notice = self._client.isend(self._outward, (_FAILURE, tuple(failure)), grad="off")

    def await_echo(self, deadline: float) -> None:
        """Discard what it sends until it stops too, so that it is not left blocked in a send."""
        with contextlib.suppress(TensorlinkError, _NeighbourFailed):
            while not self._stopped:
                self._read(lambda: self._next_message(max(deadline - monotonic(), 0)))
        self._read_ahead.clear()

    def withdraw_notice(self) -> None:
        """If a neighbour that has stopped has not got it by now, it may have left, and `close()` would wait for it."""
        if self._stopped and self._notice is not None:
            self._notice.cancel()

    def _next_message(self, timeout: float | None = None) -> Any:
        return self._client.recv(self._inward, timeout=timeout)

    def _read_what_has_come(self) -> None:
        while (handle := self._client.irecv(self._inward)).done():
            self._read_ahead.append(self._read(handle.wait))
        handle.cancel()

    def _read(self, receive: Callable[[], Any]) -> tuple[str, Any]:
        try:
            call, content = receive()
        except PeerLost:
            self._stopped = True
            raise
        if call == _FAILURE:
            self._stopped = True
            raise _NeighbourFailed(_Failure(*content))
        return call, content


class Chain:
    def __init__(self, client: GroupClient, name: str, index: int, length: int) -> None:
        self.before = Neighbour(client, name, index, index - 1) if index > 0 else None
        self.after = Neighbour(client, name, index, index + 1) if index < length - 1 else None
        self._label = f"stage {index} of {name!r} on {client.name!r}"
        self._own_name = client.name
        self._failure: _Failure | None = None

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Encloses a call that all stages make. An exception in it stops them all."""
        if self._failure is not None:
            raise PeerLost(
                f"the pipeline has stopped, because {self._failure.text}. To go on, make new stages under a new name",
                self._failure.peer,
            )
        try:
            yield
        except _NeighbourFailed as news:
            failure: _Failure = news.args[0]
            self._stop(failure, _ECHO_SECONDS)
            raise PeerLost(failure.text, failure.peer) from None
        except BaseException as error:
            culprit = error.peer if isinstance(error, PeerLost) else self._own_name
            text = f"{self._label} failed with {type(error).__name__}: {error}".removesuffix(": ")
            may_linger = isinstance(error, Exception) and not isinstance(error, LinkTimeout)
            self._stop(_Failure(text, culprit), _ECHO_SECONDS if may_linger else 0)
            raise

    def fold(self, call: str, own: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Combine one value from each stage, first to last, and give every stage the same result."""
        result = combine(self.before.recv(call), own) if self.before else own
        if self.after:
            self.after.send(call, result)
            result = self.after.recv(call)
        if self.before:
            self.before.send(call, result)
        return result

    def confirm(self, call: str, source: Neighbour | None, onward: Neighbour | None) -> None:
        """Pass on word from the stage that finishes last, so that a failure in a call fails that call everywhere."""
        if source:
            source.recv(call)
        if onward:
            onward.send(call, None)

    def _stop(self, failure: _Failure, seconds: float) -> None:
        self._failure = failure
        neighbours = [each for each in (self.before, self.after) if each]
        for neighbour in neighbours:
            neighbour.announce(failure)
        deadline = monotonic() + seconds
        for neighbour in neighbours:
            neighbour.await_echo(deadline)
        sleep(_LOOKUP_SECONDS)
        for neighbour in neighbours:
            neighbour.withdraw_notice()
