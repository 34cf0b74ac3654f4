"""How a sender finds the receiver of a new key: by asking the server, unless the receiver has announced itself.

With a key for each step, a receiver tells its last sender which key it is claiming, and then that it has it. The
sender saves a lookup, and tells the server of such keys later, in batches.
"""

from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from .._base.keys import ANNOUNCEMENT_SECONDS
from .._loop.loop import Task
from .peer import Peer

_ANNOUNCEMENTS_KEPT = 256
_BATCH_SECONDS = 0.01


class _Announcement(NamedTuple):
    peer: Peer
    granted: bool
    heard_at: float


class Lookups:
    def __init__(self, tell_server: Callable[..., None], call_later: Callable[[float, Task], None]) -> None:
        self.expects_announcement = False
        self._tell_server = tell_server
        self._call_later = call_later
        self._announced: dict[str, _Announcement] = {}
        self._untold: dict[str, Peer | None] = {}  # keys in use, each with its receiver if that has announced itself

    def begin(self, key: str) -> Peer | None:
        """The key's receiver, if that is known already."""
        news = self._announced.pop(key, None)
        if news is None or news.peer.loss is not None or monotonic() - news.heard_at > ANNOUNCEMENT_SECONDS:
            self.expects_announcement = False
            self.ask(key)
            return None
        if not self._untold:
            self._call_later(_BATCH_SECONDS, self.tell_batch)
        self._untold[key] = receiver = news.peer if news.granted else None
        return receiver

    def ask(self, key: str) -> None:
        self._tell_server("want", key)

    def on_announcement(self, peer: Peer, key: str, granted: bool, in_use: bool) -> None:
        self.expects_announcement = True
        if not in_use:
            self._announced[key] = _Announcement(peer, granted, monotonic())
            if len(self._announced) > _ANNOUNCEMENTS_KEPT:
                del self._announced[next(iter(self._announced))]
        elif granted and key in self._untold:
            self._untold[key] = peer

    def forget(self, keys: list[str]) -> None:
        """The server keeps a key with its receiver for as long as any sender has not done this."""
        self.tell_batch()
        self._tell_server("unwant", keys)

    def tell_batch(self) -> None:
        if self._untold:
            untold, self._untold = self._untold, {}
            self._tell_server("use", [(key, peer and peer.info.id) for key, peer in untold.items()])
