"""The way to one other stage: a key in each direction, on which all that the two say comes in program order.

So a stage that waits is listening where bad news will come. That is a failure, a death, or a word of the next roll
call. Each of them ends the round, but only for a call that needs more than had come before it.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from ... import (
    GroupClient,
    LinkTimeout,
    MismatchError,
    PeerLost,
    RecvHandle,
    SendHandle,
    TensorlinkError,
    _make_expendable,
    wait_any,
)

# These stand where a call's message has the name of its call.
_INTRODUCTION, _WORD, _FAILURE = "introduction", "roll call", "failure"
_ARRIVAL = "arrival"  # a lane
_DEAF_SECONDS = 0.1  # how long a stage may send micro-batches without looking for bad news


class Place(NamedTuple):
    stage: int
    replica: int

    def __str__(self) -> str:
        return f"stage {self.stage}" + (f" of replica {self.replica}" if self.replica else "")

    @property
    def in_key(self) -> str:
        return f"{self.stage}.{self.replica}" if self.replica else str(self.stage)


class Failure(NamedTuple):
    """What the other stages hear of a call that has failed."""

    text: str
    peer: str = ""
    clean: bool = False
    gone: str | None = None  # the place, as in a key, if the cause is that its client has gone
    is_mismatch: bool = False  # no stage is to blame, so all raise `MismatchError`
    is_interruption: bool = False  # by Ctrl-C or another signal, and not by anything in the call
    is_skip: bool = False  # it is the refusal of an earlier batch, which only some stages have skipped
    is_misfit: bool = False  # the stages were made with settings that disagree, so it is also for those yet to call

    def error(self) -> TensorlinkError:
        return MismatchError(self.text) if self.is_mismatch else PeerLost(self.text, self.peer, self.clean)


class CallFailed(Exception):
    """Carries a `Failure` up to `Chain.call`. Unlike a `PeerLost`, it cannot be the module's own."""


class Word(NamedTuple):
    """What a stage says in a roll call."""

    client: str
    nonce: str  # random, for one stage and one roll call
    echo: str | None  # the listener's nonce, as far as the speaker knows
    layout: dict[str, Any]
    scope: list[str]
    roster: dict[str, str]  # the nonces of the places that it knows to be present


class Neighbour:
    """Another stage of this replica, or this stage of another.

    Attributes:
        is_in_round: it has taken part in this stage's last roll call, and no call of both has failed here since.
        is_known: it has shown that it is there. Until then the client reports the death of any member on its key.
        word: its last.
        end: the bad news, once that has come.
    """

    def __init__(self, client: GroupClient, name: str, own: Place, place: Place) -> None:
        self.place = place
        self.inward = f"{name}/{place.in_key}->{own.in_key}"
        self.is_in_round = self.is_known = False
        self.word: Word | None = None
        self.end: Failure | None = None
        self._client = client
        self._label = f"{place} of {name!r}"
        self._outward = f"{name}/{own.in_key}->{place.in_key}"
        self._read_ahead: list[tuple[str, str, Any]] = []  # each with its call and its lane
        self._listened_at = -math.inf
        self._reading = threading.Lock()  # one thread may be in `recv` while another sends without blocking
        self._has_said_a_word = False  # until then, its place may be another's
        self._posted: list[SendHandle] = []  # the sends that had to wait for room
        with contextlib.suppress(TensorlinkError):  # the first call will meet it again
            _make_expendable(client, self.inward, self._outward)  # each call confirms itself
            client.irecv(self.inward).cancel()
            self._say(_INTRODUCTION, None)

    def send(
        self, call: str, content: Any, lane: str = "", may_block: bool = True, compress: str | None = None
    ) -> None:
        """Messages keep their order within a lane, and `recv` may take one lane ahead of another."""
        if not lane or monotonic() - self._listened_at > _DEAF_SECONDS:
            self._read_what_has_come()  # it may have failed, or left between two calls
        if self.end is not None:
            raise CallFailed(self.end)
        message = call, lane, content
        try:
            try:
                self._client.send(self._outward, message, grad="off", compress=compress, timeout=0)
                return
            except LinkTimeout:  # there is no room, and nothing has been sent
                self._posted.append(self._client.isend(self._outward, message, grad="off", compress=compress))
        except PeerLost as loss:
            raise self._failed_by(loss) from None
        if may_block:
            self.flush()
        else:
            self._read_what_has_come()
            while self._posted and self._posted[0].done():  # a call may last for days
                self._finish_send()

    def recv(self, call: str, lane: str = "", timeout: float | None = None) -> Any:
        for position in itertools.count():
            while position == len(self._read_ahead):
                if self.end is not None:
                    raise CallFailed(self.end)
                with self._reading:
                    if position == len(self._read_ahead) and self.end is None:
                        self._read(timeout)
            its_call, its_lane, _ = self._read_ahead[position]
            if its_call != call:
                raise MismatchError(
                    f"{self._label} is in {its_call}() while this one is in {call}(). "
                    "All stages must make the same calls in the same order"
                )
            if its_lane == lane:
                return self._read_ahead.pop(position)[2]

    def announce(self, call: str) -> None:
        self.send(call, None, _ARRIVAL, may_block=False)

    def wait_for_arrival(self, call: str) -> None:
        """If it is in another call, it will fail there, and this raises with its reason."""
        while all(lane != _ARRIVAL for _, lane, _ in self._read_ahead):
            if self.end is not None:
                raise CallFailed(self.end)
            self._read()
        self.recv(call, _ARRIVAL)

    def flush(self) -> None:
        """It reads meanwhile, since a neighbour that has failed, or waits for room itself, would never make any."""
        while self._posted:
            while not self._posted[0].done():
                if self.end is not None:
                    raise CallFailed(self.end)
                news = self._client.irecv(self.inward)
                try:
                    wait_any([self._posted[0], news])
                finally:
                    news.cancel()
                self._read_what_has_come()
            self._finish_send()

    def leave_round(self, failure: Failure | None = None) -> None:
        """Drop all that is left of it. The neighbour hears of the failure at once, or else of the next roll call."""
        self.is_in_round, self.end = False, None
        self._read_ahead.clear()
        self._posted.clear()
        if failure is not None and self._has_said_a_word:
            self.is_known &= failure.gone != self.place.in_key  # a death is raised once
            with contextlib.suppress(TensorlinkError):
                self._client.discard(self._outward)
                self._say(_FAILURE, tuple(failure))

    def say(self, word: Word) -> None:
        self._has_said_a_word = True
        self._say(_WORD, tuple(word))

    def hear(self) -> Word | Failure | PeerLost | None:
        """In a roll call: its next word or failure, or a death on its key. None if nothing more has come."""
        while True:
            try:
                call, lane, content = self._client.recv(self.inward, timeout=0)
            except LinkTimeout:
                return None
            except PeerLost as loss:
                if loss.messages:  # the program's own jobs
                    raise
                return loss
            if call == _WORD:
                self._read_ahead.clear()  # that was of an earlier round
                return Word(*content)
            if call == _FAILURE:
                return Failure(*content)
            if call == _INTRODUCTION:
                self.is_known = True
            else:
                self._read_ahead.append((call, lane, content))

    def gone(self, loss: PeerLost) -> Failure:
        self.is_known, self.word = False, None
        return Failure(f"{self._label} has gone: {loss}", loss.peer, loss.clean, self.place.in_key)

    def _say(self, kind: str, content: Any) -> None:
        """It never waits. What was lost with an earlier holder of that place is of no interest."""
        while True:
            with contextlib.suppress(PeerLost):
                self._client.isend(self._outward, (kind, "", content))
                return

    def _finish_send(self) -> None:
        try:
            self._posted.pop(0).wait()
        except PeerLost as loss:
            raise self._failed_by(loss) from None

    def _failed_by(self, loss: PeerLost) -> BaseException:
        """For the error of a send."""
        self._read_what_has_come()  # its last words say more
        if self.end is None and self.word is not None and loss.peer != self.word.client:
            return loss
        return CallFailed(self.end or self.gone(loss))

    def _read_what_has_come(self) -> None:
        if not self._reading.acquire(blocking=False):
            return
        try:
            while self.end is None:
                handle = self._client.irecv(self.inward)
                if not handle.done():
                    handle.cancel()
                    break
                self._read(handle=handle)
        finally:
            self._reading.release()
        self._listened_at = monotonic()

    def _read(self, timeout: float | None = None, handle: RecvHandle | None = None) -> None:
        try:
            call, lane, content = handle.wait() if handle else self._client.recv(self.inward, timeout=timeout)
        except PeerLost as loss:
            if loss.messages:
                raise
            self.end = self.gone(loss)
            return
        if call == _FAILURE:
            self.end = Failure(*content)
        elif call == _WORD:
            self.word = Word(*content)
            cause = "it has been replaced or made anew, or is in load()"
            self.end = Failure(f"{self._label} on {self.word.client!r} has started over: {cause}", self.word.client)
        elif call != _INTRODUCTION:
            self._read_ahead.append((call, lane, content))


def fold(call: str, before: Neighbour | None, after: Neighbour | None, own: Any, combine: Callable[..., Any]) -> Any:
    result = combine(before.recv(call), own) if before else own
    if after:
        after.send(call, result)
        result = after.recv(call)
    if before:
        before.send(call, result)
    return result
