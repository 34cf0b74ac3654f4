"""Which forked processes still share this one's memory.

Each child inherits a witness: a System V segment that is marked for removal, so that it lasts exactly until the child
and all its descendants have ended or called exec. Unlike a pipe, it is no descriptor that the child could close.
"""

import ctypes
import errno
import math
import os
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from .mapping import MAP_FAILED, libc

_IPC_PRIVATE, _IPC_RMID, _IPC_STAT = 0, 0, 2


@dataclass(eq=False)
class Relative:
    """A process that has a copy of every block made before `count` reached its `number`."""

    number: float
    witness: int | None = None  # without one, it is never known to have gone
    address: int = 0  # of the witness, until the fork is over
    gone: bool = False


count = 0
relatives: list[Relative] = []
lock = threading.RLock()  # for changing how a region's pages are mapped
_regions: "weakref.WeakSet[Any]" = weakref.WeakSet()  # the shared ones
_shares_memory = False
_forking = threading.local()


def watch(region: Any) -> None:
    """Its `before_fork` will be called."""
    global _shares_memory
    with lock:
        _shares_memory = True
        _regions.add(region)


def heirs(born: int) -> tuple[Relative, ...]:
    """Those who inherited a block that is alive now, and was made when `count` was `born`."""
    return tuple(relative for relative in relatives[:] if relative.number > born)


def notice_exits() -> None:
    for relative in relatives[:]:
        if relative.witness is not None and _has_vanished(relative.witness):
            relative.gone = True
            _forget(relative)


def _has_vanished(witness: int) -> bool:
    failed = libc.shmctl(witness, _IPC_STAT, ctypes.create_string_buffer(256))
    return bool(failed) and ctypes.get_errno() in (errno.EINVAL, errno.EIDRM)


def _forget(relative: Relative) -> None:
    try:  # noqa: SIM105
        relatives.remove(relative)
    except ValueError:
        pass  # another thread was first


def _before_fork() -> None:
    _forking.child = None
    if not _shares_memory:
        return
    _forking.child = child = Relative(math.inf)  # it also gets what other threads make meanwhile
    relatives.append(child)
    with lock:
        for region in list(_regions):
            region.before_fork()
    notice_exits()
    witness = libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(1), 0o600)
    if witness >= 0:
        libc.shmat.restype = ctypes.c_void_p
        address = libc.shmat(witness, None, 0)
        libc.shmctl(witness, _IPC_RMID, None)
        if address != MAP_FAILED:
            child.address, child.witness = address, witness


def _after_fork_in_parent() -> None:
    global count
    if (child := _forking.child) is None:
        return
    child.number = count = count + 1
    if child.witness is not None:
        libc.shmdt(ctypes.c_void_p(child.address))
        return
    for relative in relatives[:]:  # the latest that never goes speaks for the earlier ones
        if relative.witness is None and relative.number < child.number:
            _forget(relative)


def _after_fork_in_child() -> None:
    global count, lock
    count, lock = count + 1, threading.RLock()
    relatives[:] = [Relative(count)]  # the parent


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
