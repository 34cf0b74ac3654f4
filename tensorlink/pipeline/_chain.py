"""A stage's links to the stages on either side.

All traffic between two neighbours takes one key in each direction, in program order. So a stage that waits
is always listening where news of a failure will come, and calls that do not match are noticed at once.

On a key with no sender yet, the client reports the death of any member. So neighbours greet each other in their
first call, every message names its sender, and a death counts only if it is, or may be, the neighbour's.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any, NamedTuple

from .. import GroupClient, LinkTimeout, MismatchError, PeerLost, TensorlinkError

_FAILURE = "failure"
_GREETING = "greeting"
_GREETING_SECONDS = 1.0
_ECHO_SECONDS = 1.0
_LOOKUP_SECONDS = 0.05  # for a notice that is the first message on its key to find the receiver


class _Failure(NamedTuple):
    text: str
    peer: str


class _NeighbourFailed(Exception):
    """Carries a `_Failure` up to `Chain.call`. Unlike a `PeerLost`, it cannot be the module's own."""


class Neighbour:
    def __init__(self, client: GroupClient, name: str, own_index: int, index: int, deaths: list[PeerLost]) -> None:
        self._client = client
        self._label = f"stage {index} of {name!r}"
        self._outward = f"{name}/{own_index}->{index}"
        self._inward = f"{name}/{index}->{own_index}"
        self._read_ahead: deque[tuple[str, Any]] = deque()
        self._stopped = False  # it has failed or gone
        self._name: str | None = None  # of its client, once it has been heard from
        self._deaths = deaths  # shared with the other neighbour, because the client reports each only once
        self._notices: list[Any] = []

    def greet(self) -> None:
        self._notify(_GREETING, None)

    def send(self, call: str, content: Any) -> None:
        self._read_what_has_come()  # a neighbour that has failed would never make room for this
        while True:
            self._rule_out_its_death()
            try:
                self._client.send(self._outward, (self._client.name, call, content), grad="off")
                return
            except (PeerLost, LinkTimeout) as error:
                self._read_what_has_come()  # its last words say more
                if isinstance(error, LinkTimeout):
                    raise
                self._judge(error)

    def recv(self, call: str) -> Any:
        while not self._read_ahead:
            self._rule_out_its_death()
            if not self._read_ahead:
                self._read(lambda: self._client.recv(self._inward))
        its_call, content = self._read_ahead.popleft()
        if its_call != call:
            raise MismatchError(
                f"{self._label} is in {its_call}() while this one is in {call}(). "
                "All stages must make the same calls in the same order"
            )
        return content

    def announce(self, failure: _Failure) -> None:
        self._notify(_FAILURE, tuple(failure))

    def await_echo(self, deadline: float) -> None:
        """Discard what it sends until it stops too, so that it is not left blocked in a send."""
        with contextlib.suppress(TensorlinkError, _NeighbourFailed):
            while not self._stopped:
                self._read_by(deadline)
        self._read_ahead.clear()

    def withdraw_notices(self) -> None:
        """If a neighbour that has stopped has not got them by now, it may have left, and `close()` would wait."""
        if self._stopped:
            for notice in self._notices:
                notice.cancel()

    def _notify(self, call: str, content: Any) -> None:
        with contextlib.suppress(TensorlinkError):
            self._notices.append(self._client.isend(self._outward, (self._client.name, call, content), grad="off"))

    def _judge(self, loss: PeerLost) -> None:
        if loss.peer == self._name:
            self._stopped = True
            raise loss
        self._deaths.append(loss)

    def _rule_out_its_death(self) -> None:
        """After a death, a neighbour that has never been heard from has a moment to show that it is alive."""
        deadline = monotonic() + _GREETING_SECONDS
        try:
            while self._name is None and self._deaths:
                self._read_by(deadline)
        except LinkTimeout:
            self._stopped = True
            raise self._deaths[0] from None

    def _read_by(self, deadline: float) -> None:
        self._read(lambda: self._client.recv(self._inward, timeout=max(deadline - monotonic(), 0)))

    def _read_what_has_come(self) -> None:
        while (handle := self._client.irecv(self._inward)).done():
            self._read(handle.wait)
        handle.cancel()

    def _read(self, receive: Callable[[], Any]) -> None:
        try:
            self._name, call, content = receive()
        except PeerLost as loss:
            self._judge(loss)
            return
        if call == _FAILURE:
            self._stopped = True
            raise _NeighbourFailed(_Failure(*content))
        if call != _GREETING:
            self._read_ahead.append((call, content))


class Chain:
    def __init__(self, client: GroupClient, name: str, index: int, length: int) -> None:
        deaths: list[PeerLost] = []
        self.before = Neighbour(client, name, index, index - 1, deaths) if index > 0 else None
        self.after = Neighbour(client, name, index, index + 1, deaths) if index < length - 1 else None
        self._neighbours = [each for each in (self.before, self.after) if each]
        self._ungreeted = list(self._neighbours)
        self._died_earlier = _drain_deaths(client, f"{name}/nobody->{index}") if self._neighbours else []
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
            while self._ungreeted:
                self._ungreeted.pop().greet()
            yield
        except _NeighbourFailed as news:
            failure: _Failure = news.args[0]
            self._stop(failure, _ECHO_SECONDS)
            raise PeerLost(failure.text, failure.peer) from None
        except BaseException as error:
            if isinstance(error, LinkTimeout) and self._died_earlier:
                error.add_note(f"Before this stage was made, these members had died: {self._died_earlier}")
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
        for neighbour in self._neighbours:
            neighbour.announce(failure)
        deadline = monotonic() + seconds
        for neighbour in self._neighbours:
            neighbour.await_echo(deadline)
        sleep(_LOOKUP_SECONDS)
        for neighbour in self._neighbours:
            neighbour.withdraw_notices()


def _drain_deaths(client: GroupClient, silent_key: str) -> list[str]:
    """The names of those whose deaths the client had yet to report. It will not report them again."""
    names = []
    with contextlib.suppress(TensorlinkError):  # normally the timeout; the first call will meet any other again
        while True:
            try:
                client.recv(silent_key, timeout=0)
            except PeerLost as loss:
                names.append(loss.peer)
    return names
