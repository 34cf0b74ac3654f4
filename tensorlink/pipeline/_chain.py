"""A stage's links to the stages on either side.

All traffic between two neighbours takes one key in each direction, in program order. So a stage that waits
is always listening where news of a failure will come, and calls that do not match are noticed at once.
"""

import contextlib
from collections.abc import Callable, Iterator
from time import monotonic, sleep
from typing import Any

from .. import GroupClient, LinkTimeout, PeerLost
from ._neighbour import Deaths, Failure, Neighbour, NeighbourFailed

_ECHO_SECONDS = 1.0
_LOOKUP_SECONDS = 0.05  # for a notice that is the first message on its key to find the receiver


class Chain:
    def __init__(self, client: GroupClient, name: str, index: int, length: int) -> None:
        self._deaths = deaths = Deaths(client, ask=length > 1)
        self.before = Neighbour(client, name, index, index - 1, deaths) if index > 0 else None
        self.after = Neighbour(client, name, index, index + 1, deaths) if index < length - 1 else None
        self._neighbours = [each for each in (self.before, self.after) if each]
        self._label = f"stage {index} of {name!r} on {client.name!r}"
        self._own_name = client.name
        self._failure: Failure | None = None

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
        except NeighbourFailed as news:
            failure: Failure = news.args[0]
            self._stop(failure, _ECHO_SECONDS)
            raise PeerLost(failure.text, failure.peer) from None
        except BaseException as error:
            if isinstance(error, LinkTimeout) and self._deaths.earlier:
                error.add_note(f"Before this stage was made, these members had died: {self._deaths.earlier}")
            culprit = error.peer if isinstance(error, PeerLost) else self._own_name
            text = f"{self._label} failed with {type(error).__name__}: {error}".removesuffix(": ")
            may_linger = isinstance(error, Exception) and not isinstance(error, LinkTimeout)
            self._stop(Failure(text, culprit), _ECHO_SECONDS if may_linger else 0)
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

    def _stop(self, failure: Failure, seconds: float) -> None:
        self._failure = failure
        for neighbour in self._neighbours:
            neighbour.announce(failure)
        deadline = monotonic() + seconds
        for neighbour in self._neighbours:
            neighbour.await_echo(deadline)
        sleep(_LOOKUP_SECONDS)
        for neighbour in self._neighbours:
            neighbour.withdraw_notice()
