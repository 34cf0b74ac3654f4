"""Resets and cuts that a process inflicts on its own TCP sockets. They are real ones, and need Linux but not root."""

import contextlib
import ctypes
import os
import random
import socket
import struct
import time

from tensorlink_server.wire.addresses import Address
from tensorlink_server.wire.sockets import Dial

from .troubles import Trouble

_SHARE_OF_RESETS = 0.15  # of the connections, at each look
_ATTACH_FILTER, _DETACH_FILTER = 26, 27
_DROP = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # a packet filter that accepts no byte
_FILTER = struct.pack("HP", 1, ctypes.addressof(_DROP))
_NO_ADDRESS = bytes(16)  # connecting to it resets a connection


class Network:
    """Made once in a process. In a cut, no packet reaches the process, and what it dials never answers."""

    def __init__(self, journal, seed):
        self._journal, self._rng = journal, random.Random(seed)
        self._cut_at = None
        self._void = socket.create_server(("127.0.0.1", 0))
        self._void.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, _FILTER)
        void, dial = Address(*self._void.getsockname()), Dial.__init__

        def dial_or_vanish(new, context, address, *rest):
            dial(new, context, address if self._cut_at is None else void, *rest)

        Dial.__init__ = dial_or_vanish

    def follow(self, trouble):
        """Call it many times a second."""
        if trouble == Trouble.CUT:
            self._cut()
        elif self._cut_at is not None:
            self._mend()
        if trouble == Trouble.RESETS:
            self._reset_some()

    def _cut(self):
        self._cut_at = self._cut_at or time.monotonic()
        for each in self._sockets():
            each.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, _FILTER)

    def _mend(self):
        began, self._cut_at = self._cut_at, None
        for each in self._sockets():
            with contextlib.suppress(FileNotFoundError):  # it is newer than the last look
                each.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)
        self._journal.write("mended", seconds=time.monotonic() - began)

    def _reset_some(self):
        for each in self._sockets():
            if self._rng.random() < _SHARE_OF_RESETS and _is_connected(each):
                ctypes.CDLL(None).connect(each.fileno(), _NO_ADDRESS, len(_NO_ADDRESS))
                self._journal.write("reset")

    def _sockets(self):
        """Copies, since a descriptor may be closed and reused at any moment."""
        for fd in map(int, os.listdir("/proc/self/fd")):
            try:
                if not os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                    continue
                copy = os.dup(fd)
            except OSError:
                continue
            try:
                each = socket.socket(fileno=copy)
            except OSError:
                os.close(copy)
                continue
            with each:
                if each.family == socket.AF_INET and each.getsockname() != self._void.getsockname():
                    yield each


def _is_connected(each):
    with contextlib.suppress(OSError):
        return each.getpeername()
