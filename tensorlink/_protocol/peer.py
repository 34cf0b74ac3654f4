"""Another member, for as long as one link to it lasts: what it has been sent, and the receipts that it is due."""

from typing import Any, Protocol

from tensorlink_server.wire.protocol import MemberInfo

from .._base.stats import Route
from .departures import Departure
from .effects import Transmit
from .frames import ANSWER, CLOSING, GOODBYE, MESSAGE, RECEIPTS, SYNC
from .step import Step

MAX_UNSENT_RECEIPTS = 256
_RECEIPT_INTERVAL = 0.004  # each wakes the sender's background thread
_RECEIPT_INTERVAL_FOR_EACH_PEER = 0.001  # so that a member with many senders writes no more of them


class Routes(Protocol):
    """All that the protocol reads of a link. Otherwise it only hands the link back, in effects."""

    route: Route
    device_route: Route


class Peer:
    def __init__(
        self, step: Step, info: MemberInfo, link: Routes, is_self: bool, all_peers: dict["Peer", None]
    ) -> None:
        self.info = info
        self.link = link
        self.is_self = is_self
        self.departure: Departure | None = None
        self.leaving = False  # we have said goodbye
        self.is_closing = False  # it wants to leave, once we have settled what it has for us
        self.knows_of_closing = False  # we have told it the same
        self.sent = 0  # messages and answers
        self.held = 0  # how many of them the peer is known to have
        self.received = 0
        self.receipts: list[int] = []  # that it is due
        self.batching = False  # a timer will send them
        self.is_short_of_credit = False  # it has asked for them
        self._synced = 0
        # Our messages that it has given no receipt for, by id: each one's outbox, cost, and place among all sent.
        self.unread: dict[int, tuple[Any, int, int]] = {}
        self.unanswered: dict[int, None] = {}  # the ids of those that it owes a gradient for
        self._step = step
        self._all_peers = all_peers

    def route_of(self, on_device: object) -> Route:
        return self.link.device_route if on_device else self.link.route

    def say(self, kind: int, *fields: object, payload: Any = None) -> None:
        """Send a frame, with the receipts that are due."""
        step = self._step
        step.save(self)
        step.emit(Transmit(self.link, (kind, (*self.receipts,), *fields), payload))
        self.receipts = []
        if kind in (MESSAGE, ANSWER):
            self.sent += 1

    def acknowledge(self, message_id: int, is_large: bool) -> None:
        """The receipt goes with the next frame, or soon by itself. Those for a run of small messages go together."""
        self._step.save(self)
        self.receipts = [*self.receipts, message_id]
        self.schedule_receipts(is_large)

    def schedule_receipts(self, is_large: bool) -> None:
        """The caller has saved the peer."""
        if not self.batching:
            self._begin_batch()
            self._step.later(0, self.send_receipts)
        elif len(self.receipts) >= MAX_UNSENT_RECEIPTS:
            self.send_receipts()
        elif self.is_short_of_credit or is_large:
            self.is_short_of_credit = False
            self._step.later(0, self.send_receipts)

    def sync(self) -> None:
        """Ask the peer how much it holds, and to be quick with its next receipt."""
        if self._synced < self.sent:
            self.say(SYNC)
            self._synced = self.sent

    def on_sync(self) -> None:
        self.say(RECEIPTS, self.received)
        self.is_short_of_credit = True

    def say_closing(self) -> None:
        if not self.knows_of_closing:
            self.say(CLOSING)
            self.knows_of_closing = True

    def say_goodbye(self, cause: str | None) -> None:
        """The peer answers by closing the link. What it sends meanwhile is not held, and it knows."""
        self.say(GOODBYE, self.received, cause)
        self.leaving = True

    def send_receipts(self) -> None:
        if self.receipts and self.departure is None:
            self.say(RECEIPTS, self.received)

    def _begin_batch(self) -> None:
        self.batching = True
        pause = max(_RECEIPT_INTERVAL, _RECEIPT_INTERVAL_FOR_EACH_PEER * len(self._all_peers))
        self._step.later(pause, self._end_batch)

    def _end_batch(self) -> None:
        self._step.save(self)
        self.batching = False
        if self.receipts and self.departure is None:
            self._begin_batch()
            self.send_receipts()
