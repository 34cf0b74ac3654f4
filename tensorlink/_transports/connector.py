"""Makes one link for each pair of clients, on the fastest transport that works between them.

Clients in one process join directly. Others meet over ZeroMQ: the dialler says hello, and the listener
tries shared memory and answers with a welcome that names the transport.
"""

import contextlib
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
from tensorlink_server.wire.protocol import VERSION, Card, ProtocolError, pack, printable, unpack
from tensorlink_server.wire.sockets import Dial, Listener, heartbeats, new_context

from .._base.settings import Settings
from .._loop.loop import Progress
from .._memory.pool import Pool
from .base import MAX_FRAME_BYTES, Link
from .local import LocalLink
from .shm.link import ShmLink
from .shm.meeting import Door, descriptors_are_scarce, visit
from .table import carriers
from .tcp import Acceptor, Connection, Dialled, retry_delay
from .zmq import ZmqLink

_is_hello = protocol.record(protocol.is_key, protocol.is_count, protocol.is_card, protocol.is_token)
_is_welcome = protocol.record(
    protocol.is_key,
    protocol.is_count,
    protocol.is_key,
    protocol.is_token,
    protocol.optional(protocol.is_text),
)

_in_this_process: dict[bytes, "Connector"] = {}
os.register_at_fork(after_in_child=_in_this_process.clear)


class ConnectorEvents(Protocol):
    def is_linked(self, member: bytes) -> bool: ...

    def on_link(self, card: Card, link: Link) -> None: ...

    def on_unreachable(self, card: Card, cause: str) -> None: ...


@dataclass(eq=False)
class _Attempt:
    card: Card
    began: float = field(default_factory=monotonic)
    failures: int = 0
    nonce: bytes = b""
    connection: Dialled | None = None
    door: Door | None = None

    def hang_up(self) -> None:
        for resource in (self.connection, self.door):
            if resource is not None:
                resource.close()
        self.connection = self.door = None


class Connector:
    card: Card  # known once `listen` has run

    def __init__(self, progress: Progress, settings: Settings, events: ConnectorEvents) -> None:
        self._transports = settings.transports
        self.private_pool = Pool(shared=False)
        # A value captured before its key is matched goes where it needs no second copy on any route.
        self.default_pool = Pool(shared=True) if "shm" in carriers(self._transports) else self.private_pool
        self.accepting = True
        self._progress = progress
        self._settings = settings
        self._events = events
        self._context = new_context()
        self._options: Options = heartbeats(settings.peer_timeout) | {zmq.MAXMSGSIZE: MAX_FRAME_BYTES}
        self._acceptor: Acceptor | None = None
        self._attempts: dict[bytes, _Attempt] = {}

    def listen(self, interface: str) -> Card:
        """Start listening, by default on `interface`. Later calls return the same card."""
        if self._acceptor is None:
            settings, ticket = self._settings, os.urandom(32)
            options = self._options | {zmq.HANDSHAKE_IVL: 0}  # a busy client answers ZAP late
            listener = Listener(
                self._context,
                settings.bind or Address(interface, 0),
                options,
                _security(ticket, settings.encrypt),
            )
            bound = listener.address
            shown = settings.advertise or Address(interface if bound.is_wildcard else bound.host, 0)
            address = str(Address(shown.host, shown.port or bound.port))
            self.card = Card(os.urandom(16), settings.name, address, self._transports, settings.encrypt, ticket)
            self._acceptor = Acceptor(self._progress, listener, self._expect_hello)
            _in_this_process[self.card.id] = self
        return self.card

    def connect(self, card: Card, as_sender: bool) -> None:
        """Both ends of a matched key call this, and one of them acts."""
        if not self.accepting or card.id in self._attempts or self._events.is_linked(card.id):
            return
        common = self._common_transports(card)
        if "local" in common and (neighbour := _in_this_process.get(card.id)):
            if self.card.id <= card.id and neighbour.accepting:
                self._join_locally(neighbour)
        elif not common & {"shm", "zmq"}:
            self._give_up(card, self._no_transport(card, "it is in another process" if common else None))
        elif self._is_dialler(card, as_sender):
            self._attempts[card.id] = attempt = _Attempt(card)
            self._dial(attempt)

    def explain_missing_link(self, card: Card) -> str | None:
        if self._events.is_linked(card.id):
            return None
        return (
            f"There is no link between {card.name!r} at {printable(card.address)} and this client at "
            f"{self.card.address}. One that is behind NAT, a port forward or a firewall needs "
            "GroupClient(bind=..., advertise=...)."
        )

    def cancel(self, member: bytes) -> None:
        if attempt := self._attempts.pop(member, None):
            attempt.hang_up()

    def trim(self) -> None:
        for pool in {self.private_pool, self.default_pool}:
            pool.trim()

    def close(self) -> None:
        for member in list(self._attempts):
            self.cancel(member)
        if self._acceptor is not None:
            _in_this_process.pop(self.card.id, None)
            self._acceptor.close()
        self._context.term()
        for pool in {self.private_pool, self.default_pool}:
            pool.close()

    def _common_transports(self, card: Card) -> set[str]:
        return carriers(self._transports) & carriers(card.transports)

    def _no_transport(self, card: Card, obstacle: str | None) -> str:
        allowed = f"it allows {list(card.transports)} and this client allows {list(self._transports)}"
        return f"shares no working transport with this client: {allowed}{f', but {obstacle}' if obstacle else ''}"

    def _give_up(self, card: Card, cause: str) -> None:
        self.cancel(card.id)
        self._events.on_unreachable(card, cause)

    def _is_dialler(self, card: Card, as_sender: bool) -> bool:
        if card.encrypt != self.card.encrypt:
            return card.encrypt  # the listening end decides whether a connection is encrypted
        hidden, other_hidden = (parse_address(each.address).is_loopback for each in (self.card, card))
        return as_sender if hidden == other_hidden else hidden  # another host cannot dial our loopback

    def _join_locally(self, neighbour: "Connector") -> None:
        ours = LocalLink(self._progress, self.private_pool)
        theirs = LocalLink(neighbour._progress, neighbour.private_pool)
        LocalLink.join(ours, theirs)
        neighbour._progress.post(lambda: neighbour._events.on_link(self.card, theirs))
        self._events.on_link(neighbour.card, ours)

    def _dial(self, attempt: _Attempt) -> None:
        card = attempt.card
        if self._attempts.get(card.id) is not attempt:
            return
        attempt.nonce = os.urandom(16)
        if "shm" in self._common_transports(card):
            with contextlib.suppress(OSError):
                attempt.door = Door(attempt.nonce)
        options = self._options | _security(card.ticket, card.encrypt).dialling()
        dial = Dial(self._context, parse_address(card.address), options, attempt.failures)
        attempt.connection = connection = Dialled(self._progress, dial)
        connection.on_readable = lambda: self._read_answer(attempt, connection)
        connection.on_end = lambda: self._retry(attempt)
        # Without our ticket, because this connection may be in the clear.
        connection.send(pack(("hello", VERSION, self.card._replace(ticket=b"-"), attempt.nonce)))

    def _retry(self, attempt: _Attempt) -> None:
        """The peer may be gone, and then the server will say so and the key will go to its next receiver."""
        attempt.hang_up()
        attempt.failures += 1
        if monotonic() - attempt.began < min(self._settings.peer_timeout, 60):
            self._progress.call_later(retry_delay(attempt.failures), lambda: self._dial(attempt))
            return
        self._give_up(
            attempt.card,
            f"cannot be reached at {attempt.card.address}. If it is behind NAT, a port forward or a firewall, "
            "give it an address that works from here, with GroupClient(bind=..., advertise=...)",
        )

    def _read_answer(self, attempt: _Attempt, connection: Connection) -> None:
        card, answer = attempt.card, _read_greeting(connection)
        if answer[:1] == ("refused",) and len(answer) == 2 and protocol.is_text(answer[1]):
            self._give_up(card, f"refused the connection: {answer[1]}")
            return
        if not _is_welcome(answer) or not hmac.compare_digest(answer[3], _proof(card, b"welcome", attempt.nonce)):
            self._retry(attempt)
            return
        link: Link
        if answer[2] == "zmq":
            link = ZmqLink(self._progress, self.private_pool, connection, answer[4])
        elif attempt.door and (pipes := attempt.door.admit(_proof(card, b"door", attempt.nonce))):
            link = ShmLink(self._progress, self.default_pool, pipes, connection)
        else:
            self._retry(attempt)
            return
        attempt.connection = None
        self.cancel(card.id)
        self._events.on_link(card, link)

    def _expect_hello(self, connection: Connection) -> None:
        connection.on_readable = functools.partial(self._read_hello, connection)

    def _read_hello(self, connection: Connection) -> None:
        hello = _read_greeting(connection)
        connection.on_readable = connection.read

        def answer(*message: object) -> None:
            connection.send(pack(message))
            connection.after_sending()

        if len(hello) > 1 and hello[0] == "hello" and hello[1] != VERSION:
            answer("refused", protocol.version_mismatch(repr(self.card.name), "this client", hello[1]))
        elif not _is_hello(hello) or not self._is_welcome_now(card := Card(*hello[2])):
            connection.close()
        else:
            self._welcome(card, hello[3], connection, answer)

    def _is_welcome_now(self, card: Card) -> bool:
        """A pair has one link. If both dial at once, the lower id's call goes through."""
        if not self.accepting or self._events.is_linked(card.id):
            return False
        attempt = self._attempts.get(card.id)
        return attempt is None or attempt.connection is None or card.id <= self.card.id

    def _welcome(self, card: Card, nonce: bytes, connection: Connection, answer: Callable[..., None]) -> None:
        common = self._common_transports(card)
        link: Link | None = None
        obstacle = "one of the peers does not allow shared memory, or has none"
        if "shm" in common:
            try:
                if "zmq" in common and descriptors_are_scarce():
                    raise OSError("one of the peers has used half of its file descriptors; raise ulimit -n")
                pipes = visit(nonce, _proof(self.card, b"door", nonce))
                link = ShmLink(self._progress, self.default_pool, pipes, connection)
            except OSError as error:
                obstacle = str(error)
        if link is None and "zmq" not in common:
            answer("refused", f"only shared memory is allowed at both ends, but {obstacle}")
            self._give_up(card, self._no_transport(card, obstacle))
            return
        link = link or ZmqLink(self._progress, self.private_pool, connection, obstacle)
        answer("welcome", VERSION, link.route.transport, _proof(self.card, b"welcome", nonce), link.route.reason)
        if card.id != self.card.id:
            self.cancel(card.id)
        self._events.on_link(card, link)


def _security(ticket: bytes, encrypt: bool) -> Security:
    return Curve(ticket) if encrypt else OneTimePassword(ticket)


def _proof(listener: Card, purpose: bytes, nonce: bytes) -> bytes:
    return sign(listener.ticket, purpose + nonce)


def _read_greeting(connection: Connection) -> protocol.Message:
    try:
        greeting = unpack(connection.read())
    except ProtocolError:
        return ()
    return greeting if type(greeting) is tuple else ()
