"""What this member has sent and lost. A loss stands until a call has reported each of its messages."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from .._base.errors import PeerLost, TensorlinkError, listed
from .._base.ranges import Ranges
from .._channel import Outlet
from .departures import Departure

_DEATHS_NAMED = 3
_FORGOTTEN_KEYS_NAMED = 64  # the losses on older ones are only counted


@dataclass(frozen=True, eq=False)
class Loss:
    """Messages of one key that went down with their receiver."""

    key: str
    departure: Departure
    numbers: Ranges = field(default_factory=Ranges)  # among this client's sends on the key, from 1
    delivered: bool = False  # all of them reached a receiver that then closed, and was warned
    earlier: tuple[Departure, ...] = ()  # those behind the losses that this one has absorbed
    unnamed: int = 0  # further messages, on keys that have not been in use for long

    @property
    def count(self) -> int:
        return len(self.numbers) + self.unnamed

    @property
    def departures(self) -> tuple[Departure, ...]:
        return *self.earlier, self.departure

    @property
    def concerns_close(self) -> bool:
        return not self.delivered

    def summary(self) -> str:
        if not self.numbers:  # requests report their own loss
            return f"the receiver of {self.key!r} has gone"
        return f"{len(self.numbers)} message(s) sent on {self.key!r} may never have been read{self._and_older()}"

    def error(self, context: str | None = None) -> TensorlinkError:
        deaths = "".join(f": {each}; then" for each in self.earlier[-_DEATHS_NAMED:])
        error = self.departure.error((context or self.summary()) + deaths)
        if isinstance(error, PeerLost):
            error.messages = self.numbers
        return error

    def is_like(self, other: "Loss") -> bool:
        """Whether one error can report both."""
        mine, theirs = self.departure, other.departure
        is_same_kind = type(self) is type(other) and type(mine) is type(theirs)
        return is_same_kind and (self.delivered, mine.clean) == (other.delivered, theirs.clean)

    def absorb(self, older: Self) -> Self:
        earlier = tuple(each for each in older.departures if each is not self.departure)
        numbers, unnamed = older.numbers | self.numbers, older.unnamed + self.unnamed
        return replace(self, numbers=numbers, earlier=earlier, unnamed=unnamed)

    def part_for_token(self, number: int) -> Self | None:
        """What the error of one message's token reports."""
        return self

    def _and_older(self) -> str:
        return f", and {self.unnamed} on older keys" if self.unnamed else ""


class LostJobs(Loss):
    """Messages of a shared key that may have died with their workers."""

    def summary(self) -> str:
        return (
            f"{len(self.numbers)} message(s) sent on {self.key!r} may have died with a worker "
            f"(no. {listed(self.numbers.in_words())}, counting from 1){self._and_older()}"
        )

    def error(self, context: str | None = None) -> TensorlinkError:
        error = super().error(context)
        if isinstance(error, PeerLost):
            error.clean = False  # even if the last of its workers has closed
        return error

    def part_for_token(self, number: int) -> Self | None:
        if number not in self.numbers:
            return None
        return replace(self, numbers=Ranges([number]))


class WastedGradient(Loss):
    """A gradient has come for a token that was dropped."""

    concerns_close = True

    def summary(self) -> str:
        return f"a gradient for {self.key!r} is lost"


class Losses:
    """It outlasts the outboxes. One that has a loss shows it as its `failure`, which stops its sends."""

    def __init__(self, boxes: Mapping[str, Outlet], elastic: bool) -> None:
        self._boxes = boxes
        self._elastic = elastic
        self._by_key: dict[str, list[Loss]] = {}
        self._jobs: dict[str, Loss] = {}
        self._forgotten: dict[str, None] = {}
        self.expendable: set[str] = set()  # keys whose users confirm delivery themselves, so `close` leaves them alone

    def __iter__(self) -> Iterator[Loss]:
        return (loss for key, losses in self._by_key.items() if key not in self.expendable for loss in losses)

    def first_on(self, key: str) -> Loss | None:
        return next(iter(self._by_key.get(key, ())), None)

    def add(self, news: Loss) -> Loss:
        """Have the key's next send raise it, or else `close`. Returns it with what it has absorbed."""
        losses = self._by_key.get(news.key, [])
        if older := next(filter(news.is_like, losses), None):
            news = news.absorb(older)
        self._keep(news.key, [*(each for each in losses if each is not older), news])
        return news

    def for_token(self, key: str, number: int, departure: Departure) -> Loss | None:
        losses = (each for each in self._by_key.get(key, ()) if departure in each.departures)
        return next(filter(None, (each.part_for_token(number) for each in losses)), None)

    def ending_waits_on(self, key: str) -> Loss | None:
        """A wait on another key may be for the result of a lost job."""
        return None if self._elastic else next((loss for loss in self._jobs.values() if loss.key != key), None)

    def on_reported(self, told: Loss) -> None:
        """More may have been lost since that error was made."""
        losses = []
        for loss in self._by_key.get(told.key, ()):
            if not loss.is_like(told):
                losses.append(loss)
            elif untold := loss.numbers - told.numbers:
                losses.append(replace(loss, numbers=untold))
        self._keep(told.key, losses)

    def on_forgotten(self, key: str) -> list[Loss]:
        """No send may ever come on this key again. Returns what is left for `close` to raise."""
        losses = [each for each in self._by_key.get(key, ()) if each.concerns_close]
        self._keep(key, losses)
        if losses:
            self._forgotten[key] = None
        if len(self._forgotten) > _FORGOTTEN_KEYS_NAMED:
            self._fold(next(iter(self._forgotten)), into=losses[0])
        return losses

    def _fold(self, key: str, into: Loss) -> None:
        """Unless the key is in use again, or `close` would then make less of its loss."""
        del self._forgotten[key]
        losses = self._by_key.get(key, ())
        if key not in self._boxes and all(each.delivered >= into.delivered for each in losses):
            self.add(replace(into, numbers=Ranges(), earlier=(), unnamed=sum(each.count for each in losses)))
            self._keep(key, [])

    def _keep(self, key: str, losses: list[Loss]) -> None:
        self._by_key.pop(key, None)
        self._jobs.pop(key, None)
        if losses:
            self._by_key[key] = losses
        else:
            self._forgotten.pop(key, None)
        self._jobs.update((key, each) for each in losses if isinstance(each, LostJobs))
        if box := self._boxes.get(key):
            box.failure = self.first_on(key)
