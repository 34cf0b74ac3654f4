"""Starts, disrupts and measures the processes of a run. It signals only those that it started."""

import collections
import multiprocessing
import os
import random
import signal
import socket
import time
from typing import NamedTuple

import psutil

from tensorlink._channel import OBSTACLE
from tensorlink._channel.twin import TABLE_SIZE

from .checker import GRACE_SECONDS
from .journal import Event
from .memory import ENVIRONMENT
from .plan import ASKED, FIRST_PEER_TIMEOUT, PEER_TIMEOUT, RALLIES, STREAMS, WORKERS, Board, Order
from .troubles import Trouble
from .worker import serve, work

SERVER = "server"

_SLOTS = {f"w{slot}": slot for slot in range(WORKERS)}
_RECOVERY_SECONDS = 30.0
_UNLOCKED_READS = 50
_POOL_IDLE_SECONDS = 4.5  # by when a client has given its pooled memory back
_MEAN_FAULT_INTERVAL = 0.7
FAULTS = [
    *[("worker", "kill")] * 4,
    *[("worker", "freeze")] * 3,
    ("worker", "restart"),
    *[("worker", "signals")] * 2,
    *[("worker", "no memory")] * 2,
    (SERVER, "kill"),
    (SERVER, "freeze"),
    ("worker", "resets"),
    ("worker", "cut"),
]
HARMLESS_FAULTS = [*[("worker", "resets")] * 2, *[("worker", "cut")] * 2, (SERVER, "resets"), (SERVER, "cut")]


class Stalled(Exception):
    """The run cannot go on."""


class Footprint(NamedTuple):
    memory: int
    descriptors: int


class Cluster:
    def __init__(self, folder, seed, time_limit):
        self.events = []
        self.faults = collections.Counter()
        self._folder = folder
        self._seed = seed
        self._rng = random.Random(seed)
        self._deck = []
        self._deadline = time.monotonic() + time_limit
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([work.__module__, "torch._dynamo"])
        self._board = self._context.RawValue(Board)
        self._processes = {}
        self._lives = collections.Counter()
        self._repairs = {}  # by name: when its fault ends, and how
        # Bound but not listening, so that no other program is given the port while the server is down.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self._address = "{}:{}".format(*self._reservation.getsockname())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for name in list(self._processes):
            self._kill(name)
        self._reservation.close()

    @property
    def delivered(self):
        return sum(self._board.delivered)

    def start(self, fill_tables=False):
        """`fill_tables` is for a run that will ask for footprints."""
        os.environ.update(ENVIRONMENT if fill_tables else {})
        self._board.fills_tables, self._board.peer_timeout = fill_tables, FIRST_PEER_TIMEOUT
        for name in [SERVER, *_SLOTS]:
            self._start(name)
        self.recover()
        self._board.fills_tables = False

    def deliver(self, count):
        """Let that many more messages through."""
        goal = self.delivered + count
        while self.delivered < goal:
            self._await_every_stream()

    def fill_layout_tables(self):
        """Go on until even the slowest stream between two workers has brought as many layouts as its link keeps."""
        places = [place for place, stream in enumerate(STREAMS) if stream.receiver is not None]
        while any(self._board.delivered[place] < TABLE_SIZE for place in places):
            self._await_every_stream()

    def disrupt(self):
        """Inject the next fault. It may begin before the earlier ones have ended."""
        # Dealt from a deck, so that even a short run has every kind.
        self._deck = self._deck or self._rng.sample(FAULTS, len(FAULTS))
        self._inflict(*self._deck.pop())

    def disturb(self):
        """Inject each of the faults that no call may notice."""
        for target, fault in self._rng.sample(HARMLESS_FAULTS, len(HARMLESS_FAULTS)):
            self._inflict(target, fault)
        self.recover()

    def lose_patience(self):
        """Replace the workers with ones that have a short `peer_timeout`."""
        self._sleep(GRACE_SECONDS)  # so that this cannot be taken for the cause of an earlier error
        self._board.peer_timeout = PEER_TIMEOUT
        for name in _SLOTS:
            self._dismiss(name)
            self._repairs[name] = 0, self._start
        self.recover()

    def _inflict(self, target, fault):
        name = SERVER if target == SERVER else self._rng.choice(list(_SLOTS))
        duration = self._rng.uniform(0, PEER_TIMEOUT * (1 if fault in ("kill", "restart") else 2))
        earliest = time.monotonic() + self._rng.uniform(0, 2 * _MEAN_FAULT_INTERVAL)
        self._wait(lambda: time.monotonic() > earliest and name not in self._repairs, lambda: f"{name} to be back")
        inflict, repair = {
            "kill": (self._kill, self._start),
            "freeze": (self._freeze, self._thaw),
            "restart": (self._dismiss, self._start),
            "signals": (self._send_signals, self._relieve),
            "no memory": (self._starve, self._relieve),
            "resets": (self._reset, self._relieve),
            "cut": (self._cut, self._relieve),
        }[fault]
        inflict(name)
        self._repairs[name] = time.monotonic() + duration, repair
        self.faults[f"{target} {fault}"] += 1

    def recover(self):
        """Wait until every fault has ended and every stream flows again."""
        self._wait(lambda: not self._repairs, lambda: f"{', '.join(self._repairs)} to be back")
        self._await_every_stream()

    def footprints(self):
        """Measured at rest, when the pools are empty and only what has leaked remains."""
        self._pause(Order.REST)
        self._sleep(_POOL_IDLE_SECONDS)
        memory = self._board.memory
        memory[:] = [ASKED] * len(memory)
        self._wait(lambda: ASKED not in memory, lambda: "the processes to measure themselves")
        footprints = {
            name: Footprint(memory[_SLOTS.get(name, WORKERS)], psutil.Process(process.pid).num_fds())
            for name, process in self._processes.items()
        }
        self._order_all(Order.RUN)
        return footprints

    def finish(self):
        """How many frames are read without the lock depends on timing, so it goes on until each rally has had some."""
        reads = self._board.unlocked_reads
        while not OBSTACLE and any(reads[each.sender] + reads[each.receiver] <= _UNLOCKED_READS for each in RALLIES):
            self._await_every_stream()
        self._pause()
        self._order_all(Order.FINISH)
        self._wait(lambda: not any(self._processes[name].is_alive() for name in _SLOTS), lambda: "the workers to close")
        for name in _SLOTS:
            self._reap(name)

    def _pause(self, order=Order.PAUSE):
        self._order_all(order)
        self._board.resting[:] = [False] * len(STREAMS)
        self._wait(lambda: all(self._board.resting), lambda: "the senders to pause")

    def _order_all(self, order):
        self._board.orders[:] = [order] * WORKERS

    def _await_every_stream(self):
        before = list(self._board.delivered)

        def idle():
            counts = zip(STREAMS, before, self._board.delivered, strict=True)
            return [f"{stream.key} from w{stream.sender}" for stream, then, now in counts if now == then]

        self._wait(lambda: not idle(), lambda: f"a message on {', '.join(idle())}")

    def _sleep(self, seconds):
        end = time.monotonic() + seconds
        self._wait(lambda: time.monotonic() > end, lambda: "time to pass")

    def _wait(self, condition, describe):
        patience = time.monotonic() + _RECOVERY_SECONDS
        while not condition():
            now = time.monotonic()
            if now > self._deadline:
                raise Stalled("the run reached its time limit")
            if now > patience:
                raise Stalled(f"waited {_RECOVERY_SECONDS:g} s for {describe()}")
            for name, (due, repair) in list(self._repairs.items()):
                leaving = repair == self._start and name in self._processes and self._processes[name].is_alive()
                if now > due and not leaving:
                    del self._repairs[name]
                    repair(name)
            time.sleep(0.01)

    def _start(self, name):
        if name in self._processes:
            self._reap(name)
        self._lives[name] += 1
        arguments = self._life(name), self._address, self._board, self._folder, self._seed
        if name == SERVER:
            process = self._context.Process(target=serve, args=arguments)
        else:
            self._board.orders[_SLOTS[name]] = Order.RUN
            process = self._context.Process(target=work, args=(_SLOTS[name], *arguments))
        process.start()
        self._processes[name] = process

    def _kill(self, name):
        self._processes[name].kill()
        self._reap(name, expected=-signal.SIGKILL)
        self._note("killed", name)

    def _dismiss(self, name):
        self._note("dismissed", name)
        self._board.orders[_SLOTS[name]] = Order.LEAVE

    def _freeze(self, name):
        self._note("frozen", name)
        self._signal(name, signal.SIGSTOP)

    def _thaw(self, name):
        self._signal(name, signal.SIGCONT)
        self._note("thawed", name)

    def _send_signals(self, name):
        self._note("signalled", name)
        self._board.troubles[_SLOTS[name]] = Trouble.SIGNALS

    def _starve(self, name):
        self._note("starved", name)
        self._board.troubles[_SLOTS[name]] = Trouble.NO_MEMORY

    def _reset(self, name):
        self._board.troubles[_SLOTS.get(name, WORKERS)] = Trouble.RESETS

    def _cut(self, name):
        self._board.troubles[_SLOTS.get(name, WORKERS)] = Trouble.CUT

    def _relieve(self, name):
        self._board.troubles[_SLOTS.get(name, WORKERS)] = Trouble.NONE

    def _signal(self, name, number):
        if not self._processes[name].is_alive():
            raise Stalled(f"{self._life(name)} has ended by itself")
        os.kill(self._processes[name].pid, number)

    def _reap(self, name, expected=0):
        process = self._processes.pop(name)
        process.join()
        if process.exitcode != expected:
            self._note("crashed", name, detail=f"exit code {process.exitcode}")
        process.close()

    def _life(self, name):
        return f"{name}.{self._lives[name]}"

    def _note(self, kind, name, **fields):
        self.events.append(Event(kind, self._life(name), time.monotonic(), **fields))
