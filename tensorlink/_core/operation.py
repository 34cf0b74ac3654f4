"""The one object behind every call that may have to wait."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo, Wait, describe_wait

from .._base.errors import TensorlinkError
from .departures import Departure
from .effects import Notify
from .losses import Loss
from .step import Step

PEERS_NAMED = 8
ENTRIES_REPORTED = 256


@dataclass
class Blocked:
    """What an operation is waiting for, as far as this member knows."""

    kind: str
    key: str
    peers: Sequence[MemberInfo] = ()
    notes: Sequence[str] = ()
    is_transferring: bool = False
    unreachable: Sequence[MemberInfo] = ()

    @property
    def wait(self) -> Wait:
        kind = "transfer" if self.is_transferring else self.kind
        peers = tuple(info.id for info in self.peers[:ENTRIES_REPORTED])
        return Wait(kind, self.key, peers, tuple(info.id for info in self.unreachable))

    def __str__(self) -> str:
        names = ", ".join(repr(info.name) for info in self.peers[:PEERS_NAMED])
        names += ", ..." * (len(self.peers) > PEERS_NAMED)
        preposition = "from" if self.kind in ("recv", "latest", "gradient", "call") else "by"
        return describe_wait(Wait(self.kind, self.key)) + (f" {preposition} {names}" if names else "")


class Operation:
    """A send, a receive, a gradient, or a question to the server.

    Blocking calls, handles, `wait_any` and asyncio all wait in the same way: they add a callback, which is called
    when the operation completes. The callbacks belong to the waiters, and the core only reads them.
    """

    done = False  # a wait would end at once
    error: TensorlinkError | None = None
    cause: Departure | None = None  # behind the error
    loss: Loss | None = None  # that the error reports

    def __init__(self) -> None:
        self.callbacks: list[Callable[[Any], object]] = []

    def complete(self, step: Step, error: TensorlinkError | None = None, cause: Departure | None = None) -> None:
        self.done, self.error, self.cause, self.loss = True, error, cause, None
        if self.callbacks:
            step.emit(Notify(self, self.callbacks))

    def blame(self, step: Step, departure: Departure, context: str) -> None:
        self.complete(step, departure.error(context), departure)

    def report(self, step: Step, loss: Loss) -> None:
        self.complete(step, loss.error(), loss.departure)
        self.loss = loss

    def reopen(self) -> None:
        """After an error that only ended a wait. The next wait may succeed."""
        self.done, self.error, self.cause, self.loss = False, None, None, None
