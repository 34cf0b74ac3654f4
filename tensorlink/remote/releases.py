"""Tells a service what it may forget: the graphs of dropped results, and what it keeps for dropped modules."""

import contextlib
import itertools
import sys
import threading
import time
from functools import partial

from .._base.errors import TensorlinkError
from .._base.finalizers import NOTHING, Finalizer, Task, janitor, together
from .._client import GroupClient
from .messages import RELEASE, Head, write_request

_PATIENCE = 0.1  # how long the news waits for a request to ride on

_numbers = itertools.count(1)


class Releases:
    def __init__(self, key: str, client: GroupClient) -> None:
        self._key = key
        self._client = client
        self.numbers: dict[int, None] = {}  # each stays until it has surely arrived, as a second release does no harm
        self._is_due = threading.Lock()  # held while a thread is on its way to send them

    def finalizer(self, number: int) -> Task:
        return together(partial(self.numbers.setdefault, number), partial(janitor().put, self._schedule))

    def confirm(self, numbers: list[int]) -> None:
        for number in numbers:
            self.numbers.pop(number, None)

    def _schedule(self) -> None:
        if self.numbers and not sys.is_finalizing() and self._is_due.acquire(blocking=False):
            try:
                threading.Thread(target=self._send_soon, name=f"tensorlink-release-{self._key}", daemon=True).start()
            except RuntimeError:  # no thread is to be had, so they wait for the next request
                self._is_due.release()

    def _send_soon(self) -> None:
        time.sleep(_PATIENCE)
        self._is_due.release()
        if numbers := list(self.numbers):
            with contextlib.suppress(TensorlinkError):  # the client has ended, and the service has noticed
                # If it cannot leave at once, the owner may have gone, and `close` would wait for another.
                if not self._client.request(self._key, write_request(Head(RELEASE), 0, (), {}, numbers)).cancel():
                    self.confirm(numbers)


class RemoteRef(Finalizer):
    """The service keeps what has this number for as long as this object lives. Make it before the request."""

    __slots__ = ("number", "_release")

    def __init__(self, releases: Releases, is_released: bool = False) -> None:
        self.number = number = next(_numbers)
        self._release = releases.finalizer(number)
        self.is_released = is_released

    @property
    def is_released(self) -> bool:
        """Whether the service is known to keep nothing."""
        return self.__del__ is NOTHING

    @is_released.setter
    def is_released(self, is_released: bool) -> None:
        self.__del__ = NOTHING if is_released else self._release

    def release(self) -> None:
        self.__del__()
        self.__del__ = NOTHING
