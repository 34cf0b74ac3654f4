"""Holds back a sender whose messages pile up, because their receiver reads past them in search of another tag.

The client's credit does not cover those, and a receiver cannot stop reading, since the message that it wants may be the
next. So it says that it is full. Until it has room again, a send to it ends only when it has been received, as in gloo.
"""

import contextlib
import itertools
import threading
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from .._base.errors import TensorlinkError
from .._calls.receive import RecvHandle
from .._calls.send import SendHandle
from ._client import PENDING_BYTES, RankClient

_FULL, _ROOM = -1, -2  # any other word is the serial number of a message that has been received
_LISTEN_BYTES = 1 << 20  # what a rank sends between two looks for a word
_OVERHEAD_BYTES = 1 << 10  # of each message


class Backpressure:
    """The receiver's side. Its caller has a lock."""

    def __init__(self, client: RankClient) -> None:
        self._client = client
        self._bytes: Counter[int] = Counter()
        self._is_full: dict[int, bool] = {}

    def add(self, source: int, message: torch.Tensor) -> None:
        self._bytes[source] += message.nbytes + _OVERHEAD_BYTES
        if self._bytes[source] > PENDING_BYTES and not self._is_full.get(source) and source != self._client.place:
            self._is_full[source] = True
            self._say(source, _FULL)

    def remove(self, source: int, message: torch.Tensor) -> None:
        self._bytes[source] -= message.nbytes + _OVERHEAD_BYTES
        if self._is_full.get(source) and self._bytes[source] <= PENDING_BYTES // 2:
            self._is_full[source] = False
            self._say(source, _ROOM)

    def on_received(self, source: int, serial: int) -> None:
        if serial and self._is_full.get(source):
            self._say(source, serial)

    def close(self) -> None:
        """A sender that has left without hearing a word has missed nothing."""
        for source in list(self._is_full):
            self._client.discard(_key(self._client.place, source))

    def _say(self, source: int, word: int) -> None:
        with contextlib.suppress(TensorlinkError):  # it has gone, which is no fault of the receive in hand
            self._client.isend(_key(self._client.place, source), word)


class Throttle:
    """The sender's side."""

    def __init__(self, client: RankClient) -> None:
        self._client = client
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._sent: Counter[int] = Counter()
        self._words: dict[int, RecvHandle] = {}
        self._full: set[int] = set()
        self._open: defaultdict[int, set[int]] = defaultdict(set)

    def issue(self, peer: int, tensor: torch.Tensor) -> int:
        """The serial number of a message that is about to be sent. It is 0 unless the peer is full."""
        self._sent[peer] += tensor.nbytes + _OVERHEAD_BYTES
        if self._sent[peer] < _LISTEN_BYTES and peer not in self._full:
            return 0
        with self._lock:
            self._sent[peer] = 0
            if peer not in self._words:
                self._words[peer] = self._client.irecv(_key(peer, self._client.place))
            self._catch_up(peer)
            if peer not in self._full:
                return 0
            self._open[peer].add(serial := next(self._numbers))
            return serial

    def is_open(self, peer: int, serial: int) -> bool:
        return serial in self._open[peer]

    def wait(self, peer: int, serial: int, timeout: float) -> None:
        while True:
            with self._lock:
                if not self.is_open(peer, serial):
                    return
                handle = self._words[peer]
            self._listen(peer, handle, timeout)

    def close(self) -> None:
        """So that the client does not warn of unread words."""
        for peer in list(self._words):
            with contextlib.suppress(TensorlinkError):
                self._catch_up(peer)

    def _catch_up(self, peer: int) -> None:
        while (handle := self._words[peer]).done():
            self._listen(peer, handle, 0)

    def _listen(self, peer: int, handle: RecvHandle, timeout: float) -> None:
        word = handle.wait(timeout)
        with self._lock:
            if self._words[peer] is not handle:
                return
            self._words[peer] = self._client.irecv(_key(peer, self._client.place))
            if word == _FULL:
                self._full.add(peer)
            elif word == _ROOM:
                self._full.remove(peer)
                self._open[peer].clear()
            else:
                self._open[peer].discard(word)


class HeldSend(NamedTuple):
    """Stands in for the handle of a send that has a serial number."""

    handle: SendHandle
    throttle: Throttle
    peer: int
    serial: int

    def done(self) -> bool:
        return self.handle.done() and not self.throttle.is_open(self.peer, self.serial)

    def wait(self, timeout: float = 0) -> None:
        self.handle.wait(timeout)
        self.throttle.wait(self.peer, self.serial, timeout)

    def cancel(self) -> bool:
        return self.handle.cancel()


def _key(receiver: int, sender: int) -> str:
    return f"backpressure {receiver}>{sender}"
