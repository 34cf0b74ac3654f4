"""The descriptors that a client's threads sleep on, and the bells that wake them."""

import contextlib
import io
import os
import select
import threading
from collections.abc import Callable
from typing import Any

Events = list[tuple[int, int]]

_ONE = (1).to_bytes(8, "little")


class Bell:
    """Wakes one sleeping thread. Any thread, finalizer or signal handler may ring it."""

    def __init__(self) -> None:
        self.asleep = False
        if hasattr(os, "eventfd"):
            self._reader = self._writer = io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
        else:
            ends = os.pipe()
            for fd in ends:
                os.set_blocking(fd, False)
            self._reader, self._writer = io.FileIO(ends[0]), io.FileIO(ends[1], "w")
        self.fd = self._reader.fileno()
        self._ringing = threading.RLock()  # so that a closed descriptor's number is not written to

    def ring(self) -> None:
        with self._ringing:
            if not self._writer.closed:
                self._writer.write(_ONE)

    def silence(self) -> None:
        self._reader.read(4096)

    def close(self) -> None:
        with self._ringing:
            self._reader.close()
            self._writer.close()


class Poller:
    """A waiting caller sleeps in `poll`, and the background thread in `doze`. Each has a bell of its own."""

    def __init__(self) -> None:
        self.poll: Callable[[float], Events]  # takes seconds
        self._dozer = select.poll()
        self._sets: list[Any]
        with contextlib.ExitStack() as resources:
            self.front = resources.enter_context(contextlib.closing(Bell()))
            self.back = resources.enter_context(contextlib.closing(Bell()))
            if hasattr(select, "epoll"):  # its cost does not grow with the number of peers
                epoll = resources.enter_context(select.epoll())
                self.poll, self._sets = epoll.poll, [epoll]
                self._dozer.register(epoll, select.POLLIN)
            else:
                plain = select.poll()
                self.poll, self._sets = lambda seconds: plain.poll(seconds * 1000), [plain, self._dozer]
            self._sets[0].register(self.front.fd, select.POLLIN)
            self._dozer.register(self.back.fd, select.POLLIN)
            self.close = resources.pop_all().close

    def doze(self, seconds: float) -> None:
        """Sleep until `poll` would find something."""
        if (self.back.fd, select.POLLIN) in self._dozer.poll(seconds * 1000):
            self.back.silence()

    def watch(self, fd: int, writable: bool) -> None:
        for each in self._sets:
            with contextlib.suppress(FileExistsError):
                each.register(fd, select.POLLOUT if writable else select.POLLIN)

    def unwatch(self, fd: int) -> None:
        for each in self._sets:
            with contextlib.suppress(FileNotFoundError, KeyError):
                each.unregister(fd)
