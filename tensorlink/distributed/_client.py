"""A rank's client in one process group: its long waits, and what it does when another rank fails.

Waits go in short slices, between which a rank looks for news of the others. Meanwhile the server shows which call it is
in, and that is how any rank can tell who has not arrived.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Sequence
from time import monotonic, sleep
from typing import Any, NamedTuple, TypeVar

from .._base.errors import AuthError, LinkTimeout, PeerLost, TensorlinkError, describe_failure, log
from .._client import GroupClient
from .._core.core import Core
from .._core.operation import Blocked
from .._runtime import exit as at_exit
from .._runtime.waits import WARN_AFTER
from ._errors import GroupFailure, RankFailed, RankLost, RankTimeout, name_of, ranks_that_have
from ._rendezvous import StoreRendezvous

T = TypeVar("T")

PENDING_BYTES = 64 << 20
SLICE = 0.04  # short enough to count as a poll, which asks the server nothing
_EXPLAINED_SLICE = 0.05
_ROLL_CALL_INTERVAL = 0.25
_STATUS_SECONDS = 1.0
_RANKS_EXPLAINED = 3
_LONGEST_CALL = 500


class LongWait(NamedTuple):
    call: str
    peers: Collection[int]  # any of them can end it
    timeout: float
    is_collective: bool = False


class RankClient(GroupClient):
    """Its calls wait for one slice, unless they are given a timeout. Peers count within the group."""

    failure: GroupFailure | None = None
    on_failure: Callable[[], object] = object

    def __init__(
        self, rendezvous: StoreRendezvous, group: str, ranks: Sequence[int], rank: int, timeout: float
    ) -> None:
        self.ranks, self.place, self.timeout = ranks, rank, timeout
        self._word, self._peers = rendezvous.word, {name_of(each): peer for peer, each in enumerate(ranks)}
        self._failing = threading.Lock()
        self._roll_called_at = -math.inf
        self._missed_once: set[int] = set()
        self._missed_twice: set[int] = set()
        address = None if rendezvous.hold is None else str(rendezvous.hold.address)
        try:
            super().__init__(
                address,
                group=f"torch.distributed/{rendezvous.word}/{group}",
                name=name_of(ranks[rank]),
                timeout=timeout,
                secret=None if rendezvous.secret is None else rendezvous.secret.value,
                max_pending_bytes=PENDING_BYTES,
            )
        except AuthError:
            if rendezvous.secret is None:
                raise
            raise AuthError(rendezvous.secret.explain_mismatch(str(address))) from None
        self._settings = dataclasses.replace(self._settings, timeout=SLICE)
        self.is_on_one_host = rendezvous.is_on_one_host
        self._departures = self._member.read(Core.departures)  # without the lock, only `list` may go through it

    def wait_for_all(self, world: "RankClient | None") -> None:
        """Until every rank has joined, so that from then on an absent one has left.

        Only the default group's client can hear of a rank that ends before it has joined this one.
        """
        began, has_warned = monotonic(), False
        while late := [self.ranks[peer] for peer in sorted(self.absent())]:
            self.check("making a group")
            if world is not None and (end := world.end_of(late)) is not None:
                raise RankLost(end.story, end.culprit)
            if (waited := monotonic() - began) >= self.timeout:
                raise RankTimeout(f"{ranks_that_have(late)} not arrived after {self.timeout:g} s")
            if waited >= WARN_AFTER and not has_warned:
                has_warned, own, text = True, self.ranks[self.place], ranks_that_have(late)
                log.warning("rank %d has waited %g s to make a group, and %s not arrived", own, WARN_AFTER, text)
            sleep(min(waited / 10 + 0.001, SLICE))
        self.barrier("all ranks", len(self.ranks), timeout=self.timeout)  # so that none leaves before all have seen it

    def end_of(self, ranks: Collection[int]) -> GroupFailure | None:
        """What has become of one of these, if it has gone for good. It leaves this group as it is."""
        news = [GroupFailure.after(each.name, each.cause or "has ended") for each in list(self._departures)]
        ends = (each for each in (self.failure, *news) if each is not None and each.kind is RankLost)
        return next((each for each in ends if each.culprit in map(name_of, ranks)), None)

    def close_at_exit_by(self, close: at_exit.Closer) -> None:
        at_exit.register(self._member, close)

    def keep_trying(self, attempt: Callable[[float], T], wait: LongWait) -> T:
        """Repeat `attempt(seconds)` while it raises `LinkTimeout`. A collective that times out breaks the group."""
        began, has_warned = monotonic() - SLICE, False  # the caller has waited for the first slice
        with self._member.shown(Blocked("ranks", wait.call[-_LONGEST_CALL:])):
            while True:
                self.check(wait.call)
                # Asked before the attempt, which then finds whatever they sent before they left.
                have_left = self.have_left(wait.peers)
                waited = monotonic() - began
                is_last, warns = waited + SLICE >= wait.timeout, waited >= WARN_AFTER and not has_warned
                try:
                    return attempt(_EXPLAINED_SLICE if is_last or warns else SLICE)
                except LinkTimeout as error:
                    details = str(error)
                if have_left:
                    raise self.farewell_of(wait.peers, wait.call)
                if is_last:
                    self.check(wait.call)
                    story = f"rank {self.ranks[self.place]} timed out after {wait.timeout:g} s"
                    failure = GroupFailure(RankTimeout, self.name, f"{story}, and {self._explain(wait, details)}")
                    raise (self.give_up(failure) if wait.is_collective else failure).error(wait.call)
                if warns:
                    has_warned, own = True, self.ranks[self.place]
                    reason = self._explain(wait, details)
                    advice = f"To see the whole job, run on {self._settings.host}: {self._status_command()}"
                    log.warning("rank %d has waited %g s in %s: %s %s", own, WARN_AFTER, wait.call, reason, advice)

    def check(self, call: str) -> None:
        """Raise if the group is broken, which any rank's death does."""
        if self.failure is None and (death := self._death()) is not None:
            self.give_up(death)
        if self.failure is not None:
            raise self.failure.error(call)

    def has_news(self) -> bool:
        """Whether `check` or `left` has anything to say."""
        return self.failure is not None or bool(self._missed_twice or self._departures)

    def left(self) -> set[int]:
        """The peers that are known to have closed."""
        closed = (each.name for each in list(self._departures) if each.clean)
        return self._missed_twice.union(self._peers[name] for name in closed if name in self._peers)

    def have_left(self, peers: Collection[int]) -> bool:
        """Whether all of these have. Nobody tells us of one that we have no link to, so it takes a roll call."""
        if self.failure is None and monotonic() > self._roll_called_at + _ROLL_CALL_INTERVAL:
            self._roll_called_at = monotonic()
            linked = {self._peers.get(name) for name in self._member.read(_names_of_peers)}
            if not linked.issuperset(peers):
                # Twice, since the members of a server that has been restarted come back one by one.
                missed = self.absent(SLICE).difference(linked)
                self._missed_once, self._missed_twice = missed, missed & self._missed_once
        return self.left().issuperset(peers)

    def farewell_of(self, peers: Collection[int], call: str) -> RankLost:
        ranks = [self.ranks[peer] for peer in sorted(peers)]
        return RankLost(f"{call} failed: {ranks_that_have(ranks)} left the group", name_of(ranks[0]), clean=True)

    def blame(self, error: BaseException, call: str) -> BaseException:
        """Break the group over an error that has left a call half done. Returns what the call should raise."""
        if not isinstance(error, TensorlinkError):
            self.give_up(GroupFailure(RankFailed, self.name, f"{self.name!r} {describe_failure(error)}"))
            return error
        if isinstance(error, PeerLost) and error.clean and error.peer in self._peers:
            rank = self.ranks[self._peers[error.peer]]
            failure = GroupFailure(RankLost, error.peer, f"rank {rank} has left the group")
        elif isinstance(error, PeerLost) and error.peer:
            failure = GroupFailure.behind(error)
        else:
            failure = GroupFailure(RankTimeout if isinstance(error, LinkTimeout) else RankFailed, self.name, str(error))
        return self.give_up(self._death() or failure).error(call)

    def give_up(self, failure: GroupFailure) -> GroupFailure:
        """Leave the group, which ends every other rank's wait. Returns the group's first failure."""
        with self._failing:
            is_first, self.failure = self.failure is None, self.failure or failure
        if is_first:
            self.on_failure()
            with contextlib.suppress(TensorlinkError):  # what is undelivered no longer matters
                self._lifetime.close(0, failure.farewell)
        return self.failure

    def leave(self, timeout: float, cause: str | None) -> None:
        self._lifetime.close(timeout, cause)

    def absent(self, timeout: float = _STATUS_SECONDS) -> set[int]:
        """The peers that the server does not know just now."""
        try:
            present = set(self.members(timeout=timeout))
        except LinkTimeout:
            return set()
        return {peer for name, peer in self._peers.items() if name not in present}

    def _find_job(self) -> None:
        """torch has placed this rank already, and may have been told more than the environment says."""

    def _status_command(self) -> str:
        return self._member.call(self._member.status_command)

    def _death(self) -> GroupFailure | None:
        death = next((each for each in list(self._departures) if not each.clean), None)
        if death is None:
            return None
        if not death.final:  # a link that was still being made carries no farewell, but the server has it
            with contextlib.suppress(TensorlinkError):
                groups = self.status(timeout=_ROLL_CALL_INTERVAL)["groups"]
                for lost in (lost for group in groups if group["name"] == self.group for lost in group["lost"]):
                    return GroupFailure.after(lost["name"], lost["cause"])
        return GroupFailure.after(death.name, str(death.cause))

    def _explain(self, wait: LongWait, details: str) -> str:
        """Who has not arrived, and where they are waiting instead. `details` is the client's view of the wait."""
        try:
            groups = self.status(timeout=_STATUS_SECONDS)["groups"]
        except LinkTimeout:
            return f"the server cannot be asked who has arrived. {details}"
        here = _calls_waited_in([group for group in groups if group["name"] == self.group])
        anywhere = _calls_waited_in([group for group in groups if self._word in group["name"]])
        needed = self.ranks if wait.is_collective else [self.ranks[peer] for peer in sorted(wait.peers)]
        # One that is not a member any more has just given up, for the same reason.
        late = [rank for rank in needed if wait.call[-_LONGEST_CALL:] not in here.get(name_of(rank), [wait.call])]
        late = [rank for rank in late if name_of(rank) in here and rank != self.ranks[self.place]]
        if not late:
            return f"all ranks have arrived. {details}"
        busy = [(rank, calls[0]) for rank in late if (calls := anywhere[name_of(rank)])]
        notes = [f" Rank {rank} is waiting in {call}." for rank, call in busy[:_RANKS_EXPLAINED]]
        return f"{ranks_that_have(late)} not arrived.{''.join(notes)}" + f" {details}" * ("unreachable" in details)


def _names_of_peers(core: Core) -> list[str]:
    return [peer.info.name for peer in list(core.peers)]


def _calls_waited_in(groups: list[dict[str, Any]]) -> dict[str, list[str]]:
    calls: dict[str, list[str]] = {}
    for member in (member for group in groups for member in group["members"]):
        calls.setdefault(member["name"], []).extend(each["key"] for each in member["waits"] if each["kind"] == "ranks")
    return calls
