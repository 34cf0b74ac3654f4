"""How a sender finds the receiver of a new key: by asking the server, unless the receiver has announced itself.

With a key for each step, a receiver tells its last sender which key it is claiming, and then that it has it. The
sender saves a lookup, and tells the server of such keys later, in batches.
"""

from typing import NamedTuple

from .peer import Peer
from .recent import put_recent
from .server import Server
from .step import Step

ANNOUNCEMENT_SECONDS = 5.0  # how long a sender may rely on an announcement

_ANNOUNCEMENTS_KEPT = 256
_BATCH_SECONDS = 0.01


class _Announcement(NamedTuple):
    peer: Peer
    granted: bool
    heard_at: float


class Lookups:
    def __init__(self, step: Step, server: Server) -> None:
        self._step = step
        self._server = server
        self._announced: dict[str, _Announcement] = {}
        self._untold: dict[str, Peer | None] = {}  # keys in use, each with its receiver if that has announced itself

    def begin(self, key: str) -> Peer | None:
        """The key's receiver, if that is known already."""
        step = self._step
        news = self._announced.pop(key, None)
        if news is None or news.peer.departure is not None or step.now - news.heard_at > ANNOUNCEMENT_SECONDS:
            self.ask(key)
            return None
        if not self._untold:
            step.later(_BATCH_SECONDS, self.tell_batch)
        receiver = news.peer if news.granted else None
        self._untold[key] = receiver
        return receiver

    def ask(self, key: str) -> None:
        self._server.tell("want", key)

    def on_announcement(self, peer: Peer, key: str, granted: bool, in_use: bool) -> None:
        step = self._step
        if not in_use:
            put_recent(self._announced, key, _Announcement(peer, granted, step.now), _ANNOUNCEMENTS_KEPT)
        elif granted and key in self._untold:
            self._untold[key] = peer

    def forget(self, keys: list[str]) -> None:
        """The server keeps a key with its receiver for as long as any sender has not done this."""
        self.tell_batch()
        self._server.tell("unwant", tuple(keys))

    def tell_batch(self) -> None:
        if self._untold:
            self._server.tell("use", tuple((key, peer and peer.info.id) for key, peer in self._untold.items()))
            self._untold = {}
