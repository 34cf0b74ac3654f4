"""The members that have gone, and whether the program has been told.

Moments here are numbers from `Step.next_number`, not times.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from tensorlink_server.wire.protocol import printable

from .._base.errors import GradientError, KeyConflict, PeerLost, TensorlinkError
from .step import Step

_REMEMBERED = 1024


@dataclass(eq=False)
class Departure:
    """A member has closed, failed or died, or its link has broken."""

    member: bytes
    name: str
    cause: str | None  # completes a sentence that starts with the name; None if it closed its client
    happened_at: float
    final: bool = False  # it has gone for good; any other member may only be cut off, and come back
    reported_at: float = math.inf

    @property
    def clean(self) -> bool:
        return self.cause is None

    @property
    def fields(self) -> tuple[bytes, str, str | None]:
        """For telling another member."""
        return self.member, self.name, self.cause

    @property
    def said_goodbye(self) -> bool:
        return self.final and not isinstance(self, Replacement)

    def __str__(self) -> str:
        return f"{self.name!r} {printable(self.cause or 'closed its client')}"

    def error(self, context: str) -> TensorlinkError:
        return PeerLost(f"{context}: {self}", self.name, self.clean)

    def mark_reported(self, step: Step) -> None:
        self.reported_at = min(self.reported_at, step.next_number())


class Refusal(Departure):
    """The server has turned a sender away, or the key is served. Its messages fail as if their receiver had gone."""

    def __str__(self) -> str:
        return printable(self.cause or "")

    def error(self, context: str) -> TensorlinkError:
        return KeyConflict(f"{context}: {self}")


class Neglect(Refusal):
    """A program has dropped one end of a gradient. The call at the other end fails as if that program had gone."""

    def error(self, context: str) -> TensorlinkError:
        return GradientError(f"{context}: {self}")


class Replacement(Departure):
    """A member has been put out for good. Its successor is there, so it explains no key that lacks a partner."""

    def __init__(self, member: bytes, name: str) -> None:
        super().__init__(member, name, "was replaced by a newer client of that name", -math.inf, True, -math.inf)


class EarlyDeath(Departure):
    """A sender died before its key had a receiver. That ends no wait, but the key's end is then not a clean one."""


class Departures:
    def __init__(self, step: Step, elastic: bool) -> None:
        self._step = step
        self.elastic = elastic
        self._by_member: dict[bytes, Departure] = {}
        self._deaths: dict[bytes, Departure] = {}  # those that may explain a key without a partner

    def record(self, departure: Departure) -> Departure:
        """The link and the server both report a departure. The first report stands for both."""
        if earlier := self._by_member.get(departure.member):
            return earlier
        if len(self._by_member) >= _REMEMBERED:
            self.forget(next(iter(self._by_member)))
        self._by_member[departure.member] = departure
        if not departure.clean and not self.elastic and not isinstance(departure, Replacement):
            self._deaths[departure.member] = departure
        return departure

    def all(self) -> Collection[Departure]:
        return self._by_member.values()

    def of(self, member: bytes) -> Departure | None:
        """None once the member has a link again."""
        return self._by_member.get(member)

    def is_final(self, member: bytes) -> bool:
        departure = self._by_member.get(member)
        return departure is not None and departure.final

    def forget(self, member: bytes) -> None:
        self._by_member.pop(member, None)
        self._deaths.pop(member, None)

    def on_replaced(self, name: str, newcomer: bytes) -> None:
        """A newcomer has this name, so the old one's death no longer explains an unmatched key."""
        for departure in [each for each in self._by_member.values() if each.name == name]:
            departure.happened_at = departure.reported_at = -math.inf
            self._deaths.pop(departure.member, None)
        if not self.is_final(newcomer):  # it is back. The others stay, since the server may have yet to report them
            self.forget(newcomer)

    def has_deaths(self) -> bool:
        return bool(self._deaths)

    def unreported_death(self, waiting_since: float) -> Departure | None:
        """A death that had not been reported when a wait began."""
        return next((each for each in self._deaths.values() if each.reported_at >= waiting_since), None)

    def death_since(self, moment: float) -> Departure | None:
        return next((each for each in self._deaths.values() if each.happened_at >= moment), None)
