"""Dialling one address again and again, until a connection is kept."""

from collections.abc import Callable
from time import monotonic

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.probes import Vigil
from tensorlink_server.wire.sockets import Dial

from ..reactor import Reactor
from .connections import Dialled, retry_delay

_LOOK_INTERVAL = 0.05


class Redial:
    """Its user ends it with `cancel`, and may first `take` the connection.

    Args:
        dial: makes a connection, given the number of failures so far. It may raise `OSError`.
        on_established: is to say hello, and set the connection's `on_readable`.
        on_failure: hears of each dial that has come to nothing, or of the error that has kept it from being made.
        round_trip: what the network is thought to take, in seconds.
    """

    connection: Dialled | None = None
    has_spoken = False  # on the present connection
    _vigil: Vigil | None = None

    def __init__(
        self,
        loop: Reactor,
        dial: Callable[[int], Dial],
        on_established: Callable[[Dialled], object],
        on_failure: Callable[[Dial | OSError], object],
        round_trip: float,
    ) -> None:
        self._loop, self._make_dial, self._round_trip = loop, dial, round_trip
        self._on_established, self._on_failure = on_established, on_failure
        self._failures = self._stalls = 0
        self._is_over = False

    def dial(self) -> None:
        if self._is_over or self.connection is not None:
            return
        try:
            dial = self._make_dial(self._failures)
        except OSError as error:
            self._on_failure(error)
            self._loop.call_later(retry_delay(10), self.dial)
            return
        self.connection = connection = Dialled(self._loop, dial)
        connection.on_event, connection.on_end = self._on_event, self.retry
        self._loop.call_later(_LOOK_INTERVAL, lambda: self._look(connection, 1))

    def retry(self, at_once: bool = False) -> None:
        if (connection := self.take()) is not None:
            self._is_over = False
            self._failures += 1
            connection.close()
            self._on_failure(connection.dial)
            self._loop.call_later(0 if at_once else retry_delay(self._failures - 1), self.dial)

    def take(self) -> Dialled | None:
        connection, self.connection, self.has_spoken, self._is_over = self.connection, None, False, True
        if connection is not None:
            connection.on_event = int
        return connection

    def cancel(self) -> None:
        if (connection := self.take()) is not None:
            connection.close()
        if self._vigil is not None:
            self._vigil.close()

    def finds_closed(self, port: Address) -> bool:
        """Whether the other end's own port refuses a probe, as that of a dead process does. Ask after each failure."""
        self._vigil = self._vigil or Vigil(port, monotonic())
        return self._vigil.finds_it_closed(monotonic())

    def _on_event(self) -> None:
        connection = self.connection
        if connection is not None and connection.dial.established and not connection.dial.ended and not self.has_spoken:
            self.has_spoken = True
            self._on_established(connection)

    def _look(self, connection: Dialled, looks: int) -> None:
        """Time is counted in looks, or a process that is short of CPU would give up every dial that it makes."""
        connection.catch_up()
        if connection is not self.connection:
            return
        if connection.has_stalled(looks * _LOOK_INTERVAL, self._round_trip, self._stalls):
            self._stalls += connection.dial.has_heard()
            self.retry(at_once=True)
        else:
            self._loop.call_later(_LOOK_INTERVAL, lambda: self._look(connection, looks + 1))
