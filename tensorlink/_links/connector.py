"""Makes one link for each pair of clients, on the fastest transport that works between them.

Clients in one process join directly. Others meet over TCP: the dialler says hello, and the listener
tries the transports that both allow and answers with a welcome that names the first that works.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Protocol

from tensorlink_server.wire.addresses import Address, parse_address
from tensorlink_server.wire.auth import sign
from tensorlink_server.wire.descriptors import explained
from tensorlink_server.wire.protocol import MemberInfo, printable
from tensorlink_server.wire.sockets import Dial, Port

from .._base.settings import Settings
from .._memory.pool import Pool
from .base import Handshake, Link, Transport
from .greetings import Hello, Terms, Welcome
from .reactor import Reactor
from .switchboard import Switchboard, Tie, new_salt
from .table import CARRIERS, carriers
from .zmq.connections import Connection
from .zmq.redial import Redial

_LEAST_DIALLING_SECONDS = 1.0
_HEAD_START = 0.25  # of the end that should dial, so that most pairs make one connection only


class ConnectorEvents(Protocol):
    def is_linked(self, member: bytes) -> bool: ...

    def is_online(self) -> bool: ...

    def on_link(self, info: MemberInfo, link: Link) -> None: ...

    def on_unreachable(self, info: MemberInfo, cause: str) -> None: ...


@dataclass(eq=False)
class _Attempt:
    info: MemberInfo
    link_id: bytes = field(default_factory=partial(os.urandom, 16))
    redial: Redial = field(init=False)
    hopeful_at: float = field(default_factory=monotonic)
    is_ours = False  # this is the end that should dial, and so the one that reports a failure
    has_begun = False
    has_got_through = False  # so the other end may have the link already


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
        self._switchboard = Switchboard(loop, settings.peer_timeout, self._on_hello, events.is_online)
        self._attempts: dict[bytes, _Attempt] = {}

    def listen(self, interface: str) -> MemberInfo:
        """Start listening, by default on `interface`. Later calls return the same info."""
        if not hasattr(self, "info"):
            settings = self._settings
            port = Port(settings.bind or Address(interface, 0))
            bound = Address(interface, port.address.port) if port.address.is_wildcard else port.address
            shown = settings.advertise or bound
            address, ticket = str(Address(shown.host, shown.port or bound.port)), os.urandom(32)
            self.info = MemberInfo(
                os.urandom(16), settings.name, address, settings.transports, settings.encrypt, ticket, str(bound)
            )
            self._switchboard.listen(port, self.info)
            for transport in self._transports:
                transport.open(self.info, self._events.on_link)
        return self.info

    def connect(self, info: MemberInfo, as_sender: bool) -> None:
        """Both ends of a matched key call this. One dials at once, and the other if that has not worked."""
        if not self.accepting or self._events.is_linked(info.id):
            return
        common = self._common_transports(info)
        if any(transport.join_directly(info) for transport in common):
            return
        if not any(transport.meets_over_tcp for transport in common):
            self._give_up(info, self._no_transport(info, "it is in another process" if common else None))
            return
        hidden, other_hidden = (parse_address(each.address).is_loopback for each in (self.info, info))
        if as_sender if hidden == other_hidden else hidden:  # another host cannot dial our loopback
            attempt = self._attempt_on(info)
            attempt.is_ours = True
            self._begin(attempt)
            return
        try:
            self._switchboard.expect_a_call()
        except OSError as error:
            self._give_up(info, f"cannot connect to this client: {error}")
        else:
            if hidden or not other_hidden:
                self._loop.call_later(_HEAD_START, partial(self._begin, self._attempt_on(info)))

    def explain_missing_link(self, info: MemberInfo) -> str | None:
        if self._events.is_linked(info.id):
            return None
        return (
            f"There is no link between {info.name!r} at {printable(info.address)} and this client at "
            f"{self.info.address}. If both are behind NAT, a port forward or a firewall, one of them needs "
            "GroupClient(bind=..., advertise=...)."
        )

    def cancel(self, member: bytes) -> None:
        if attempt := self._attempts.pop(member, None):
            attempt.redial.cancel()
            for transport in self._transports:
                transport.withdraw(attempt.link_id)

    def tidy(self) -> None:
        """Housekeeping, four times a second."""
        self._switchboard.tidy()
        for transport in self._transports:
            transport.trim()
        for pool in self.pools:
            pool.trim()

    def stop_listening(self) -> None:
        self.accepting = False
        for member in list(self._attempts):
            self.cancel(member)
        self._switchboard.stop_listening()

    def close(self) -> None:
        self.stop_listening()
        for transport in self._transports:
            transport.close()
        self._switchboard.close()
        for pool in self.pools:
            pool.close()

    def _common_transports(self, info: MemberInfo) -> list[Transport]:
        theirs = carriers(info.transports)
        return [transport for transport in self._transports if type(transport) in theirs]

    def _no_transport(self, info: MemberInfo, obstacle: str | None) -> str:
        allowed = f"it allows {list(info.transports)} and this client allows {list(self._settings.transports)}"
        return f"shares no working transport with this client: {allowed}{f', but {obstacle}' if obstacle else ''}"

    def _give_up(self, info: MemberInfo, cause: str) -> None:
        self.cancel(info.id)
        self._events.on_unreachable(info, cause)

    # The dialler's side.

    def _attempt_on(self, info: MemberInfo) -> _Attempt:
        if (attempt := self._attempts.get(info.id)) is None:
            self._attempts[info.id] = attempt = _Attempt(info)
            on_answer, on_failure = partial(self._on_answer, attempt), partial(self._on_failure, attempt)
            attempt.redial = self._switchboard.call(info, attempt.link_id, on_answer, on_failure)
        return attempt

    def _begin(self, attempt: _Attempt) -> None:
        if self._attempts.get(attempt.info.id) is attempt and not attempt.has_begun:
            attempt.has_begun = True
            for transport in self._common_transports(attempt.info):
                transport.invite(attempt.link_id)
            attempt.redial.dial()

    def _on_failure(self, attempt: _Attempt, failure: Dial | OSError) -> None:
        """The peer may be gone, and then the server will say so and the key will go to its next receiver."""
        info = attempt.info
        if isinstance(failure, OSError):
            cause = f"cannot be dialled from this client: {failure}"
        else:
            attempt.has_got_through |= failure.established
            if failure.connected and not failure.ended:  # it may only be busy
                attempt.hopeful_at = monotonic()
            if monotonic() - attempt.hopeful_at < max(self._settings.peer_timeout, _LEAST_DIALLING_SECONDS):
                return
            cause = (
                f"cannot be reached at {info.address}, and has not dialled this client. If both are behind NAT, a port "
                "forward or a firewall, give one an address that works, with GroupClient(bind=..., advertise=...)"
            )
        if attempt.is_ours:
            self._give_up(info, cause)
        else:
            self.cancel(info.id)

    def _on_answer(self, attempt: _Attempt, reply: Welcome | str) -> None:
        info = attempt.info
        if isinstance(reply, str):
            self._give_up(info, f"refused the connection: {reply}")
            return
        chosen = next((each for each in self._transports if each.name == reply.terms.transport), None)
        tether = self._switchboard.new_tether(info, attempt.link_id, True, reply.terms.salt)
        handshake = Handshake(tether, attempt.link_id, _token(info, attempt.link_id), reply.terms.reason)
        link = chosen.complete(handshake) if chosen and chosen.meets_over_tcp else None
        connection = attempt.redial.take()
        self.cancel(info.id)
        assert connection is not None
        if link is None:
            connection.close()
            self.connect(info, attempt.is_ours)  # under a new id, which also ends the other end's half
        else:
            self._switchboard.add(Tie(tether, info, attempt.link_id, True, reply.terms), connection, reply.received)
            self._events.on_link(info, link)

    # The listener's side.

    def _on_hello(self, hello: Hello, connection: Connection, reply: Callable[[Tie | str], None]) -> None:
        info, attempt = hello.info, self._attempts.get(hello.info.id)
        is_calling = attempt is not None and (attempt.has_got_through or attempt.redial.has_spoken)
        if hello.received is not None and (attempt is None or attempt.link_id != hello.link_id):
            reply("has given the link up")
        elif hello.received is not None or not self.accepting or (is_calling and self.info.id < info.id):
            connection.close()  # in the first case it has accepted our call, whose answer we have yet to get
        else:
            if info.id != self.info.id and (earlier := self._switchboard.tether_to(info.id)):
                earlier.on_end()  # the other end has given that one up
            self._welcome(hello, new_salt(self.info, info, connection), reply)

    def _welcome(self, hello: Hello, salt: bytes | None, reply: Callable[[Tie | str], None]) -> None:
        info = hello.info
        common = [transport for transport in self._common_transports(info) if transport.meets_over_tcp]
        tether, obstacle = self._switchboard.new_tether(info, hello.link_id, False, salt), _why_not_faster(common)
        for transport in common:
            try:
                handshake = Handshake(tether, hello.link_id, _token(self.info, hello.link_id), obstacle)
                link = transport.accept(handshake, transport is not common[-1])
                break
            except OSError as error:
                obstacle = str(explained(error))
        else:
            allowed = " or ".join(transport.title for transport in common) or "nothing"
            reply(f"only {allowed} is allowed at both ends, but {obstacle}")
            self._give_up(info, self._no_transport(info, obstacle))
            return
        reply(Tie(tether, info, hello.link_id, False, Terms(transport.name, link.route.reason, salt)))
        if info.id != self.info.id:
            self.cancel(info.id)
        self._events.on_link(info, link)


def _why_not_faster(common: list[Transport]) -> str | None:
    fastest = next(kind for kind in CARRIERS if kind.meets_over_tcp)
    if any(type(transport) is fastest for transport in common):
        return None
    return f"one of the peers does not allow {fastest.title}, or has none"


def _token(listener: MemberInfo, link_id: bytes) -> bytes:
    return sign(listener.ticket, b"token" + link_id)
