"""Whose step a received value belongs to, for `client.backward`: the asyncio task's, or else the thread's."""

import asyncio
import threading
import weakref
from asyncio import _get_running_loop  # exported, and unlike its twin it raises nothing, which would be slow
from collections.abc import Hashable

from .handles import Handle


class _ThreadIdentity(threading.local):
    def __init__(self) -> None:
        self.identity = object()  # a thread's number may be used again


_thread = _ThreadIdentity()


def _running_task() -> "asyncio.Task[object] | None":
    return asyncio.current_task() if _get_running_loop() else None


def current_task() -> "weakref.ref[asyncio.Task[object]] | None":
    """Weakly, because a task may hold the handle that remembers it, and a dropped handle must go at once."""
    task = _running_task()
    return None if task is None else weakref.ref(task)


def current_owner(poster: "weakref.ref[asyncio.Task[object]] | None" = None) -> Hashable:
    """`poster` is the task that made the handle on which the value is being received."""
    task = _running_task()
    if task is None:
        return _thread.identity
    maker = None if poster is None else poster()
    return maker if maker is not None and maker is not task and _is_asyncios_own(task) else task


def _is_asyncios_own(task: "asyncio.Task[object]") -> bool:
    """`gather` and `wait_for` make a task only to await a handle, on behalf of the one that called them."""
    if isinstance(task.get_coro(), Handle):
        return True
    return any(frame.f_globals.get("__name__", "").startswith("asyncio.") for frame in task.get_stack(limit=1))
