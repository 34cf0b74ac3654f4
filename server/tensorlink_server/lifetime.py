"""A server that can tell when it is no longer needed."""

from .notices import Addressed
from .serving import GroupServer

POLL_INTERVAL = 0.2


class WatchedServer(GroupServer):
    has_had_members = False

    @property
    def is_empty(self) -> bool:
        return not self._matcher.groups

    def _send(self, outgoing: Addressed) -> None:
        # Noted on the serving thread, because a member can come and go between two polls.
        self.has_had_members |= not self.is_empty
        super()._send(outgoing)
