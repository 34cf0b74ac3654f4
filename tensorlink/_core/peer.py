"""Another member, for as long as one link to it lasts: the link's channel, and how far their closing has come."""

from collections.abc import Iterator
from typing import Any

from tensorlink_server.wire.protocol import MemberInfo, pack

from .._base.stats import Route
from .._channel import Channel, Ledger
from .departures import Departure
from .frames import CLOSING, GOODBYE, SYNC


class Peer(Channel):
    departure: Departure | None = None
    is_closing = False  # it wants to leave, once we have settled what it has for us
    _knows_of_closing = False  # we have told it the same
    _synced = 0

    def __init__(self, ledger: Ledger, link: Any, info: MemberInfo, is_self: bool) -> None:
        super().__init__(ledger, link)
        self.info = info
        self.is_self = is_self
        self.wire = link.wire

    @property
    def is_behind(self) -> bool:
        """Whether a message or a reply may not have reached it yet."""
        return self.held < self.last_data

    def in_transit(self) -> Iterator[int]:
        """The ids of the messages that may not have reached it yet, newest first."""
        for number, (_, _, sequence, _) in reversed(self.unread.items()):
            if sequence <= self.held:
                return
            yield number

    def route_of(self, on_device: object) -> Route:
        route: Route = self.device_route if on_device else self.route
        return route

    def say(self, *frame: object, payload: Any = None) -> None:
        self.control(pack(frame), payload)

    def sync(self, even_if_asked: bool = False) -> None:
        """Ask the peer how much it holds, and to be quick with its next ack."""
        if even_if_asked or self._synced < self.last_data:
            self.say(SYNC)
            self._synced = self.last_data

    def on_sync(self) -> None:
        self.send_acks()
        self.is_hurried = True

    def flush_acks(self) -> None:
        """Unless another frame has taken them along meanwhile."""
        if self.acks and self.is_open:
            self.send_acks()

    def say_closing(self) -> None:
        if not self._knows_of_closing:
            self.say(CLOSING)
            self._knows_of_closing = True

    def say_goodbye(self, cause: str | None) -> None:
        """The peer answers by closing the link. What it sends meanwhile is not held, and this frame tells it so."""
        self.say(GOODBYE, cause)
        self.is_open = False
