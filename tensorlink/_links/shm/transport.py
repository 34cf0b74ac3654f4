"""Makes shared-memory links, for pairs that turn out to be on one host."""

import contextlib

from ..._memory.holds import shared_memory_obstacle
from ..._memory.pool import Pool
from ..base import Handshake, Link, Transport
from ..reactor import Reactor
from .link import NAME, ShmLink
from .loans import Leftovers
from .meeting import UnixListener, descriptors_are_scarce, visit


class ShmTransport(Transport):
    name = NAME
    title = "shared memory"

    def __init__(self, loop: Reactor, private_pool: Pool) -> None:
        super().__init__(loop, Pool(shared=True))
        self._listeners: dict[bytes, UnixListener] = {}  # by link's id
        self._leftovers = Leftovers()

    @staticmethod
    def obstacle() -> str | None:
        return shared_memory_obstacle()

    def invite(self, link_id: bytes) -> None:
        with contextlib.suppress(OSError):  # the other end then finds nobody, and takes the next transport
            self._listeners[link_id] = UnixListener(link_id)

    def withdraw(self, link_id: bytes) -> None:
        if listener := self._listeners.pop(link_id, None):
            listener.close()

    def accept(self, handshake: Handshake, has_fallback: bool) -> Link:
        if has_fallback and descriptors_are_scarce():
            raise OSError("one of the peers has used half of its file descriptors; raise ulimit -n")
        pipes = visit(handshake.link_id, handshake.token)
        return ShmLink(self._loop, self.pool, pipes, handshake.tether, self._leftovers)

    def complete(self, handshake: Handshake) -> Link | None:
        listener = self._listeners.get(handshake.link_id)
        pipes = listener and listener.admit(handshake.token)
        return ShmLink(self._loop, self.pool, pipes, handshake.tether, self._leftovers) if pipes else None

    def trim(self) -> None:
        self._leftovers.sweep()

    def close(self) -> None:
        self._leftovers.close()
