"""The conversation with a server that has admitted us, through any number of connections."""

from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from tensorlink_server.wire.backlog import Backlog
from tensorlink_server.wire.liveness import Pulse
from tensorlink_server.wire.protocol import ControlMessage, pack, unpack
from tensorlink_server.wire.sockets import Dial

from .._base.errors import log
from .._links.zmq.connections import Dialled
from .._links.zmq.redial import Redial
from .loop import Loop

_TURNED_AWAY_SECONDS = 1.0  # by a port forward, say, that has no server behind it any more


class ServerSession:
    """It ends if the server has died, has forgotten us, or has been silent for too long. Then we must join anew."""

    _token: bytes | None = None
    _redial: Redial | None = None

    def __init__(
        self,
        loop: Loop,
        connection: Dialled,
        dial: Callable[[int], Dial],
        patience: float,
        on_notice: Callable[[ControlMessage], object],
        on_end: Callable[[], object],
    ) -> None:
        self._loop, self._dial, self._patience = loop, dial, patience
        self._on_notice, self._on_end = on_notice, on_end
        self._port = connection.dial.remote
        self._backlog: Backlog[bytes] = Backlog()
        self._pulse = Pulse()
        self._lost_at = 0.0
        self._attach(connection)

    def send(self, message: ControlMessage) -> None:
        self._backlog.keep(data := pack(message))
        self._write(data)

    def tidy(self) -> None:
        connection = self._connection
        traffic = None if connection is None else connection.traffic()
        if self._pulse.has_stopped(traffic, self._patience, connection is not None):
            self._on_end()
        elif connection is not None:
            if self._backlog.owed and self._token is not None:
                self._backlog.owed = 0
                self._write(pack(("got", self._backlog.received)))
            (self._dial_again if self._pulse.is_faint else self._stop_dialling)()

    def close(self) -> None:
        self._detach()
        self._stop_dialling()

    def _write(self, data: bytes) -> None:
        if self._connection is not None:
            self._connection.send(data)

    def _attach(self, connection: Dialled) -> None:
        self._connection: Dialled | None = connection
        self._pulse.beat()
        connection.on_readable, connection.on_end = partial(self._read, connection, self._act_on), self._on_lost

    def _detach(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection, self._lost_at = None, monotonic()

    def _read(self, connection: Dialled, act: Callable[[Any], object]) -> None:
        try:
            act(unpack(connection.read()))
        except (TypeError, ValueError, LookupError) as error:
            log.warning("the server at %s sent a malformed message: %r", self._port, error)
            self._on_end()

    def _act_on(self, notice: ControlMessage) -> None:
        if notice[0] == "session":
            self._token = notice[1]
        elif notice[0] == "got":
            self._backlog.on_ack(notice[1])
        else:
            self._backlog.received, self._backlog.owed = self._backlog.received + 1, 1
            self._on_notice(notice)

    def _on_lost(self) -> None:
        self._detach()
        if self._token is None:
            self._on_end()
        else:
            self._dial_again()

    def _dial_again(self) -> None:
        if self._redial is None and self._token is not None:
            self._redial = Redial(self._loop, self._dial, self._greet, self._on_failure, self._pulse.round_trip)
            self._redial.dial()

    def _stop_dialling(self) -> None:
        if self._redial is not None:
            self._redial.cancel()
            self._redial = None

    def _greet(self, connection: Dialled) -> None:
        self._detach()
        connection.on_readable = partial(self._read, connection, self._on_answer)
        connection.send(pack(("resume", self._token, self._backlog.received)))

    def _on_answer(self, answer: ControlMessage) -> None:
        missed = self._backlog.missed(answer[1]) if answer[0] == "resumed" and answer[1] is not None else None
        if missed is None or self._redial is None or (connection := self._redial.take()) is None:
            self._on_end()
            return
        self._stop_dialling()
        self._attach(connection)
        connection.send(*missed)

    def _on_failure(self, failure: Dial | OSError) -> None:
        if self._connection is None and isinstance(failure, Dial) and self._redial and self._port:
            is_turned_away = failure.connected and failure.ended and monotonic() > self._lost_at + _TURNED_AWAY_SECONDS
            if is_turned_away or self._redial.finds_closed(self._port):
                self._on_end()
