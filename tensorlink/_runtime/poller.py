"""The descriptors and rings that a client's threads sleep on, and the bells that wake them."""

import contextlib
import os
import select
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base.descriptor import Descriptor

if TYPE_CHECKING:
    from .._channel.native import Ring

Events = list[tuple[int, int]]

_ONE = (1).to_bytes(8, "little")
_ATTENDED_FROM = 64  # messages of a ring that the program has received between two turns of the background thread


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
        self._rings: dict[Ring, tuple[int, int]] = {}  # each with its event, whose number is no descriptor's
        self._all_rings: tuple[tuple[Ring, tuple[int, int]], ...] = ()  # a copy, for a thread without the lock
        self._poll: Callable[[float], Events]  # takes seconds
        self._dozer = select.poll()
        self._sets: list[Any]
        with contextlib.ExitStack() as resources:
            self.front = resources.enter_context(contextlib.closing(Bell()))
            self.back = resources.enter_context(contextlib.closing(Bell()))
            if hasattr(select, "epoll"):  # its cost does not grow with the number of peers
                epoll = resources.enter_context(select.epoll())
                self._poll, self._sets = epoll.poll, [epoll]
                self._dozer.register(epoll, select.POLLIN)
            else:
                plain = select.poll()
                self._poll, self._sets = lambda seconds: plain.poll(seconds * 1000), [plain, self._dozer]
            self._sets[0].register(self.front.fd, select.POLLIN)
            self._dozer.register(self.back.fd, select.POLLIN)
            self.close = resources.pop_all().close
        self.poll = self._poll

    def poll_unattended(self) -> Events:
        """Without the rings that the program is emptying faster than the background thread could."""
        events = self._poll(0)
        for ring, event in self._all_rings:
            if ring.taken < _ATTENDED_FROM and ring.has_data():
                events.append(event)
            ring.taken = 0
        return events

    def doze(self, seconds: float) -> None:
        """Sleep until `poll` would find something."""
        if seconds and self._arm():
            seconds = 0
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

    def watch_ring(self, ring: "Ring") -> int:
        self._rings[ring] = -id(ring), select.POLLIN
        self._all_rings, self.poll = tuple(self._rings.items()), self._poll_with_rings
        return -id(ring)

    def unwatch_ring(self, ring: "Ring") -> int:
        self._rings.pop(ring, None)
        self._all_rings = tuple(self._rings.items())
        return -id(ring)

    def _arm(self) -> bool:
        """A peer rings only for a thread that is about to sleep. True if there is no need to."""
        return any(ring.arm() for ring, _ in self._all_rings)

    def _poll_with_rings(self, seconds: float) -> Events:
        events = self._poll(0 if seconds and self._arm() else seconds)
        for ring, event in self._all_rings:
            if ring.has_data():
                events.append(event)
        return events
