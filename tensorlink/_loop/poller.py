"""The descriptors that a client's threads sleep on, and the bells that wake them."""

import contextlib
import os
import select
from collections.abc import Callable
from typing import Any

from .._base.descriptor import Descriptor

Events = list[tuple[int, int]]

_ONE = (1).to_bytes(8, "little")


class Bell:
    """Wakes one sleeping thread. Any thread, finalizer or signal handler may ring it."""

    def __init__(self) -> None:
        self.asleep = False
        self._ends: tuple[Descriptor, Descriptor] | None
        if hasattr(os, "eventfd"):
            both = Descriptor(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
            self._ends = both, both
        else:
            reader, writer = os.pipe()
            self._ends = Descriptor(reader), Descriptor(writer, "w")
            for fd in (reader, writer):
                os.set_blocking(fd, False)
        self.fd = self._ends[0].fileno()

    def ring(self) -> None:
        if (ends := self._ends) is not None:
            ends[1].write(_ONE)

    def silence(self) -> None:
        if (ends := self._ends) is not None:
            ends[0].read(4096)

    def close(self) -> None:
        self._ends = None  # closed with their last user, who must not write to a number that has been used again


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
