"""A client's TCP connections to its peers: dialling, answering, and finding a link another when it has lost one.

Either end may dial, since only one may be able to. If both say hello at once, the call of one of them goes through:
for a new link that of the lower id, and later that of the member which wanted the link.
"""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import zmq

from tensorlink_server.wire.addresses import Address, parse_address
from tensorlink_server.wire.auth import OneTimePassword, Options
from tensorlink_server.wire.descriptors import require_spare
from tensorlink_server.wire.liveness import heartbeats
from tensorlink_server.wire.protocol import MemberInfo
from tensorlink_server.wire.sockets import Context, Dial, Port, new_context

from .._base.limits import MAX_FRAME_BYTES
from .greetings import Hello, Terms, Welcome, answer, read_answer, read_hello, say_hello
from .reactor import Reactor
from .zmq.connections import Connection, Dialled, PeerPort
from .zmq.redial import Redial
from .zmq.sealing import derive
from .zmq.stream import CHUNK_BYTES, Stream
from .zmq.tether import Tether

_DESCRIPTORS_TO_DIAL = 10  # with those of shared memory
_UNKNOWN_ROUND_TRIP = 0.3
_RETIREMENT_SECONDS = 1.0


@dataclass(eq=False)
class Tie:
    """A tether, and what it takes to find it another connection."""

    tether: Tether
    info: MemberInfo
    link_id: bytes
    is_first: bool
    terms: Terms
    redial: Redial | None = None
    port: Address | None = None  # the other end's own, if it is on the host that its connections come from
    is_port_proven = False  # it could be reached from here


class Switchboard:
    """`on_new_hello` is for a link that is not here yet, and is given a function that answers."""

    info: MemberInfo

    def __init__(
        self,
        loop: Reactor,
        patience: float,
        on_new_hello: Callable[[Hello, Connection, Callable[[Tie | str], None]], None],
        is_online: Callable[[], bool],
    ) -> None:
        self._loop, self._patience, self._on_new_hello, self._is_online = loop, patience, on_new_hello, is_online
        self._context: Context | None = None
        self._options: Options = heartbeats(patience) | {zmq.MAXMSGSIZE: MAX_FRAME_BYTES + CHUNK_BYTES}
        self._port: PeerPort | None = None
        self._ties: dict[tuple[bytes, bool], Tie] = {}  # a link to ourselves has both its ends here
        self._tie_of: dict[Tether, Tie] = {}
        self._retired: set[Connection] = set()
        self._turns = itertools.count(1)
        self._last_turns: dict[bytes, int] = {}  # by member

    def listen(self, port: Port, info: MemberInfo) -> None:
        self.info, options = info, self._options | {zmq.HANDSHAKE_IVL: 0}  # a busy client answers ZAP late
        security = OneTimePassword(info.ticket)
        self._port = PeerPort(self._loop, port, self._get_context, options, security, self._expect_hello)

    def expect_a_call(self) -> None:
        """Raises `OSError` if the process is out of descriptors."""
        if self._port is not None:
            self._port.open()
            require_spare(1)

    def call(
        self,
        info: MemberInfo,
        link_id: bytes,
        on_answer: Callable[[Welcome | str], object],
        on_failure: Callable[[Dial | OSError], object],
    ) -> Redial:
        """For a new link. Nothing happens before its `dial`."""

        def greet(connection: Dialled) -> None:
            self._greet(redial, connection, info, Hello(self.info, next(self._turns), link_id, True, None), on_answer)

        redial = Redial(self._loop, partial(self._dial, info), greet, on_failure, _UNKNOWN_ROUND_TRIP)
        return redial

    def new_tether(self, info: MemberInfo, link_id: bytes, is_first: bool, salt: bytes | None) -> Tether:
        ticket = (info if is_first else self.info).ticket
        stream = Stream(None if salt is None else derive(ticket, link_id + salt, b"link"), is_first)
        return Tether(self._loop, self, stream, self._patience)

    def add(self, tie: Tie, connection: Connection, their_count: int) -> None:
        self._ties[tie.link_id, tie.is_first] = self._tie_of[tie.tether] = tie
        self._attach(tie, connection, their_count)

    def tether_to(self, member: bytes) -> Tether | None:
        return next((tie.tether for tie in self._ties.values() if tie.info.id == member), None)

    def on_change(self, tether: Tether) -> None:
        if (tie := self._tie_of.get(tether)) is None:
            return
        if tether.closed:
            del self._tie_of[tether], self._ties[tie.link_id, tie.is_first]
        if not tether.wants_connection:
            self._stop_dialling(tie)
        elif tie.redial is None:
            dial, greet, on_failure = partial(self._dial, tie.info), partial(self._greet_again, tie), self._on_failure
            tie.redial = Redial(self._loop, dial, greet, partial(on_failure, tie), tether.round_trip)
            self._loop.post(tie.redial.dial)  # by when the link itself may have seen a death

    def retire(self, connection: Connection) -> None:
        self._retired.add(connection)
        connection.on_readable, connection.on_end = connection.read, partial(self._hang_up, connection)
        self._loop.call_later(_RETIREMENT_SECONDS, connection.on_end)

    def tidy(self) -> None:
        if self._port is not None:
            self._port.tidy()

    def stop_listening(self) -> None:
        """So that whoever probes the port takes this member for dead."""
        for connection in list(self._retired):
            self._hang_up(connection)
        if self._port is not None:
            self._port.close()

    def close(self) -> None:
        for tether in list(self._tie_of):
            tether.close()
        self.stop_listening()
        if self._context is not None:
            self._context.term()

    def _get_context(self) -> Context:
        if self._context is None:
            self._context = new_context()
        return self._context

    def _hang_up(self, connection: Connection) -> None:
        self._retired.discard(connection)
        connection.close()

    def _dial(self, info: MemberInfo, failures: int) -> Dial:
        context = self._get_context()
        require_spare(_DESCRIPTORS_TO_DIAL)
        options = self._options | OneTimePassword(info.ticket).dialling()
        return Dial(context, parse_address(info.address), options, failures)

    def _greet(
        self,
        redial: Redial,
        connection: Dialled,
        info: MemberInfo,
        hello: Hello,
        on_answer: Callable[[Welcome | str], object],
    ) -> None:
        def on_readable() -> None:
            reply = read_answer(connection, info.ticket, challenge)
            if reply is None:
                redial.retry()
                return
            if isinstance(reply, Welcome):
                self._last_turns[info.id] = max(reply.turn, self._last_turns.get(info.id, 0))
            on_answer(reply)

        connection.on_readable = on_readable
        challenge = say_hello(connection, info.ticket, hello)

    def _greet_again(self, tie: Tie, connection: Dialled) -> None:
        """Only now does the old connection go, since it might have come back to life."""
        assert tie.redial is not None
        hello = Hello(self.info, next(self._turns), tie.link_id, tie.is_first, tie.tether.detach())
        self._greet(tie.redial, connection, tie.info, hello, partial(self._on_answer, tie))

    def _on_answer(self, tie: Tie, reply: Welcome | str) -> None:
        if isinstance(reply, str):
            tie.tether.on_end()
        elif tie.redial is not None and (connection := tie.redial.take()) is not None:
            self._attach(tie, connection, reply.received)

    def _on_failure(self, tie: Tie, _: Dial | OSError) -> None:
        """A firewall may refuse too. So a port that was never reached counts only while there is no server to ask."""
        if tie.redial is None or tie.port is None or tie.tether.connection is not None:
            return
        if (tie.is_port_proven or not self._is_online()) and tie.redial.finds_closed(tie.port):
            tie.tether.on_end()

    def _stop_dialling(self, tie: Tie) -> None:
        if tie.redial is not None:
            tie.redial.cancel()
            tie.redial = None

    def _attach(self, tie: Tie, connection: Connection, their_count: int) -> None:
        self._stop_dialling(tie)
        ends, port = connection.ends(), parse_address(tie.info.bound)
        if ends is not None and ends[1] is not None and ends[1].host == port.host:
            tie.port = port
            tie.is_port_proven |= ends[1] == port
        tie.tether.attach(connection, their_count)

    def _expect_hello(self, connection: Connection) -> None:
        connection.on_readable = partial(self._read_hello, connection)

    def _read_hello(self, connection: Connection) -> None:
        greeting = read_hello(connection, self.info.ticket)
        connection.on_readable = connection.read
        if greeting is None or greeting[0].turn <= self._last_turns.get(greeting[0].info.id, 0):
            connection.close()
            return
        hello, challenge = greeting
        self._last_turns[hello.info.id] = hello.turn

        def reply(outcome: Tie | str) -> None:
            if isinstance(outcome, str):
                answer(connection, self.info.ticket, challenge, outcome)
                self.retire(connection)
            else:
                welcome = Welcome(outcome.terms, next(self._turns), outcome.tether.detach())
                answer(connection, self.info.ticket, challenge, welcome)
                self.add(outcome, connection, hello.received or 0)

        tie = self._ties.get((hello.link_id, not hello.is_first))
        if tie is None:
            self._on_new_hello(hello, connection, reply)
        elif tie.is_first and tie.redial is not None and tie.redial.has_spoken:
            connection.close()
        else:
            reply(tie)


def new_salt(own: MemberInfo, other: MemberInfo, connection: Connection) -> bytes | None:
    """None if the link is to be plain. Any of its later connections goes to one of the two addresses."""
    if own.encrypt is None and other.encrypt is None:
        ends = connection.ends()
        addresses = [parse_address(own.address), parse_address(other.address), *(ends or [None])]
        is_sealed = not all(address is not None and address.is_loopback for address in addresses)
    else:
        is_sealed = bool(own.encrypt or other.encrypt)
    return os.urandom(32) if is_sealed else None
