"""Finding the server and joining it, and doing so again when it has gone away."""

from time import monotonic
from typing import Protocol

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Secret
from tensorlink_server.wire.dialling import ServerDialler
from tensorlink_server.wire.protocol import ControlMessage, printable

from .._base.errors import AuthError, TensorlinkError, log
from .._base.settings import Settings
from .._links.zmq.connections import Dialled, retry_delay
from .loop import Loop
from .server_session import ServerSession

_REFUSAL_SECONDS = 2.0  # a handshake that fails later than this met a slow server, not a refusal


class ServerEvents(Protocol):
    def on_server_found(self, interface: str) -> None:
        """Join. `interface` is the local address by which the server was reached."""

    def on_join_answered(self) -> None: ...

    def on_notice(self, notice: ControlMessage) -> None: ...

    def on_server_lost(self) -> None: ...


class Membership:
    def __init__(self, loop: Loop, settings: Settings, address: Address, secret: Secret, events: ServerEvents) -> None:
        self.address = address
        self._session: ServerSession | None = None
        self._welcomed = False  # at least once
        self.refusal: Exception | None = None
        self._loop = loop
        self._settings = settings
        self._events = events
        self._dialler = ServerDialler(address, secret, settings.peer_timeout)
        self._connection: Dialled | None = None
        self._failures = 0
        self._dialled_at = 0.0
        self._suspicion: str | None = None
        self._rejoin = True

    @property
    def is_promising(self) -> bool:
        """Whether something has picked up, or nothing has failed yet."""
        return not self._failures or (self._connection is not None and self._connection.dial.connected)

    def connect(self) -> None:
        if self._rejoin and self._connection is None:
            try:
                dial = self._dialler.dial(self._failures)
            except OSError:  # out of descriptors
                if not self._welcomed:
                    raise
                self._loop.call_later(retry_delay(10), self.connect)
                return
            self._dialled_at = monotonic()
            self._connection = connection = Dialled(self._loop, dial)
            connection.on_event = lambda: self._join(connection)
            connection.on_end = lambda: self._reconnect(connection)

    def send(self, message: ControlMessage) -> None:
        if self._session is not None:
            self._session.send(message)

    def tidy(self) -> None:
        if self._session is not None:
            self._session.tidy()

    def stop_rejoining(self) -> None:
        self._rejoin = False

    def hang_up(self) -> None:
        self.stop_rejoining()
        self._disconnect()

    def close(self) -> None:
        self.hang_up()
        self._dialler.close()

    def _join(self, connection: Dialled) -> None:
        interface = connection.dial.local_host
        if self._session is not None or not self._rejoin or not connection.dial.established or interface is None:
            return
        patience, on_end = self._settings.peer_timeout, connection.on_end
        self._session = ServerSession(self._loop, connection, self._dialler.dial, patience, self._act_on, on_end)
        try:
            self._events.on_server_found(interface)
        except OSError as error:
            self._refused(error)

    def _disconnect(self) -> None:
        for each in (self._session, self._connection):
            if each is not None:
                each.close()
        self._session = self._connection = None

    def _act_on(self, notice: ControlMessage) -> None:
        if notice[0] == "welcome":
            if self._welcomed:
                log.info("%r has joined the server at %s again", self._settings.name, self.address)
            self._welcomed, self._failures, self._suspicion = True, 0, None
            self._events.on_join_answered()
        elif notice[0] == "refused":
            self._refused(TensorlinkError(f"cannot join {self.address}: {printable(notice[1])}"))
        else:
            self._events.on_notice(notice)

    def _refused(self, error: Exception) -> None:
        self.refusal = error
        self.stop_rejoining()
        if self._welcomed:
            log.error("%s", error)
        self._events.on_server_lost()
        self._events.on_join_answered()

    def _reconnect(self, connection: Dialled) -> None:
        dial = connection.dial
        self._disconnect()
        if self._welcomed and self._rejoin and not self._failures:
            log.warning(
                "%r lost the server at %s; matched keys keep working, and new ones wait for its return",
                self._settings.name,
                self.address,
            )
        self._events.on_server_lost()
        self._failures += 1
        turned_away = dial.connected and not dial.established
        if turned_away and not self._welcomed and monotonic() - self._dialled_at < _REFUSAL_SECONDS:
            # Believed only after one more failure, since the server may have come up just before the probe.
            if self._suspicion is not None:
                self._refused(AuthError(self._suspicion))
            else:
                self._suspicion = self._dialler.why_refused()
        self._loop.call_later(retry_delay(self._failures), self.connect)
