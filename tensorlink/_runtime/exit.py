"""What becomes of open clients when the process ends or forks."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any

from tensorlink_server.wire.threads import on_service_thread

from .._base.errors import describe_failure, log
from .._core.core import Core
from .._torch import outside_graphs
from . import exit_code
from .leaving import HASTY_FLUSH, flush
from .member import Member

Closer = Callable[[float, str | None], None]

_open: dict[Member, Closer] = {}
_inherited: list[Member] = []  # kept, so that the parent's sockets are never finalized in a child
_child_hook: "multiprocessing.util.Finalize | None" = None
_cause_in_child: str | None = None
_MONITORING_TOOL = 4  # one of the two that are set aside for no kind of tool


def register(member: Member, close: Closer) -> None:
    global _child_hook
    _open[member] = close
    exit_code.watch()
    # The forked children of multiprocessing end without running atexit.
    if _child_hook is None or not _child_hook.still_active():
        _child_hook = multiprocessing.util.Finalize(None, _close_all, exitpriority=100)
        _watch_for_a_failing_child()
        # Before Python 3.12.4 a child runs its finalizers first, and only then waits for threads such as this one.
        if multiprocessing.util.is_exiting() and multiprocessing.parent_process() is not None:
            with contextlib.suppress(RuntimeError):  # it is too late for a thread
                threading.Thread(target=_close_all_after_threads, name="tensorlink-exit", daemon=False).start()


def unregister(member: Member) -> None:
    _open.pop(member, None)


def is_inside_a_call() -> bool:
    """Whether a finalizer has interrupted this thread in the middle of any client's work."""
    return on_service_thread() or any(member.is_inside() for member in list(_open))


def put_out_namesakes(newcomer: Member) -> None:
    """The server tells them too, but a program would not expect its old client to work for a moment longer."""
    for member in list(_open):
        is_namesake = member.is_in_group_of(newcomer) and member.settings.name == newcomer.settings.name
        if is_namesake and member.read(Core.stamp) < newcomer.read(Core.stamp):
            member.call(member.step_if_running, Core.on_put_out)


def failure_of_child() -> str | None:
    """What is ending this child of multiprocessing, which may drop its clients before its exit handlers run."""
    return _cause_in_child


def failure_cause(error: BaseException | None) -> str | None:
    """What to tell the peers about the exception that is ending a client, unless it means success."""
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return None
    return describe_failure(error)


def _watch_for_a_failing_child() -> None:
    """From Python 3.12.4 on, a child of multiprocessing has forgotten its exception when its exit handlers run."""
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring is None or multiprocessing.parent_process() is None:
        return
    run = getattr(multiprocessing.current_process().run, "__code__", None)

    @outside_graphs
    def on_unwind(code: object, offset: int, error: BaseException) -> None:
        global _cause_in_child
        if code is run:
            _cause_in_child = failure_cause(error)

    if monitoring.get_tool(_MONITORING_TOOL) is None:
        monitoring.use_tool_id(_MONITORING_TOOL, "tensorlink")
    if monitoring.get_tool(_MONITORING_TOOL) == "tensorlink":
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_UNWIND, on_unwind)
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.PY_UNWIND)


def _close_all() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    cause = failure_cause(sys.exc_info()[1] or uncaught) or _cause_in_child
    began = monotonic()

    def remaining(member: Member) -> float:
        return max(began + (HASTY_FLUSH if cause else member.settings.round_trip_timeout) - monotonic(), 0)

    try:
        # All deliver before any closes, since they may be sending to each other.
        for member in list(_open) if len(_open) > 1 else ():
            member.call(flush, member, remaining(member), cause)
    except KeyboardInterrupt as interruption:
        cause = describe_failure(interruption)
    for member, close in list(_open.items()):
        try:
            close(remaining(member), cause)
        except KeyboardInterrupt as interruption:
            cause = describe_failure(interruption)
            exit_code.on_loss()  # only a close that has something to deliver lasts long enough for that
        except Exception as error:
            log.error("at exit, %r: %s", member.settings.name, error)
            exit_code.on_loss()
    exit_code.settle()


def _close_all_after_threads() -> None:
    ours = threading.current_thread(), threading.main_thread()
    while busy := [each for each in threading.enumerate() if not each.daemon and each.is_alive() and each not in ours]:
        busy[0].join()
    _close_all()


def _disown_in_child() -> None:
    global _child_hook
    for member in _open:
        member.close_in_child()
    _inherited.extend(_open)
    _open.clear()
    _child_hook = None


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_in_child)
