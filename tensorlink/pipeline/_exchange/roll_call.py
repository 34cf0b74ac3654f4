"""How the stages begin a *round*, which is a series of calls that lasts until one fails.

Each stage draws a nonce, and tells its neighbours the nonces that it knows, again whenever that changes. A word
counts only if it echoes the listener's nonce, so nothing from an earlier round or an earlier process does. A stage
begins when its roster is full, and all its neighbours have the same:

    stage 0              stage 1              stage 2
    {0} ───────────────> {0 1} <───────────── {2}
    {0 1 2} <─────────── {0 1 2} ───────────> {0 1 2}

No call runs before all places are filled. So a death matters only if it is that of a stage which has shown itself, and
a replacement is simply the next to fill that place.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from time import monotonic, sleep
from typing import Any

from ... import GroupClient, KeyConflict, LinkTimeout, MismatchError, PeerLost, _peer_timeout, wait_any
from .neighbour import CallFailed, Failure, Neighbour, Place, Word

# A word is lost if it leaves just before the client learns that its receiver has been replaced.
_REPEAT_SECONDS = (0.04, 0.2, 0.5, 1.0, 2.0, 4.0)
_CLAIM_SECONDS = 0.05

Reach = Callable[[set[str]], tuple[Sequence[Neighbour], Sequence[Place]]]


class RollCall:
    """One stage's part in one roll call.

    Args:
        layout: the settings that decide who the neighbours are.
        scope: names what is to be covered, apart from one replica's line of stages. Any stage may widen it for all.
        reach: gives the neighbours in a scope, and all its places.
        is_patient: neither a death nor another stage's giving up ends the wait.
        is_first: the client has made no call at this place, so the others' first may have failed without it.
    """

    def __init__(
        self,
        client: GroupClient,
        own: Place,
        layout: dict[str, Any],
        scope: set[str],
        reach: Reach,
        is_patient: bool,
        is_first: bool,
    ) -> None:
        self.scope = scope
        self._client = client
        self._own = own
        self._layout = layout
        self._reach = reach
        self._is_patient = is_patient
        self._is_first = is_first
        self._misfits: dict[Neighbour, Failure] = {}  # each is the last that its sender has said
        self._nonce = secrets.token_hex(8)
        self._told: dict[Neighbour, Word | None] = {}  # by each of those in the scope
        self._deaths: dict[str, None] = {}  # of members that may have been meant for a place
        self._repeats: Iterator[float] = iter(_REPEAT_SECONDS)

    def run(self) -> None:
        while True:
            neighbours, places = self._reach(self.scope)
            for neighbour in neighbours:
                if neighbour not in self._told:
                    self._take_in(neighbour)
                self._listen(neighbour)
            words = {each: each.word for each in neighbours if each.word and each.word.echo == self._nonce}
            if wider := {each for word in words.values() for each in word.scope} - self.scope:
                self.scope |= wider
                continue
            roster = self._roster(words)
            for neighbour in neighbours:
                self._tell(neighbour, roster)
            self._check_fit(words)  # only now, or the neighbours would take the failure for one of an earlier round
            agreed = [word for word in words.values() if word.roster == roster and self.scope == set(word.scope)]
            if len(roster) == len(places) and len(agreed) == len(neighbours):
                break
            self._wait(neighbours, [each for each in places if each.in_key not in roster])
        for neighbour in neighbours:
            neighbour.is_in_round = True

    def _take_in(self, neighbour: Neighbour) -> None:
        """Nothing is said before its key is ours. A replacement may be here before the server has missed the dead."""
        neighbour.leave_round()
        self._told[neighbour] = None
        deadline = monotonic() + (_peer_timeout(self._client) + 2 if self._is_patient else 0)
        while monotonic() < deadline:
            with contextlib.suppress(KeyConflict):
                return self._listen(neighbour)
            sleep(_CLAIM_SECONDS)

    def _listen(self, neighbour: Neighbour) -> None:
        while (news := neighbour.hear()) is not None:
            was_present = neighbour.word is not None and neighbour.word.echo == self._nonce
            neighbour.word, failure = None, None
            if isinstance(news, Word):
                neighbour.word, self._repeats = news, iter(_REPEAT_SECONDS)
                neighbour.is_known |= news.echo == self._nonce
                self._misfits.pop(neighbour, None)
            elif isinstance(news, Failure) and news.is_misfit and self._is_first:
                self._misfits[neighbour] = news
            elif isinstance(news, Failure):
                failure = news if was_present else None
            else:
                failure = self._note(neighbour, news)
            if failure is not None and not self._is_patient:
                raise CallFailed(failure)

    def _note(self, neighbour: Neighbour, loss: PeerLost) -> Failure | None:
        self._deaths[loss.peer] = None
        return neighbour.gone(loss) if neighbour.is_known else None

    def _check_fit(self, words: dict[Neighbour, Word]) -> None:
        """Of two stages that disagree, the later raises."""
        for neighbour, word in words.items():
            for setting, own in self._layout.items() if neighbour.place < self._own else ():
                if own != (theirs := word.layout[setting]):
                    raise MismatchError(f"the {setting} is {own!r} here but {theirs!r} on {neighbour.place}")
        if self._misfits and not self._is_patient:
            raise CallFailed(self._misfits.popitem()[1])

    def _roster(self, words: dict[Neighbour, Word]) -> dict[str, str]:
        """A place is taken only from the neighbour on the way there, so no old nonce can go round in a circle."""
        roster = {self._own.in_key: self._nonce}
        by_place = {each.place: word for each, word in words.items() if word.layout == self._layout}
        for place in self._reach(self.scope)[1]:
            towards = (place.stage > self._own.stage) - (place.stage < self._own.stage)
            word = by_place.get(Place(self._own.stage + towards, self._own.replica) if towards else place)
            if word is not None and place.in_key in word.roster:
                roster[place.in_key] = word.roster[place.in_key]
        return roster

    def _tell(self, neighbour: Neighbour, roster: dict[str, str]) -> None:
        echo = neighbour.word.nonce if neighbour.word else None
        word = Word(self._client.name, self._nonce, echo, self._layout, sorted(self.scope), roster)
        if word != self._told[neighbour]:
            neighbour.say(word)
            self._told[neighbour] = word

    def _wait(self, neighbours: Sequence[Neighbour], absent: Sequence[Place]) -> None:
        unheard = [each for each in neighbours if each.word and each.word.echo != self._nonce]
        pause = next(self._repeats, None) if unheard else None
        handles = {self._client.irecv(each.inward): each for each in neighbours}
        try:
            wait_any(handles, pause)
        except LinkTimeout as error:
            if pause is None:
                raise LinkTimeout(f"{self._absence(absent)}{error}") from None
            self._told |= dict.fromkeys(unheard)
        finally:
            for handle in handles:
                handle.cancel()

    def _absence(self, absent: Sequence[Place]) -> str:
        deaths = f" These members have gone: {list(self._deaths)}." if self._deaths else ""
        return f"no call has come from {', '.join(map(str, absent))}.{deaths} " if absent else ""
