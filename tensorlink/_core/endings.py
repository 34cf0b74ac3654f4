"""The two ways in which others can end a member: by aborting its group, and by replacing it."""

from collections.abc import Callable

from tensorlink_server.wire.protocol import printable

from .._base.errors import listed
from .closing import Flush
from .effects import Abort
from .frames import ABORT
from .links import Links
from .step import Step


class Endings:
    has_ended = False  # and the server has forgotten us

    def __init__(self, step: Step, group: str, name: str, links: Links, new_flush: Callable[[], Flush]) -> None:
        self._step = step
        self._group = group
        self._name = name
        self._links = links
        self._new_flush = new_flush

    def on_abort(self, name: str, reason: str) -> None:
        if not self.has_ended and not self._links.leaving:
            self.has_ended = True
            # Passed on, so that the news spreads without a server, and arrives before our own goodbye.
            for peer in self._links.peers:
                peer.say(ABORT, name, reason)
            self._step.emit(Abort(f"{name!r} aborted group {self._group!r}: {printable(reason)}"))

    def on_put_out(self) -> None:
        """We say no goodbye, which a peer might hear before the server's notice, and take for a death."""
        if not self.has_ended and not self._links.leaving:
            self.has_ended = self._links.leaving = True
            text = f"the client {self._name!r} was replaced by a newer one of that name, made with replace=True"
            keys = listed(map(repr, self._new_flush().undelivered()))
            self._step.emit(Abort(text, f"{text}, before it had delivered its messages on {keys}" if keys else None))
