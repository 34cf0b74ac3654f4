"""Two clients in one process: the sender's snapshot becomes the receiver's tensor."""

import os
from collections import deque
from collections.abc import Callable

from tensorlink_server.wire.protocol import MemberInfo, ProtocolError

from .._base.stats import Route
from .._memory.payload import EMPTY, Payload
from .._memory.pool import Pool
from .base import Link, Transport
from .reactor import Reactor

_in_this_process: dict[bytes, "LocalTransport"] = {}
os.register_at_fork(after_in_child=_in_this_process.clear)


class LocalTransport(Transport):
    name = "local"
    title = "a hand-over in one process"
    meets_over_tcp = False

    _own: MemberInfo | None = None

    def open(self, own: MemberInfo, on_link: Callable[[MemberInfo, Link], None]) -> None:
        self._own, self._on_link = own, on_link
        _in_this_process[own.id] = self

    def join_directly(self, other: MemberInfo) -> bool:
        own, neighbour = self._own, _in_this_process.get(other.id)
        if own is None or neighbour is None:
            return False
        if own.id <= other.id and not neighbour._loop.stopped:
            ours, theirs = LocalLink(self._loop, self.pool), LocalLink(neighbour._loop, neighbour.pool)
            LocalLink.join(ours, theirs)
            neighbour._loop.post(lambda: neighbour._on_link(own, theirs))
            self._on_link(other, ours)
        return True

    def close(self) -> None:
        if self._own is not None:
            _in_this_process.pop(self._own.id, None)


class LocalLink(Link):
    hands_over = True

    _other: "LocalLink"

    def __init__(self, loop: Reactor, pool: Pool) -> None:
        super().__init__(loop, pool, Route(LocalTransport.name))
        self._inbox: deque[tuple[bytes, Payload] | None] = deque()  # None is the end

    @staticmethod
    def join(one: "LocalLink", other: "LocalLink") -> None:
        one._other, other._other = other, one

    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        if not self.closed:
            self._other._put((frame, payload))

    def tidy(self) -> None:
        if self._other._loop.stopped:  # it closed before it had taken up its end
            self._put(None)

    def _put(self, item: tuple[bytes, Payload] | None) -> None:
        """Runs under the other client's lock, not ours."""
        if not self.closed:
            self._inbox.append(item)
            self._loop.post(self._read)

    def _read(self) -> None:
        try:
            while self._inbox and not self.closed:
                item = self._inbox.popleft()
                if item is None:
                    self.break_off()
                else:
                    self._on_frame(*item)
        except ProtocolError as error:
            self._fail_to_read(error)

    def _release(self) -> None:
        self._inbox.clear()
        self._other._put(None)
