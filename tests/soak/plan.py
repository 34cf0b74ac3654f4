"""Who sends what to whom in a run, and the board on which the processes are given their orders."""

import ctypes
import enum
import time
from typing import NamedTuple

WORKERS = 8
TIMEOUT = 2.0
PEER_TIMEOUT = 1.5  # among all faults, so that freezes and cuts often outlast it
FIRST_PEER_TIMEOUT = 15.0  # before that, so that none does
POLL = 0.05
ASKED = -1

_ROUND = 1.0  # in each, every rally has the cores to itself for a solo, so that its replies come within a spin
_SOLO = 0.08


class Stream(NamedTuple):
    kind: str
    sender: int
    receiver: int | None = None  # None stands for all the other workers
    is_rally: bool = False  # it repeats a few layouts, over shared memory, between clients of its own

    @property
    def key(self):
        if self.kind in ("jobs", "tasks"):
            return self.kind
        key = f"{self.kind}/w{self.sender if self.receiver is None else self.receiver}"
        return f"rally/{key}" if self.is_rally else key


# Each worker hears two senders on one key, answers a third with gradients, and a fourth on per-step keys.
# It serves the calls of a fifth.
STREAMS = [
    Stream(kind, slot, (slot + distance) % WORKERS)
    for slot in range(WORKERS)
    for kind, distance in [("values", 1), ("values", 2), ("gradients", 3), ("steps", 5), ("calls", 6)]
]
# Each worker is at one end of one rally.
RALLIES = [
    Stream(kind, slot, slot + WORKERS // 2, is_rally=True)
    for slot, kind in enumerate(["gradients", "calls", "values", "gradients"])
]
# Two send jobs to all the others. Two publish, and the second over ZeroMQ, so that its readers form chains.
JOBS = {1: Stream("jobs", 1), 7: Stream("jobs", 7)}
TASKS = Stream("tasks", 5)  # jobs that are acknowledged
VERSIONS = [Stream("weights", 0), Stream("weights", 3)]
STREAMS += [*RALLIES, *JOBS.values(), TASKS, *VERSIONS]


class Order(enum.IntEnum):
    RUN = 0
    PAUSE = 1  # send nothing, and go on receiving
    REST = 2  # pause, and replace each published value with one too small for a pool to hold
    LEAVE = 3  # close, whatever is under way
    FINISH = 4  # read all that has been sent, and close


class Board(ctypes.Structure):
    """Shared by all processes. It has no lock, which a killed or frozen one could be holding."""

    _fields_ = (
        ("orders", ctypes.c_int * WORKERS),
        ("troubles", ctypes.c_int * (WORKERS + 1)),  # the last is the server's
        ("memory", ctypes.c_int64 * (WORKERS + 1)),  # likewise; a process measures itself when it finds ASKED here
        ("steps", ctypes.c_int64 * WORKERS),  # by receiver: the step that its sender is at, over all their lives
        ("fills_tables", ctypes.c_bool),  # whether a worker that starts now will be watched for leaks
        ("peer_timeout", ctypes.c_double),  # of a worker that starts now
        ("unlocked_reads", ctypes.c_int64 * WORKERS),  # in each one's rally, over all its lives
        ("resting", ctypes.c_bool * len(STREAMS)),
        ("delivered", ctypes.c_int64 * len(STREAMS)),
    )


def soloist():
    """All processes share the clock, so they agree on this without a word."""
    place = int(time.monotonic() % _ROUND / _SOLO)
    return RALLIES[place] if place < len(RALLIES) else None


def time_to_solo(stream):
    return (RALLIES.index(stream) * _SOLO - time.monotonic()) % _ROUND if stream.is_rally else _ROUND
