"""Tells a service what it may forget: the graphs of dropped results, and the gradients of dropped modules."""

import contextlib
import sys
import threading
import time
from collections import deque
from functools import partial

from .._base.errors import TensorlinkError
from .._base.finalizers import NOTHING, Finalizer, Task, janitor, together
from .._client import GroupClient
from .messages import RELEASE, Head, write_request

_PATIENCE = 0.1  # how long the news waits for a request to ride on


class Releases:
    def __init__(self, key: str, client: GroupClient) -> None:
        self._key = key
        self._client = client
        self._numbers: deque[int] = deque()
        self._is_due = threading.Lock()  # held while a thread is on its way to send them

    def finalizer(self, number: int) -> Task:
        """A built-in that does what `add` does."""
        return together(partial(self._numbers.append, number), partial(janitor().put, self._schedule))

    def add(self, *numbers: int) -> None:
        self._numbers.extend(numbers)
        self._schedule()

    def _schedule(self) -> None:
        if self._numbers and not sys.is_finalizing() and self._is_due.acquire(blocking=False):
            try:
                threading.Thread(target=self._send_soon, name=f"tensorlink-release-{self._key}", daemon=True).start()
            except RuntimeError:  # no thread is to be had, so they wait for the next request
                self._is_due.release()

    def take(self) -> list[int]:
        """Whoever cannot be sure to have delivered them adds them again, since a second release does no harm."""
        numbers = []
        if self._numbers:
            with contextlib.suppress(IndexError):  # other threads take and add meanwhile
                while True:
                    numbers.append(self._numbers.popleft())
        return numbers

    def _send_soon(self) -> None:
        time.sleep(_PATIENCE)
        self._is_due.release()
        if numbers := self.take():
            with contextlib.suppress(TensorlinkError):  # the client has ended, and the service has noticed
                # If it cannot leave at once, the owner may have gone, and `close` would wait for another.
                if self._client.request(self._key, write_request(Head(RELEASE, 0), (), {}, numbers)).cancel():
                    self._numbers.extend(numbers)


class Hold(Finalizer):
    """The service keeps what has this number for as long as the hold lives."""

    __slots__ = ("number", "_release")

    def __init__(self, releases: Releases, number: int, is_over: bool = False) -> None:
        self.number = number
        self._release = releases.finalizer(number)
        self.is_over = is_over

    @property
    def is_over(self) -> bool:
        """Whether the service is known to keep nothing."""
        return self.__del__ is NOTHING

    @is_over.setter
    def is_over(self, is_over: bool) -> None:
        self.__del__ = NOTHING if is_over else self._release

    def end(self) -> None:
        release, self.__del__ = self.__del__, NOTHING
        release()
