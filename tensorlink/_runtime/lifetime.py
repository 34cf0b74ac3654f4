"""How a member ends: by `close()`, at exit, or because the program can no longer reach its client.

A member's own thread keeps it alive, so its references say nothing. What counts is its *hold*, which the client and
whatever else still needs the member refer to, and the member itself only weakly.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from functools import partial
from time import monotonic

from .._base.errors import TensorlinkError, log
from .._base.finalizers import NOTHING, Finalizer, janitor, together
from .._core.core import Core
from . import exit as at_exit
from . import exit_code
from .leaving import HASTY_FLUSH, flush, leave
from .member import Member

_HANDOVER_SECONDS = 2.0

dropped: dict["Lifetime", None] = {}  # those whose holds have gone, and that have yet to close


class Lifetime:
    """No method needs the lock, unless it says so."""

    member: Member  # once it has been made
    is_closed = False  # or closing
    _patience_ends = 0.0

    def __init__(self, release_server: Callable[[], None]) -> None:
        self._release_server = release_server
        self._closing = threading.RLock()
        self._has_ended = threading.Event()

    def new_hold(self) -> object:
        hold = _MemberHold()
        self.member.hold = weakref.ref(hold)
        hold.__del__ = together(partial(dropped.setdefault, self), partial(janitor().put, self._on_dropped))
        return hold

    def close(self, timeout: float, cause: str | None, ending: BaseException | None = None) -> None:
        """Raises what it could not deliver. That becomes a note on `ending` instead, so as not to bury that."""
        if self.member.is_inherited:
            return
        if at_exit.is_inside_a_call():  # closing here would wait for the very work that it has interrupted
            threading.Thread(target=self._close_and_log, args=(timeout, cause), daemon=False).start()
            return
        with self._closing:  # a second caller waits for the first
            problem = self.member.call(self._leave, timeout, cause)
        if problem is None:
            return
        if ending is None:
            raise problem
        ending.add_note(f"While {self.member.settings.name!r} was closing: {type(problem).__name__}: {problem}")
        self._log(problem)  # Python prints no note of a SystemExit, or of an exception that is caught
        if isinstance(ending, SystemExit) and not ending.code:
            ending.code = 1

    def await_handover(self, successor: Member, key: str) -> None:
        member = self.member
        if member.is_inherited:  # it closes in the parent, or not at all
            dropped.pop(self, None)
        elif member is not successor and member.is_in_group_of(successor) and member.read(Core.has_key, key):
            self._patience_ends = self._patience_ends or monotonic() + _HANDOVER_SECONDS
            self._has_ended.wait(self._patience_ends - monotonic())

    def _close_and_log(self, timeout: float, cause: str | None) -> None:
        try:
            self.close(timeout, cause)
        except TensorlinkError as error:
            self._on_unheard(error)

    def _on_unheard(self, problem: TensorlinkError) -> None:
        exit_code.on_loss()
        self._log(problem)

    def _log(self, problem: TensorlinkError) -> None:
        log.error("%r: %s", self.member.settings.name, problem)

    def _leave(self, timeout: float, cause: str | None) -> TensorlinkError | None:
        """Needs the lock."""
        if self.is_closed:
            return None
        self.is_closed = True
        try:
            return leave(self.member, timeout, cause)
        finally:
            try:
                self._release_server()
            finally:
                at_exit.unregister(self.member)  # last, so that exit waits for all of it
                if isinstance(hold := self.member.hold(), _MemberHold):
                    hold.__del__ = NOTHING
                self._has_ended.set()
                dropped.pop(self, None)

    def _on_dropped(self) -> None:
        """On the janitor's thread, which must not wait."""
        if self._has_ended.is_set():
            dropped.pop(self, None)
            return
        with contextlib.suppress(RuntimeError):  # no thread is to be had, so it closes at exit
            threading.Thread(target=self._close_dropped, name="tensorlink-close", daemon=True).start()

    def _close_dropped(self) -> None:
        """It delivers before it begins to close, so that exit can take over, and be quick after a failure."""
        cause = at_exit.failure_of_child()
        timeout = self.member.settings.round_trip_timeout if cause is None else HASTY_FLUSH
        if (problem := self.member.call(self._deliver, timeout, cause)) is None:
            self._close_and_log(0, cause)
            return
        self._on_unheard(problem)
        with contextlib.suppress(TensorlinkError):  # the same again
            self.close(0, cause)

    def _deliver(self, timeout: float, cause: str | None) -> TensorlinkError | None:
        """Needs the lock. The core advances only its newest flush, so this must not displace that of a close."""
        return None if self.is_closed else flush(self.member, timeout, cause)


class _MemberHold(Finalizer):
    __slots__ = ("__weakref__",)


def await_handover(member: Member, key: str) -> None:
    """Before a first use of a key. A dropped client closes in the background, but must seem to have closed at once."""
    if not at_exit.is_inside_a_call():
        for lifetime in list(dropped):
            lifetime.await_handover(member, key)
