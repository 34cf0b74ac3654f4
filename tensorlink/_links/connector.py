"""Makes one link for each pair of clients, on the fastest transport that works between them.

Clients in one process join directly. Others meet over TCP: the dialler says hello, and the listener
tries the transports that both allow and answers with a welcome that names the first that works.
"""

import functools
import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

import zmq

from tensorlink_server.wire import protocol
from tensorlink_server.wire.addresses import Address, parse_address
from tensorlink_server.wire.auth import Curve, OneTimePassword, Options, Security, sign
from tensorlink_server.wire.descriptors import explained, require_spare
from tensorlink_server.wire.liveness import heartbeats
from tensorlink_server.wire.protocol import VERSION, MemberInfo, ProtocolError, pack, printable, unpack
from tensorlink_server.wire.sockets import Context, Dial, Port, new_context

from .._base.limits import MAX_FRAME_BYTES
from .._base.settings import Settings
from .._memory.pool import Pool
from .base import Handshake, Link, Transport
from .reactor import Reactor
from .table import CARRIERS, carriers
from .zmq.connections import Connection, Dialled, PeerPort, retry_delay

_DESCRIPTORS_TO_DIAL = 10  # with those of shared memory
_DIALLING_SECONDS = 1.0, 60.0  # the least and the most, whatever `peer_timeout` is

_is_hello = protocol.record(protocol.is_key, protocol.is_count, protocol.is_member_info, protocol.is_token)
_is_welcome = protocol.record(
    protocol.is_key,
    protocol.is_count,
    protocol.is_key,
    protocol.is_token,
    protocol.optional(protocol.is_text),
)


class ConnectorEvents(Protocol):
    def is_linked(self, member: bytes) -> bool: ...

    def on_link(self, info: MemberInfo, link: Link) -> None: ...

    def on_unreachable(self, info: MemberInfo, cause: str) -> None: ...


@dataclass(eq=False)
class _Attempt:
    info: MemberInfo
    began: float = field(default_factory=monotonic)
    failures: int = 0
    nonce: bytes = b""
    connection: Dialled | None = None


class Connector:
    info: MemberInfo  # known once `listen` has run

    def __init__(self, loop: Reactor, settings: Settings, events: ConnectorEvents) -> None:
        self.private_pool = private_pool = Pool(shared=False)
        self._transports = [kind(loop, private_pool) for kind in carriers(settings.transports)]
        self.pools = {private_pool, *(transport.pool for transport in self._transports)}
        # A value captured before its key is matched goes where it needs no second copy on any route.
        self.default_pool = max(self.pools, key=lambda pool: pool.shared)
        self.accepting = True
        self._loop = loop
        self._settings = settings
        self._events = events
        self._context: Context | None = None
        self._options: Options = heartbeats(settings.peer_timeout) | {zmq.MAXMSGSIZE: MAX_FRAME_BYTES}
        self._port: PeerPort | None = None
        self._attempts: dict[bytes, _Attempt] = {}

    def listen(self, interface: str) -> MemberInfo:
        """Start listening, by default on `interface`. Later calls return the same info."""
        if self._port is None:
            settings, ticket = self._settings, os.urandom(32)
            options = self._options | {zmq.HANDSHAKE_IVL: 0}  # a busy client answers ZAP late
            port = Port(settings.bind or Address(interface, 0))
            bound = port.address
            shown = settings.advertise or Address(interface if bound.is_wildcard else bound.host, 0)
            address = str(Address(shown.host, shown.port or bound.port))
            self.info = MemberInfo(
                os.urandom(16), settings.name, address, settings.transports, settings.encrypt, ticket
            )
            security = _security(ticket, settings.encrypt)
            self._port = PeerPort(
                self._loop, port, self._get_context, options, security, settings.peer_timeout, self._expect_hello
            )
            for transport in self._transports:
                transport.open(self.info, self._events.on_link)
        return self.info

    def connect(self, info: MemberInfo, as_sender: bool) -> None:
        """Both ends of a matched key call this, and one of them acts."""
        if not self.accepting or info.id in self._attempts or self._events.is_linked(info.id):
            return
        common = self._common_transports(info)
        if any(transport.join_directly(info) for transport in common):
            return
        if not any(transport.meets_over_tcp for transport in common):
            self._give_up(info, self._no_transport(info, "it is in another process" if common else None))
        elif self._is_dialler(info, as_sender):
            self._attempts[info.id] = attempt = _Attempt(info)
            self._dial(attempt)
        elif self._port is not None:
            try:
                self._port.open()
                require_spare(1)
            except OSError as error:
                self._give_up(info, f"cannot connect to this client: {error}")

    def explain_missing_link(self, info: MemberInfo) -> str | None:
        if self._events.is_linked(info.id):
            return None
        return (
            f"There is no link between {info.name!r} at {printable(info.address)} and this client at "
            f"{self.info.address}. One that is behind NAT, a port forward or a firewall needs "
            "GroupClient(bind=..., advertise=...)."
        )

    def cancel(self, member: bytes) -> None:
        if attempt := self._attempts.pop(member, None):
            self._hang_up(attempt)

    def trim(self) -> None:
        """Housekeeping, four times a second."""
        if self._port is not None:
            self._port.tidy()
        for attempt in self._attempts.values():
            if attempt.connection is not None:
                attempt.connection.check_pulse()
        for transport in self._transports:
            transport.trim()
        for pool in self.pools:
            pool.trim()

    def close(self) -> None:
        for member in list(self._attempts):
            self.cancel(member)
        for transport in self._transports:
            transport.close()
        if self._port is not None:
            self._port.close()
        if self._context is not None:
            self._context.term()
        for pool in self.pools:
            pool.close()

    def _get_context(self) -> Context:
        if self._context is None:
            self._context = new_context()
        return self._context

    def _common_transports(self, info: MemberInfo) -> list[Transport]:
        theirs = carriers(info.transports)
        return [transport for transport in self._transports if type(transport) in theirs]

    def _no_transport(self, info: MemberInfo, obstacle: str | None) -> str:
        allowed = f"it allows {list(info.transports)} and this client allows {list(self._settings.transports)}"
        return f"shares no working transport with this client: {allowed}{f', but {obstacle}' if obstacle else ''}"

    def _give_up(self, info: MemberInfo, cause: str) -> None:
        self.cancel(info.id)
        self._events.on_unreachable(info, cause)

    def _is_dialler(self, info: MemberInfo, as_sender: bool) -> bool:
        if info.encrypt != self.info.encrypt:
            return info.encrypt  # the listening end decides whether a connection is encrypted
        hidden, other_hidden = (parse_address(each.address).is_loopback for each in (self.info, info))
        return as_sender if hidden == other_hidden else hidden  # another host cannot dial our loopback

    def _hang_up(self, attempt: _Attempt) -> None:
        if attempt.connection is not None:
            attempt.connection.close()
            attempt.connection = None
        for transport in self._transports:
            transport.withdraw(attempt.nonce)

    def _dial(self, attempt: _Attempt) -> None:
        info = attempt.info
        if self._attempts.get(info.id) is not attempt or attempt.connection is not None:
            return
        options = self._options | _security(info.ticket, info.encrypt).dialling()
        try:
            context = self._get_context()
            require_spare(_DESCRIPTORS_TO_DIAL)
            dial = Dial(context, parse_address(info.address), options, attempt.failures)
        except OSError as error:
            self._give_up(info, f"cannot be dialled from this client: {error}")
            return
        attempt.connection = connection = Dialled(self._loop, dial, self._settings.peer_timeout)
        attempt.nonce = os.urandom(16)
        for transport in self._common_transports(info):
            transport.invite(attempt.nonce)
        connection.on_readable = lambda: self._read_answer(attempt, connection)
        connection.on_end = lambda: self._retry(attempt)
        # Without our ticket, because this connection may be in the clear.
        connection.send(pack(("hello", VERSION, self.info._replace(ticket=b"-"), attempt.nonce)))

    def _retry(self, attempt: _Attempt) -> None:
        """The peer may be gone, and then the server will say so and the key will go to its next receiver."""
        self._hang_up(attempt)
        attempt.failures += 1
        least, most = _DIALLING_SECONDS
        if monotonic() - attempt.began < min(max(self._settings.peer_timeout, least), most):
            self._loop.call_later(retry_delay(attempt.failures), lambda: self._dial(attempt))
            return
        self._give_up(
            attempt.info,
            f"cannot be reached at {attempt.info.address}. If it is behind NAT, a port forward or a firewall, "
            "give it an address that works from here, with GroupClient(bind=..., advertise=...)",
        )

    def _read_answer(self, attempt: _Attempt, connection: Connection) -> None:
        info, answer = attempt.info, _read_greeting(connection)
        if answer[:1] == ("refused",) and len(answer) == 2 and protocol.is_text(answer[1]):
            self._give_up(info, f"refused the connection: {answer[1]}")
            return
        if not _is_welcome(answer) or not hmac.compare_digest(answer[3], _proof(info, b"welcome", attempt.nonce)):
            self._retry(attempt)
            return
        chosen = next((transport for transport in self._transports if transport.name == answer[2]), None)
        handshake = Handshake(connection, attempt.nonce, _proof(info, b"token", attempt.nonce), answer[4])
        link = chosen.complete(handshake) if chosen and chosen.meets_over_tcp else None
        if link is None:
            self._retry(attempt)
            return
        attempt.connection = None
        self.cancel(info.id)
        self._events.on_link(info, link)

    def _expect_hello(self, connection: Connection) -> None:
        connection.on_readable = functools.partial(self._read_hello, connection)

    def _read_hello(self, connection: Connection) -> None:
        hello = _read_greeting(connection)
        connection.on_readable = connection.read

        def answer(*message: object) -> None:
            connection.send(pack(message))
            connection.after_sending()

        if len(hello) > 1 and hello[0] == "hello" and hello[1] != VERSION:
            answer("refused", protocol.version_mismatch(repr(self.info.name), "this client", hello[1]))
        elif not _is_hello(hello) or not self._is_welcome_now(info := MemberInfo(*hello[2])):
            connection.close()
        else:
            self._welcome(info, hello[3], connection, answer)

    def _is_welcome_now(self, info: MemberInfo) -> bool:
        """A pair has one link. If both dial at once, the lower id's call goes through."""
        if not self.accepting or self._events.is_linked(info.id):
            return False
        attempt = self._attempts.get(info.id)
        return attempt is None or attempt.connection is None or info.id <= self.info.id

    def _welcome(self, info: MemberInfo, nonce: bytes, connection: Connection, answer: Callable[..., None]) -> None:
        common = [transport for transport in self._common_transports(info) if transport.meets_over_tcp]
        token, obstacle = _proof(self.info, b"token", nonce), _why_not_faster(common)
        for transport in common:
            try:
                link = transport.accept(Handshake(connection, nonce, token, obstacle), transport is not common[-1])
                break
            except OSError as error:
                obstacle = str(explained(error))
        else:
            allowed = " or ".join(transport.title for transport in common) or "nothing"
            answer("refused", f"only {allowed} is allowed at both ends, but {obstacle}")
            self._give_up(info, self._no_transport(info, obstacle))
            return
        answer("welcome", VERSION, link.route.transport, _proof(self.info, b"welcome", nonce), link.route.reason)
        if info.id != self.info.id:
            self.cancel(info.id)
        self._events.on_link(info, link)


def _why_not_faster(common: list[Transport]) -> str | None:
    fastest = next(kind for kind in CARRIERS if kind.meets_over_tcp)
    if any(type(transport) is fastest for transport in common):
        return None
    return f"one of the peers does not allow {fastest.title}, or has none"


def _security(ticket: bytes, encrypt: bool) -> Security:
    return Curve(ticket) if encrypt else OneTimePassword(ticket)


def _proof(listener: MemberInfo, purpose: bytes, nonce: bytes) -> bytes:
    return sign(listener.ticket, purpose + nonce)


def _read_greeting(connection: Connection) -> protocol.Message:
    try:
        greeting = unpack(connection.read())
    except ProtocolError:
        return ()
    return greeting if type(greeting) is tuple else ()
