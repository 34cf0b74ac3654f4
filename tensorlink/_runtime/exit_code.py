"""A failing exit code for a process that has lost messages, where no call was left to raise that.

Python fixes the code before it runs its exit handlers, and does not tell them. `os._exit` in a handler would skip the
other handlers and the flushing of files. So the C library replaces the code, once Python has finished.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

has_lost = False
_chosen = 0  # the program's own code, which stands if it is not 0


@functools.cache
def watch() -> None:
    """Take note of the code that the program gives to `sys.exit`."""

    def note(code: Any) -> Any:
        global _chosen
        _chosen = code % 256 if isinstance(code, int) else 0
        return code

    sys.exit = _with_code(note, sys.exit)


def on_loss() -> None:
    global has_lost
    has_lost = True


def settle() -> None:
    """For the last of our exit handlers."""
    if not has_lost:
        return
    os._exit = _with_code(lambda code: code or 1, os._exit)  # which is how the forks of multiprocessing end
    libc = ctypes.CDLL(None)
    for function, argument in (libc["_exit"], _chosen or 1), (libc["fflush"], None):  # they run in reverse
        libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def _with_code(change: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def exit(status: Any = None) -> None:
        function(change(status))

    return exit


def _forget_in_child() -> None:
    global has_lost
    has_lost = False


os.register_at_fork(after_in_child=_forget_in_child)
