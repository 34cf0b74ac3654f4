"""A set of descriptors that one thread sleeps on, with a bell to wake it."""

import contextlib
import select
import socket
import threading
from collections.abc import Callable
from typing import Any

Events = list[tuple[int, int]]


class Poller:
    def __init__(self) -> None:
        self.asleep = False
        self.poll: Callable[[float], Events]  # takes seconds
        self._poller: Any
        if hasattr(select, "epoll"):  # its cost does not grow with the number of peers
            self._poller = select.epoll()
            self.poll = self._poller.poll
        else:
            self._poller = select.poll()
            self.poll = lambda seconds: self._poller.poll(seconds * 1000)
        self._bell, self._rope = socket.socketpair()
        self._bell.setblocking(False)
        self._rope.setblocking(False)
        self._ringing = threading.RLock()  # re-entrant, because finalizers and signal handlers ring
        self.bell_fd = self._bell.fileno()
        self.watch(self.bell_fd, writable=False)

    def watch(self, fd: int, writable: bool) -> None:
        self._poller.register(fd, select.POLLOUT if writable else select.POLLIN)

    def unwatch(self, fd: int) -> None:
        self._poller.unregister(fd)

    def ring(self) -> None:
        with self._ringing, contextlib.suppress(OSError):
            self._rope.send(b"\0")

    def silence(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.recv(4096)

    def close(self) -> None:
        with self._ringing:
            self._bell.close()
            self._rope.close()
        if hasattr(self._poller, "close"):
            self._poller.close()
