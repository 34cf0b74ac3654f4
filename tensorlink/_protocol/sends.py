"""The records of the sending side: a message, the outbox that it waits in, and what has been lost from there."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo

from .._base.errors import TensorlinkError
from .departures import Departure
from .operation import Blocked, Operation
from .peer import Peer
from .recent import size_on_wire
from .step import Step

OVERHEAD_BYTES = 256  # charged for each message, so that empty ones cannot pile up without bound


@dataclass(eq=False)
class Failure:
    """Messages of one key that went down with their receiver."""

    key: str
    departure: Departure
    unread: int = 0
    delivered: bool = True  # all of them reached a receiver that then closed, and was warned

    def error(self) -> TensorlinkError:
        return self.departure.error(f"{self.unread} message(s) sent on {self.key!r} may never have been read")

    def is_told_by(self, step: Step, send: "Send", departure: Departure) -> bool:
        """Whether nothing is left to report, now that a call for `send` has raised because of `departure`."""
        return departure is self.departure


@dataclass(eq=False)
class Outbox:
    key: str
    needs_lookup: bool = False  # it has lost its receiver, so the next send asks for another
    receiver: MemberInfo | None = None
    peer: Peer | None = None
    blocked: deque["Send"] = field(default_factory=deque)
    unsent: deque["Send"] = field(default_factory=deque)
    unread: int = 0
    unread_bytes: int = 0
    failure: Failure | None = None  # for the next call to raise
    last_departure: Departure | None = None  # of its receiver, until it has another
    is_refused: bool = False  # the server has said that the key is a published one
    # On a shared key there is no receiver. Messages stay unsent until a worker asks.
    workers: dict[bytes, MemberInfo] = field(default_factory=dict)
    idle_workers: dict[Peer, None] = field(default_factory=dict)  # to be told when there is a message again
    admitted: int = 0  # messages so far, other than by the fast path
    in_hand: int = 0  # messages that workers have, and have not finished with

    def is_idle(self) -> bool:
        return not self.unread and not self.blocked and not self.in_hand

    def receivers(self) -> list[MemberInfo]:
        return [self.receiver] if self.receiver else list(self.workers.values())


class Send(Operation):
    """One message. It completes when it has credit, which is when `send` may return."""

    admitted = False  # it has credit
    cancelled = False
    position = 0  # among this client's messages on a shared key, from 1
    peer: Peer | None = None  # set once it has left
    failure: Failure | None = None

    def __init__(self, step: Step, box: Outbox, wants: int, layout: bytes, payload: Any, nbytes: int) -> None:
        self.callbacks = []
        self.number = step.next_number()  # also its id on the wire
        self.began = step.now
        self.box = box
        self.wants = wants
        self.layout = layout
        self.payload = payload
        self.nbytes = nbytes
        self.cost: int = size_on_wire(payload) + len(layout) + OVERHEAD_BYTES

    def describe(self, kind: str) -> Blocked:
        box = self.box
        receivers = box.receivers() if self.peer is None else [self.peer.info]
        notes = [] if receivers else ["Nobody receives on that key."]
        if box.workers and self.peer is None:
            notes.append("The key is shared, so a message leaves only when a worker asks for one.")
        return Blocked(kind, box.key, receivers, notes)
