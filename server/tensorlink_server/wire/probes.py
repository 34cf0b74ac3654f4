"""Asking a host whether a process still listens on a port.

A connection ends in the same way whether its process has died or the network has reset it. But the host of a dead
process refuses a new one at once, and a network that is cut says nothing, or something else.
"""

import errno
import select
import socket

from .addresses import Address

OPEN, REFUSED, UNANSWERED = "open", "refused", "unanswered"


class Probe:
    """It never blocks. The address must be numeric."""

    def __init__(self, address: Address) -> None:
        self._socket: socket.socket | None = None
        try:
            self._socket = socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET)
            self._socket.setblocking(False)
            self._error = self._socket.connect_ex(address)
        except OSError as error:
            self._error = error.errno or errno.EIO

    def outcome(self) -> str:
        """As far as it is known by now."""
        if self._socket is not None and self._error == errno.EINPROGRESS:
            poller = select.poll()
            poller.register(self._socket, select.POLLOUT)
            if poller.poll(0):
                self._error = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # A port that closes resets the connections that it has let in and not accepted.
        return {0: OPEN, errno.ECONNRESET: OPEN, errno.ECONNREFUSED: REFUSED}.get(self._error, UNANSWERED)

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None


class Vigil:
    """Probes a port again and again, since a dying process may close it a moment after its connections."""

    _PATIENCE = 1.0  # for one probe

    def __init__(self, address: Address, now: float) -> None:
        self._address = address
        self._probe, self._began = Probe(address), now

    def finds_it_closed(self, now: float) -> bool:
        outcome = self._probe.outcome()
        if outcome is OPEN or (outcome is UNANSWERED and now > self._began + self._PATIENCE):
            self._probe.close()
            self._probe, self._began = Probe(self._address), now
        return outcome is REFUSED

    def close(self) -> None:
        self._probe.close()
