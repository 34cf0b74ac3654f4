"""The link to one other stage, and whether a death was that stage's.

On a key with no sender yet, the client reports the death of any member. So a death counts only if it is, or may be,
the neighbour's. Its first message says who the neighbour is. Before that, the server does, but only after a death.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from ... import GroupClient, LinkTimeout, MismatchError, PeerLost, RecvHandle, SendHandle, TensorlinkError
from .._tensors.trees import copy_of

_FAILURE = "failure"
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.04
_DEAF_SECONDS = 0.1  # how long a stage may send micro-batches without looking for news of a failure


class FailureNotice(NamedTuple):
    text: str
    peer: str


class NeighbourFailed(Exception):
    """Carries a `FailureNotice` up to `Chain.call`. Unlike a `PeerLost`, it cannot be the module's own."""


class Deaths:
    """Shared by a stage's neighbours, because the client reports each death only once."""

    def __init__(self, client: GroupClient, ask: bool) -> None:
        self.earlier = [each["name"] for each in _ask_server(client, "lost")] if ask else []
        self.since: list[PeerLost] = []
        self._unreported = set(self.earlier)

    def add(self, loss: PeerLost) -> None:
        if loss.peer in self._unreported:
            self._unreported.remove(loss.peer)
        else:
            self.since.append(loss)


class Neighbour:
    def __init__(self, client: GroupClient, name: str, own_index: int, index: int, deaths: Deaths) -> None:
        self._client = client
        self._label = f"stage {index} of {name!r}"
        self._outward = f"{name}/{own_index}->{index}"
        self._inward = f"{name}/{index}->{own_index}"
        self._read_ahead: list[tuple[str, str, Any]] = []  # each with its call and its lane
        self._stopped = False  # it has failed or gone
        self._name: str | None = None  # of its client
        self.has_spoken = False  # from then on, the client tells its loss from that of others
        self._deaths = deaths
        self._listened_at = -math.inf
        self._notice: SendHandle | None = None
        self._posted: list[SendHandle] = []  # the sends that had to wait for room
        with contextlib.suppress(TensorlinkError):  # the first call will meet it again
            client.irecv(self._inward).cancel()  # claims the key, so that the server can say who this stage is

    def send(
        self, call: str, content: Any, lane: str = "", may_block: bool = True, compress: str | None = None
    ) -> None:
        """Messages keep their order within a lane, and `recv` may take one lane ahead of another."""
        if not lane or monotonic() - self._listened_at > _DEAF_SECONDS:
            self._read_what_has_come()  # it may have failed, or left between two calls
        while True:
            if self._deaths.since:
                self._rule_out_its_death()
            try:
                self._post((call, lane, content), may_block, compress)
                return
            except (PeerLost, LinkTimeout) as error:
                self._read_what_has_come()  # its last words say more
                if isinstance(error, LinkTimeout):
                    raise
                self._judge(error)

    def recv(self, call: str, lane: str = "") -> Any:
        for position in itertools.count():
            while position == len(self._read_ahead):
                if self._deaths.since:
                    self._rule_out_its_death()
                if position == len(self._read_ahead):
                    self._read()
            its_call, its_lane, _ = self._read_ahead[position]
            if its_call != call:
                raise MismatchError(
                    f"{self._label} is in {its_call}() while this one is in {call}(). "
                    "All stages must make the same calls in the same order"
                )
            if its_lane == lane:
                return self._read_ahead.pop(position)[2]

    def flush(self) -> None:
        while self._posted:
            self._posted.pop(0).wait()

    def announce(self, failure: FailureNotice) -> None:
        with contextlib.suppress(TensorlinkError):
            while self._posted:
                self._posted.pop().cancel()
            self._notice = self._client.isend(self._outward, (_FAILURE, "", tuple(failure)), grad="off")

    def await_echo(self, deadline: float) -> None:
        """Discard what it sends until it stops too, so that it is not left blocked in a send."""
        with contextlib.suppress(TensorlinkError, NeighbourFailed):
            while not self._stopped:
                self._read(max(deadline - monotonic(), 0))
        self._read_ahead.clear()

    def withdraw_notice(self) -> None:
        """If a neighbour that has stopped has not got it by now, it may have left, and `close()` would wait."""
        if self._stopped and self._notice:
            self._notice.cancel()

    def _post(self, message: Any, may_block: bool, compress: str | None) -> None:
        try:
            self._client.send(self._outward, message, grad="off", compress=compress, timeout=0)
            return
        except LinkTimeout:
            pass  # there is no room, and nothing has been sent
        self._read_what_has_come()  # it would never make room if it has failed, or waits for room itself
        if may_block:
            self._client.send(self._outward, message, grad="off", compress=compress)
        else:  # a copy, since the module may reuse its memory
            copy = copy_of(message, into_objects=True)
            self._posted.append(self._client.isend(self._outward, copy, grad="off", compress=compress))

    def _judge(self, loss: PeerLost) -> None:
        if loss.peer == self._name:
            self._stopped = True
            raise loss
        self._deaths.add(loss)

    def _rule_out_its_death(self) -> None:
        """After a death, a neighbour that has not spoken yet has a moment to show that it is alive."""
        if self.has_spoken:
            return
        deadline = monotonic() + _GRACE_SECONDS
        while self._name is None and monotonic() < deadline:
            self._name = self._look_up()
            with contextlib.suppress(LinkTimeout):
                self._read(0 if self._name else _POLL_SECONDS)
        for loss in self._deaths.since:
            if not self.has_spoken and self._name in (None, loss.peer):
                self._stopped = True
                raise loss

    def _look_up(self) -> str | None:
        keys = _ask_server(self._client, "keys")
        return next((each["receiver"] for each in keys if each["key"] == self._outward), None)

    def _read_what_has_come(self) -> None:
        while (handle := self._client.irecv(self._inward)).done():
            self._read(handle=handle)
        handle.cancel()
        self._listened_at = monotonic()

    def _read(self, timeout: float | None = None, handle: RecvHandle | None = None) -> None:
        try:
            if handle is None and self.has_spoken:
                call, lane, content = self._client.recv(self._inward, timeout=timeout)
            else:
                call, lane, content = self._take(handle or self._client.irecv(self._inward), timeout)
        except PeerLost as loss:
            self._judge(loss)
            return
        if call == _FAILURE:
            self._stopped = True
            raise NeighbourFailed(FailureNotice(*content))
        self._read_ahead.append((call, lane, content))

    def _take(self, handle: RecvHandle, timeout: float | None) -> Any:
        """A handle costs more than a `recv`, but only it tells who the sender is."""
        try:
            message = handle.wait(timeout)
        finally:
            handle.cancel()
        self._name, self.has_spoken = handle.sender, True
        return message


def fold(call: str, before: Neighbour | None, after: Neighbour | None, own: Any, combine: Callable[..., Any]) -> Any:
    result = combine(before.recv(call), own) if before else own
    if after:
        after.send(call, result)
        result = after.recv(call)
    if before:
        before.send(call, result)
    return result


def _ask_server(client: GroupClient, topic: str) -> list[dict[str, Any]]:
    """Nothing if the server is away, which must not stop stages that have found each other."""
    try:
        groups = client.status(timeout=_GRACE_SECONDS)["groups"]
    except TensorlinkError:
        return []
    return [entry for group in groups if group["name"] == client.group for entry in group[topic]]
