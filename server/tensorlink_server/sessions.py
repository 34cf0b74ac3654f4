"""A member's conversation with the server, which outlives its connection. The matcher sees none of this.

A member whose connection has ended is dead if its own port refuses a probe. Otherwise it has as long to come back as
it could have been silent. One behind NAT cannot be probed, and has a moment only: the network worked just now.
"""

import os
from collections.abc import Iterator, Mapping
from time import monotonic

from .wire.addresses import parse_address
from .wire.backlog import Backlog
from .wire.descriptors import ends_of
from .wire.liveness import Pulse
from .wire.probes import OPEN, UNANSWERED, Probe, Vigil
from .wire.protocol import ControlMessage, ProtocolError, is_count, is_token, pack, record
from .wire.sockets import Router

DIED = "died, or lost its connection"

_HIDDEN_SECONDS = 1.0
_PROBE_SECONDS = 2.0
_QUICKEST_LOOK = 0.002

_is_resume = record(bool, is_token, is_count)


class _Session(Backlog[bytes]):
    is_reachable = False
    probe: Probe | None = None  # of whether it is
    vigil: Vigil | None = None
    has_left = False
    lost_at = 0.0
    patience = _HIDDEN_SECONDS

    def __init__(self, connection: bytes, bound: str) -> None:
        super().__init__()
        self.id = connection  # by which the matcher knows it
        self.connection: bytes | None = connection
        self.port = parse_address(bound)
        self.token, self.pulse, self.began = os.urandom(16), Pulse(), monotonic()
        self.received = self.owed = 1  # the join

    def settle_probe(self, is_urgent: bool) -> None:
        if self.probe is not None:
            outcome = self.probe.outcome()
            if is_urgent or outcome is not UNANSWERED or monotonic() > self.began + _PROBE_SECONDS:
                self.probe.close()
                self.probe, self.is_reachable = None, outcome is OPEN

    def stop_probing(self) -> None:
        self.settle_probe(is_urgent=True)
        if self.vigil is not None:
            self.vigil.close()
            self.vigil = None


class Sessions:
    def __init__(self, listener: Router) -> None:
        self._listener = listener
        self._by_id: dict[bytes, _Session] = {}
        self._by_token: dict[bytes, _Session] = {}
        self._by_connection: dict[bytes, _Session] = {}
        self._absent: dict[_Session, float] = {}  # each with the time of the next look

    @property
    def next_look(self) -> float:
        return min(self._absent.values(), default=float("inf"))

    def begin(self, connection: bytes, bound: str) -> None:
        """For a member that has just joined. Only the host that it has called from is ever probed."""
        try:
            session = _Session(connection, bound)
        except ValueError:
            return  # it has no port, and ends with its connection
        self._by_id[connection] = self._by_token[session.token] = self._by_connection[connection] = session
        fd = self._listener.live_fd(connection)
        local, remote = (fd is not None and ends_of(fd)) or (None, None)
        if local is not None and remote is not None and remote.host == session.port.host:
            session.is_reachable = True
            session.probe = None if remote.host == local.host else Probe(session.port)
        self._listener.send(connection, pack(("session", session.token)))

    def receive(self, connection: bytes, message: object) -> bytes | None:
        """The id under which the matcher should handle it, unless it was only about the session."""
        operation = message[0] if type(message) is tuple and message else None
        session = self._by_connection.get(connection)
        if session is None:
            if operation != "resume":
                is_superseded = connection in self._by_id or operation == "got"
                return None if is_superseded else connection
            if not _is_resume(message):
                raise ProtocolError("malformed 'resume' message")
            self._resume(connection, *message[1:])  # type: ignore[index]
        elif operation == "got":
            session.on_ack(message[-1])  # type: ignore[index]
        else:
            session.received, session.owed = session.received + 1, 1
            session.has_left |= operation == "leave"
            return session.id
        return None

    def send(self, id: bytes, message: ControlMessage) -> None:
        data, session = pack(message), self._by_id.get(id)
        if session is not None:
            session.keep(data)
        if (connection := id if session is None else session.connection) is not None:
            self._listener.send(connection, data)

    def on_end(self, connection: bytes) -> bool:
        """False unless it was that of a member which cannot come back."""
        session = self._by_connection.pop(connection, None)
        if session is None:
            return connection not in self._by_id
        session.connection, session.lost_at = None, monotonic()
        session.settle_probe(is_urgent=True)
        if session.has_left:
            self.expel(session.id)
        else:
            self._absent[session] = session.lost_at
        return False

    def expel(self, id: bytes) -> bytes:
        """Takes a connection too, and returns the matcher's id."""
        session = self._by_connection.get(id) or self._by_id.get(id)
        if (connection := id if session is None else session.connection) is not None:
            self._listener.hang_up(connection)
            self._by_connection.pop(connection, None)
        if session is None:
            return id
        del self._by_id[session.id], self._by_token[session.token]
        self._absent.pop(session, None)
        session.stop_probing()
        return session.id

    def dead(self) -> Iterator[bytes]:
        """The absent members that are known not to come back. Call it when `next_look` has come."""
        now = monotonic()
        for session in [session for session, due in self._absent.items() if due <= now]:
            self._absent[session] = now + min(max((now - session.lost_at) / 2, _QUICKEST_LOOK), 0.25)
            if session.is_reachable:
                session.vigil = session.vigil or Vigil(session.port, now)
                if session.vigil.finds_it_closed(now):
                    yield session.id
            elif now > session.lost_at + _HIDDEN_SECONDS:
                yield session.id

    def silent(self, allowed: Mapping[bytes, float]) -> Iterator[tuple[bytes, float]]:
        """The members that have been silent for longer than they may. Call it four times a second."""
        for session in list(self._by_id.values()):
            session.patience, connection = allowed.get(session.id, session.patience), session.connection
            session.settle_probe(is_urgent=False)
            if connection is not None and session.owed:
                session.owed = 0
                self._listener.send(connection, pack(("got", session.received)))
            traffic = None if connection is None else self._listener.traffic(connection)
            has_stopped = session.pulse.has_stopped(traffic, session.patience, is_connected=connection is not None)
            # One that has been put out may only be frozen, and must hear of that when it thaws.
            if has_stopped and (session.id in allowed or connection is None):
                yield session.id, session.patience

    def close(self) -> None:
        for session in self._by_id.values():
            session.stop_probing()

    def _resume(self, connection: bytes, token: bytes, their_count: int) -> None:
        session = self._by_token.get(token)
        missed = [] if session is None else session.missed(their_count)
        self._listener.send(connection, pack(("resumed", None if session is None else session.received)))
        if session is not None:
            if session.connection is not None:
                del self._by_connection[session.connection]
                self._listener.hang_up(session.connection)
            self._absent.pop(session, None)
            session.stop_probing()
            session.pulse.beat()
            session.connection, self._by_connection[connection] = connection, session
            for data in missed:
                self._listener.send(connection, data)
