"""The link to the server: joining, asking, and joining again after the server restarts."""

import itertools
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.auth import Curve
from tensorlink_server.wire.dialling import ServerDialler, why_refused
from tensorlink_server.wire.protocol import VERSION, MemberInfo, Message, pack, printable, unpack

from .._base.errors import AuthError, TensorlinkError, log
from .._base.settings import Settings
from .._loop.loop import Loop
from .._transports.tcp import Dialled, retry_delay

_REFUSAL_SECONDS = 2.0  # a handshake that fails later than this met a slow server, not a refusal


class MembershipEvents(Protocol):
    def introduce(self, interface: str) -> MemberInfo:
        """The info to join with, given the local address by which the server was reached."""

    def restore(self) -> None:
        """Tell a new server everything that it must know."""

    def before_asking(self) -> None:
        """Tell the server what has been put off, so that a barrier does not overtake it."""

    def on_notice(self, notice: str, arguments: Message) -> None: ...


@dataclass(eq=False)
class Request:
    number: int
    message: Message
    parked: bool = False  # the server has it, and will answer later
    answered: bool = False
    answer: Any = None


class Membership:
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        address: Address,
        security: Curve | None,
        events: MembershipEvents,
    ) -> None:
        self.address = address
        self.online = False  # what we tell the server now reaches it after our join
        self.welcomed = False  # at least once
        self.refusal: Exception | None = None
        self._loop = loop
        self._settings = settings
        self._security = security
        self._events = events
        self._dialler = ServerDialler(address, security, settings.peer_timeout)
        self._connection: Dialled | None = None
        self._requests: dict[int, Request] = {}
        self._request_numbers = itertools.count()
        self._failures = 0
        self._dialled_at = 0.0
        self._suspicion: str | None = None
        self._rejoin = True

    @property
    def is_promising(self) -> bool:
        """Whether something has picked up, or nothing has failed yet."""
        return not self._failures or (self._connection is not None and self._connection.dial.connected)

    def connect(self) -> None:
        if self._rejoin:
            try:
                dial = self._dialler.dial(self._failures)
            except OSError:  # out of descriptors
                if not self.welcomed:
                    raise
                self._loop.call_later(retry_delay(10), self.connect)
                return
            self._dialled_at = monotonic()
            self._connection = connection = Dialled(self._loop, dial, self._settings.peer_timeout)
            connection.on_event = lambda: self._join(connection)
            connection.on_readable = lambda: self._read(connection)
            connection.on_end = lambda: self._reconnect(connection)

    def tidy(self) -> None:
        if self._connection is not None:
            self._connection.check_pulse()

    def tell(self, *message: object) -> None:
        """Dropped while the server is away, so whatever matters must be part of `restore`."""
        if self.online and self._connection is not None:
            self._connection.send(pack(message))
            self._connection.after_sending()

    def ask(self, operation: str, *arguments: object) -> Request:
        """The request is repeated to a restarted server, until it is answered or `forget` is called."""
        self._events.before_asking()
        number = next(self._request_numbers)
        self._requests[number] = request = Request(number, (operation, number, *arguments))
        self.tell(*request.message)
        return request

    def forget(self, request: Request) -> None:
        self._requests.pop(request.number, None)

    def stay_away(self) -> None:
        self._rejoin = False

    def close(self) -> None:
        self.stay_away()
        self.online = False
        if self._connection is not None:
            self._connection.close()
        self._dialler.close()

    def _join(self, connection: Dialled) -> None:
        interface = connection.dial.local_host
        if self.online or not self._rejoin or not connection.dial.established or interface is None:
            return
        try:
            info = self._events.introduce(interface)
        except OSError as error:
            self._refused(error)
            return
        self.online = True
        self.tell("join", VERSION, self._settings.group, info, self._settings.peer_timeout)
        self._events.restore()
        for request in self._requests.values():
            self.tell(*request.message)

    def _read(self, connection: Dialled) -> None:
        try:
            notice, *arguments = unpack(connection.read())
            self._act_on(notice, tuple(arguments))
        except (TypeError, ValueError, LookupError) as error:
            log.warning("the server at %s sent a malformed message: %r", self.address, error)
            self._reconnect(connection)
        except BaseException:
            self._reconnect(connection)  # the notice may be lost, and joining again repeats it
            raise

    def _act_on(self, notice: str, arguments: Message) -> None:
        if notice == "welcome":
            if self.welcomed:
                log.info("%r has joined the server at %s again", self._settings.name, self.address)
            self.welcomed, self._failures, self._suspicion = True, 0, None
        elif notice == "refused":
            self._refused(TensorlinkError(f"cannot join {self.address}: {printable(arguments[0])}"))
        elif notice == "parked":
            if request := self._requests.get(arguments[0]):
                request.parked = True
        elif notice == "reply":
            if request := self._requests.pop(arguments[0], None):
                request.answered, request.answer = True, arguments[1]
        else:
            self._events.on_notice(notice, arguments)

    def _refused(self, error: Exception) -> None:
        self.refusal, self.online = error, False
        self.stay_away()
        if self.welcomed:
            log.error("%s", error)

    def _reconnect(self, connection: Dialled) -> None:
        dial = connection.dial
        connection.close()
        if self.welcomed and self._rejoin and not self._failures:
            log.warning(
                "%r lost the server at %s; matched keys keep working, and new ones wait for its return",
                self._settings.name,
                self.address,
            )
        self.online, self._connection = False, None
        self._failures += 1
        turned_away = dial.connected and not dial.established
        if turned_away and not self.welcomed and monotonic() - self._dialled_at < _REFUSAL_SECONDS:
            # Believed only after one more failure, since the server may have come up just before the probe.
            if self._suspicion is not None:
                self._refused(AuthError(self._suspicion))
            else:
                self._suspicion = why_refused(self.address, self._security is not None)
        self._loop.call_later(retry_delay(self._failures), self.connect)
