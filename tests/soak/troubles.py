"""The faults that happen inside a worker: signals whose handler raises, and allocations that fail."""

import enum
import random
import signal
import sys
import traceback

import tensorlink as tl
from tensorlink._calls.autograd import _RecvNode, _SendNode
from tensorlink._memory.pool import Pool
from tensorlink.remote.calls import _Remote

_ALARM_INTERVAL = 0.003
_SHARE_OF_FAILURES = 0.3
_CALLS = [tl.GroupClient.send, tl.GroupClient.recv, tl.RemoteModule.forward]
_INTERRUPTIBLE = {each.__code__ for each in [*_CALLS, _SendNode.backward, _RecvNode.backward, _Remote.backward]}


class Trouble(enum.IntEnum):
    NONE = 0
    SIGNALS = 1
    NO_MEMORY = 2
    RESETS = 3  # these two are the network's
    CUT = 4


class Interrupted(Exception):
    pass


class Troubles:
    """Made once in a worker's process, on its main thread."""

    def __init__(self, journal, seed):
        self._current = Trouble.NONE
        allocate, rng = Pool.allocate, random.Random(seed)

        def allocate_or_fail(pool, size):
            if self._current == Trouble.NO_MEMORY and rng.random() < _SHARE_OF_FAILURES:
                journal.write("allocation failed")
                raise MemoryError
            return allocate(pool, size)

        Pool.allocate = allocate_or_fail
        signal.signal(signal.SIGALRM, _interrupt)

    def switch_to(self, trouble):
        if trouble != self._current:
            self._current = trouble
            interval = _ALARM_INTERVAL if trouble == Trouble.SIGNALS else 0
            signal.setitimer(signal.ITIMER_REAL, interval, interval)


def _interrupt(*_):
    """Only inside a call, because the worker's own bookkeeping is not what is being tested."""
    if any(frame.f_code in _INTERRUPTIBLE for frame, _ in traceback.walk_stack(sys._getframe())):
        raise Interrupted
