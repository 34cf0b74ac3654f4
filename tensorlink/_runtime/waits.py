"""Waits that explain themselves. A short one pays nothing for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from tensorlink_server.wire.protocol import MemberInfo, Wait, describe_wait, printable

from .._base.errors import LinkTimeout, log
from .._loop.loop import Loop
from .._protocol.outboxes import Outboxes
from .._torch import span
from .membership import Membership

WARN_AFTER = 10.0

_REPORT_AFTER = 0.1  # a wait that has lasted this long is shown to the server
_EXPLAIN_FROM = 0.05  # shorter time limits are polls, which must not wait for an explanation
_EXPLANATION_TIMEOUT = 0.25
_ENTRIES_REPORTED = 256


@dataclass
class Blocked:
    """What a call is waiting for, as far as this client knows."""

    kind: str
    key: str
    peers: Sequence[MemberInfo] = ()
    notes: Sequence[str] = ()

    @property
    def wait(self) -> Wait:
        return Wait(self.kind, self.key, tuple(info.id for info in self.peers[:_ENTRIES_REPORTED]))

    def __str__(self) -> str:
        names = ", ".join(repr(info.name) for info in self.peers[:8]) + ", ..." * (len(self.peers) > 8)
        preposition = "from" if self.kind in ("recv", "gradient") else "by"
        return describe_wait(self.wait) + (f" {preposition} {names}" if names else "")


Describe = Callable[[], Blocked]


class Waits:
    def __init__(
        self,
        name: str,
        loop: Loop,
        membership: Membership,
        outboxes: Outboxes,
        explain_missing_link: Callable[[MemberInfo], str | None],
    ) -> None:
        self._explain_missing_link = explain_missing_link
        self._name = name
        self._loop = loop
        self._membership = membership
        self._outboxes = outboxes
        self._long: dict[object, tuple[Describe, float]] = {}
        self._reported: object = ([], [])

    def until(
        self,
        ready: Callable[[], object],
        timeout: float,
        describe: Describe,
        grace: Callable[[], bool] = bool,
    ) -> None:
        """Wait for `ready()`, or raise `LinkTimeout`. The limit stretches for as long as `grace()` holds."""
        began = monotonic()
        with span("wait", lambda: describe().key):
            if not self._loop.wait(ready, began + min(timeout, _REPORT_AFTER)):
                self._wait_longer(ready, began, timeout, describe, grace)

    def report(self) -> None:
        """Bring the server's view of our long waits and our backlogs up to date."""
        waits = [(describe().wait, began) for describe, began in self._long.values()][:_ENTRIES_REPORTED]
        busy = [(box.key, box.unread, box.unread_bytes) for box in self._outboxes.boxes.values() if box.unread]
        backlogs = busy[:_ENTRIES_REPORTED]
        if (waits, backlogs) != self._reported:
            self._reported = waits, backlogs
            self._membership.tell("report", [(wait, monotonic() - began) for wait, began in waits], backlogs)

    def restore(self) -> None:
        self._reported = ([], [])

    def _wait_longer(
        self,
        ready: Callable[[], object],
        began: float,
        timeout: float,
        describe: Describe,
        grace: Callable[[], bool],
    ) -> None:
        wait, entry = self._loop.wait, object()
        try:
            if timeout > _REPORT_AFTER:
                self._long[entry] = describe, began
                self.report()
                if timeout > WARN_AFTER and not wait(ready, began + WARN_AFTER):
                    text = self._explain(ready, describe, ask_server=True)
                    if not ready():
                        log.warning("%r has waited %g s for %s", self._name, WARN_AFTER, text)
                if wait(ready, began + timeout):
                    return
            while grace() and not ready():
                wait(lambda: ready() or not grace(), monotonic() + _REPORT_AFTER)
            text = "" if ready() else self._explain(ready, describe, ask_server=timeout >= _EXPLAIN_FROM)
            if not ready():
                raise LinkTimeout(f"{self._name!r} timed out after {timeout:g} s waiting for {text}")
        finally:
            if self._long.pop(entry, None):
                self.report()

    def _explain(self, ready: Callable[[], object], describe: Describe, ask_server: bool) -> str:
        membership, blocked = self._membership, describe()
        notes = [*blocked.notes, *filter(None, map(self._explain_missing_link, blocked.peers[:8]))]
        if not membership.online and blocked.kind != "server":
            notes.append(f"The server at {membership.address} is out of reach, so nothing new can be matched.")
        elif ask_server and blocked.kind != "server":
            request = membership.ask("explain", blocked.wait)
            try:
                self._loop.wait(lambda: request.answered or ready(), monotonic() + _EXPLANATION_TIMEOUT)
            finally:
                membership.forget(request)
            notes += map(printable, request.answer or ())
        return " ".join([f"{blocked}.", *notes])
