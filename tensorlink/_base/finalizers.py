"""Acting when an object goes, without running Python code.

Python may run a signal's handler inside any Python function, and discards what a finalizer raises. So a `def __del__`
would swallow Ctrl-C. Ours are built-ins, which only put a task in a queue.
"""

import _thread  # a thread of `threading` would be listed among the program's own for as long as it kept a tensor
import contextlib
import operator
import os
import queue
import weakref
from collections.abc import Callable
from functools import partial

from .errors import log

Task = Callable[[], object]


class Finalizer:
    """Calls its `__del__`, which is a field and must be a built-in, when the last reference goes."""

    __slots__ = ("__del__",)
    __del__: Task


NOTHING: Task = int


def together(*built_ins: Task) -> Task:
    """A built-in that calls all of these, once."""
    return partial(list, map(operator.call, built_ins))


class Janitor(Finalizer):
    """A thread for the tasks of finalizers. It ends when nobody holds this object any more."""

    __slots__ = ("put", "__weakref__")

    def __init__(self) -> None:
        tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self.put: Callable[[Task], None] = tasks.put
        self.__del__ = partial(tasks.put, None)
        with contextlib.suppress(RuntimeError):  # the interpreter is ending, which frees everything anyway
            _thread.start_new_thread(_work, (tasks,))


_janitors: dict[int, "weakref.ref[Janitor]"] = {}  # by process, since a thread does not survive a fork


def janitor() -> Janitor:
    reference = _janitors.get(os.getpid())
    if reference is None or (one := reference()) is None:
        _janitors[os.getpid()] = weakref.ref(one := Janitor())
    return one


def _work(tasks: "queue.SimpleQueue[Task | None]") -> None:
    while (task := tasks.get()) is not None:
        try:
            task()
        except Exception:
            log.exception("cleaning up has failed")
        del task  # it may hold the janitor
