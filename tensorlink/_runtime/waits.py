"""Waiting for operations, on a thread or under asyncio. A long wait explains itself, and a short one pays nothing."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from time import monotonic
from typing import TYPE_CHECKING

from tensorlink_server.wire.protocol import MemberInfo, printable

from .._base.errors import LinkTimeout, TensorlinkError, log
from .._core.core import Core
from .._core.operation import ENTRIES_REPORTED, PEERS_NAMED, Blocked, Operation
from .._core.server import Question
from .._torch import span
from .loop import Loop

if TYPE_CHECKING:
    from .member import Member

MOMENT = 0.01  # for this long, a wait pays for nothing but its sleep
WARN_AFTER = 10.0

_REPORT_AFTER = 0.1  # a wait that has lasted this long is shown to the server
_EXPLAIN_FROM = 0.05  # shorter time limits are polls, which must not wait for an explanation
_EXPLANATION_TIMEOUT = 0.25
_GRACE_INTERVAL = 0.01

Deadlines = Generator[float, None, None]  # the waiter sleeps until each, or until it is woken


class _Waiter:
    """A thread or a task that waits for any of some operations."""

    __slots__ = ("operations", "timeout", "wake", "grace", "began", "is_over")

    def __init__(
        self,
        operations: Sequence[Operation],
        timeout: float,
        began: float,
        wake: Callable[..., object],
        grace: Callable[[], bool] = bool,
    ) -> None:
        self.operations = operations
        self.timeout = timeout
        self.wake = wake
        self.grace = grace
        self.began = began
        self.is_over = False

    def __call__(self, _: Operation) -> None:
        self.is_over = True
        self.wake()

    def attach(self) -> None:
        for operation in self.operations:
            operation.callbacks.append(self)
            self.is_over |= operation.done

    def detach(self) -> None:
        """Needs no lock."""
        for operation in self.operations:
            if self in operation.callbacks:
                operation.callbacks.remove(self)

    def until(self, deadline: float) -> Deadlines:
        while not self.is_over and monotonic() < deadline:
            yield deadline


class Waits:
    def __init__(self, member: "Member", loop: Loop, explain_missing_link: Callable[[MemberInfo], str | None]) -> None:
        self._member = member
        self._loop = loop
        self._explain_missing_link = explain_missing_link
        self._long: dict[_Waiter, None] = {}
        self._is_report_due = False

    def wait(
        self, operations: Sequence[Operation], timeout: float, began: float = 0.0, grace: Callable[[], bool] = bool
    ) -> None:
        """Sleep until one of them is done, or raise `LinkTimeout`. The limit stretches while `grace()` holds."""
        loop, first, began = self._loop, operations[0], began or monotonic()
        with span("wait", lambda: self._member.read(Core.describe, first).key):
            # This thread sees most completions itself, as it reads the sockets, and so needs no callback at first.
            deadline = began + min(timeout, MOMENT)
            while len(operations) == 1 and not first.done:
                loop.sleep(deadline)
                if not first.done and monotonic() >= deadline:
                    break
            if not first.done:
                wait = _Waiter(operations, timeout, began, loop.changed, grace)
                try:
                    for deadline in self._wait_longer(wait):
                        loop.sleep(deadline)
                finally:
                    self._end(wait)

    async def wait_async(self, operation: Operation, timeout: float) -> None:
        """The same for a task, while the background thread reads the sockets. Needs no lock."""
        event_loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object = None) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                event_loop.call_soon_threadsafe(woken.set)

        def advance() -> float | None:
            self._loop.check()
            return next(remaining, None)

        wait = _Waiter([operation], timeout, monotonic(), wake)
        remaining = self._wait_longer(wait)
        try:
            self._loop.on_halt[wake] = None
            while (deadline := self._loop.call(advance)) is not None:
                alarm = event_loop.call_later(min(deadline - monotonic(), 3600), woken.set)
                try:
                    await woken.wait()
                finally:
                    alarm.cancel()
                woken.clear()
        finally:
            self._loop.on_halt.pop(wake, None)
            self._end(wait)

    def briefly(self, operation: Operation, seconds: float) -> bool:
        """Wait without explanation or error, even on a member that takes no more calls. True if it is done."""
        wait = _Waiter([operation], seconds, monotonic(), self._loop.changed)
        try:
            wait.attach()
            for deadline in wait.until(wait.began + seconds):
                self._loop.sleep(deadline, despite_halt=True)
        except TensorlinkError:
            if not self._loop.stopped:  # else another thread has closed the client, and nothing more will happen
                raise
        finally:
            wait.detach()
        return operation.done

    @contextlib.contextmanager
    def shown(self, blocked: Blocked) -> Iterator[None]:
        """Have the server show one long wait, for a caller that makes many short ones. Needs no lock."""
        wait = _Waiter([Question(0, ("",), blocked, False)], 0, monotonic(), self._loop.changed)

        def begin() -> None:
            self._long[wait] = None
            self._report_soon()

        try:
            self._loop.call(begin)
            yield
        finally:
            self._end(wait)

    def report(self) -> None:
        """Bring the server's view of our long waits and our backlogs up to date."""
        self._is_report_due = False
        oldest = list(self._long)[:ENTRIES_REPORTED]  # copied in one piece, since `_end` takes no lock
        entries = ((operation, wait.began) for wait in oldest for operation in wait.operations)
        member = self._member
        waits = [(self._describe(each).wait, began) for each, began in islice(entries, ENTRIES_REPORTED)]
        member.step(Core.report, waits)

    def _end(self, wait: _Waiter) -> None:
        """Needs no lock."""
        wait.detach()
        if wait in self._long:
            del self._long[wait]
            self._report_soon()

    def _report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            self._loop.post(self.report)

    def _wait_longer(self, wait: _Waiter) -> Deadlines:
        """The course of a wait that did not end at once. It ends when the wait is over, or raises."""
        name, timeout = self._member.settings.name, wait.timeout
        self._loop.check()
        wait.attach()
        self._member.step(Core.watch, *wait.operations)
        yield from wait.until(wait.began + min(timeout, _REPORT_AFTER))
        if timeout > _REPORT_AFTER and not wait.is_over:
            self._long[wait] = None
            self._report_soon()
            if timeout > WARN_AFTER:
                yield from wait.until(wait.began + WARN_AFTER)
                text = yield from self._explain(wait, ask_server=True)
                if not wait.is_over:
                    if self._member.read(Core.is_online):
                        text += f" To see the whole job, run on {socket.gethostname()}: {self._member.status_command()}"
                    log.warning("%r has waited %g s for %s", name, WARN_AFTER, text)
            yield from wait.until(wait.began + timeout)
        while not wait.is_over and self._has_grace(wait):
            yield monotonic() + _GRACE_INTERVAL
        text = yield from self._explain(wait, ask_server=timeout >= _EXPLAIN_FROM)
        if not wait.is_over:
            raise LinkTimeout(f"{name!r} timed out after {timeout:g} s waiting for {text}")

    def _has_grace(self, wait: _Waiter) -> bool:
        now = monotonic()
        return wait.grace() or any(self._member.read(Core.is_matching, each, now) for each in wait.operations)

    def _explain(self, wait: _Waiter, ask_server: bool) -> Generator[float, None, str]:
        if wait.is_over:
            return ""
        member = self._member
        blocks = [self._describe(each) for each in wait.operations[:ENTRIES_REPORTED]]
        named = blocks[:PEERS_NAMED]
        notes = [note for blocked in named for note in blocked.notes]
        notes += map(self._why_unreachable, [peer for blocked in named for peer in blocked.unreachable][:PEERS_NAMED])
        if blocks[0].kind != "server" and not member.read(Core.is_online):
            notes.append(f"The server at {member.server_address} is out of reach, so nothing new can be matched.")
        elif blocks[0].kind != "server" and ask_server:
            question = member.step(Core.ask, ("explain", tuple(blocked.wait for blocked in blocks)), False)
            question.callbacks.append(wait.wake)
            deadline = monotonic() + _EXPLANATION_TIMEOUT
            while not question.done and not wait.is_over and monotonic() < deadline:
                yield deadline
            notes += map(printable, question.answer or ())
        if (advice := member.settings.advice_when_alone) and member.read(lambda core: not core.peers):
            notes.append(advice)
        more = len(wait.operations) - len(named)
        subject = ", or ".join(map(str, named)) + (f", or any of {more} more" if more else "")
        return " ".join([f"{subject}.", *dict.fromkeys(notes)])

    def _describe(self, operation: Operation) -> Blocked:
        """As the core has it, with what the links know: who is unreachable, and whose bytes are still on their way."""
        blocked = self._member.read(Core.describe, operation)
        links = [(peer, self._member.read(Core.link_to, peer.id)) for peer in blocked.peers[:ENTRIES_REPORTED]]
        blocked = replace(blocked, unreachable=[peer for peer, link in links if link is None or link.is_resuming])
        for peer, link in links[:PEERS_NAMED]:
            if link is not None and not link.is_resuming and (transfer := link.transfer()):
                left = "" if transfer.left is None else f", with {transfer.left:,} bytes to go"
                note = (
                    f"Data is still transferring {'from' if transfer.incoming else 'to'} {peer.name!r} "
                    f"at {transfer.rate / 1000:,.0f} kB/s{left}."
                )
                return replace(blocked, notes=[*blocked.notes, note], is_transferring=True)
        return blocked

    def _why_unreachable(self, peer: MemberInfo) -> str:
        if missing := self._explain_missing_link(peer):
            return f"{peer.name!r} is unreachable so far. {missing}"
        return f"{peer.name!r} is unreachable: the connection to it has broken, and is being dialled again."
