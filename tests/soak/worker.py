"""The processes of a run.

A worker has a thread for each stream that it sends or receives, and these share one client. Its end of a rally has a
second client to itself, because a frame is read without the lock only while no other thread of the client is waiting.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import random
import threading
import time
import traceback
import types
import warnings

import torch

import tensorlink as tl
from tensorlink._base.keys import RECENT_KEYS

from .journal import Journal
from .memory import memory_in_use
from .network import Network
from .plan import ASKED, POLL, RALLIES, TIMEOUT, WORKERS
from .roles import jobs_of
from .troubles import Interrupted, Trouble, Troubles

_JOIN_TIMEOUT = 20.0
_KEYS_AT_ONCE = 64  # which share their round trips to the server
_FAILURES = {
    tl.PeerLost: "told",
    tl.LinkTimeout: "gave up",
    tl.KeyConflict: "gave up",  # the server may not know yet that our predecessor died
    Interrupted: "interrupted",
    MemoryError: "interrupted",
    # The checker looks for the cause of each of these.
    tl.GradientError: "gradient error",
    tl.RemoteError: "remote error",
}


def _measure_if_asked(board, slot):
    if board.memory[slot] == ASKED:
        board.memory[slot] = memory_in_use()


def serve(life, address, board, folder, seed):
    logging.basicConfig(filename=folder / f"{life}.log", format="%(asctime)s %(message)s", level=logging.INFO)
    network = Network(Journal(folder, life), f"{seed} {life}")
    with tl.GroupServer(address):
        while multiprocessing.parent_process().is_alive():
            network.follow(board.troubles[WORKERS])
            _measure_if_asked(board, WORKERS)
            time.sleep(POLL)


def work(slot, life, address, board, folder, seed):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tl.TensorlinkWarning)  # faults strand gradients and messages all the time
    logging.basicConfig(filename=folder / f"{life}.log", format="%(asctime)s %(message)s", level=logging.INFO)
    Worker(slot, life, board, Journal(folder, life), seed).run(address)


class Worker:
    def __init__(self, slot, life, board, journal, seed):
        self.slot = slot
        self.life = life
        self.board = board
        self.journal = journal
        self.seed = seed
        self._calls = {}  # by thread: the key and the deadline of the call that it is in
        self._troubles = Troubles(journal, f"{seed} {life}")
        self._network = Network(journal, f"{seed} {life}")
        self._rally = next(stream for stream in RALLIES if slot in (stream.sender, stream.receiver))
        self._reads_noted = 0
        self.fills_tables = board.fills_tables

    def run(self, address):
        join = functools.partial(
            tl.GroupClient,
            address,
            name=f"w{self.slot}",
            timeout=_JOIN_TIMEOUT,
            peer_timeout=self.board.peer_timeout,
            max_pending_bytes=2 << 20,
        )
        # A link uses ZeroMQ if either end insists, so about half of them do.
        self.client = join(transport="zmq" if self.slot % 4 == 3 else "auto")
        self._rally_client = join(group="rallies")
        if self.fills_tables:
            self._fill_tables()
        self._supervise(self._jobs())
        for key, stats in self.client.stats().items():
            if stats.transport and not key.startswith("steps"):
                self.journal.write("transport", key, detail=stats.transport)
        self._supervise([(self._close, self.client), (self._close, self._rally_client)])
        self.journal.write("closed")

    def _jobs(self):
        """In a random order, except that the rally comes first in half of all lives."""
        jobs = jobs_of(self)
        rng = random.Random(f"{self.seed} {self.life}")
        rng.shuffle(jobs)
        return sorted(jobs, key=lambda job: self._rally not in job) if rng.random() < 0.5 else jobs

    def client_for(self, stream):
        return self._rally_client if stream.is_rally else self.client

    @property
    def order(self):
        return self.board.orders[self.slot]

    def _fill_tables(self):
        """The per-step keys alone would take over 100,000 messages to fill the tables of recent keys."""
        for batch in range(RECENT_KEYS * 5 // 4 // _KEYS_AT_ONCE):
            keys = [f"steps/w{self.slot}/before/{batch}/{number}" for number in range(_KEYS_AT_ONCE)]
            handles = [self.client.irecv(key) for key in keys]
            for key in keys:
                self.client.isend(key, torch.zeros(1))
            for handle in handles:
                handle.wait()

    def _supervise(self, jobs):
        """Run the jobs, the first on the main thread, which is the one that signal handlers interrupt."""
        over = threading.Event()
        threads = [threading.Thread(target=self._guarded, args=job, daemon=True) for job in jobs[1:]]
        watch = threading.Thread(target=self._watch, args=(over,), daemon=True)
        for thread in [watch, *threads]:
            thread.start()
        self._guarded(*jobs[0])
        for thread in threads:
            thread.join()
        over.set()
        watch.join()

    def _watch(self, over):
        """Follow the board, and note any call that is overdue, since one that hangs cannot report itself."""
        while not over.wait(POLL):
            self._troubles.switch_to(self.board.troubles[self.slot])
            self._network.follow(self.board.troubles[self.slot])
            for key, began in self._calls.copy().values():
                self._note_if_overdue(key, began)
            self._note_reads()
            _measure_if_asked(self.board, self.slot)
            if not multiprocessing.parent_process().is_alive():
                os._exit(1)
        self._troubles.switch_to(Trouble.NONE)
        self._network.follow(Trouble.NONE)

    def _guarded(self, job, *arguments):
        try:
            job(*arguments)
        except Exception:
            self.journal.write("crashed", detail=traceback.format_exc())

    def _note_reads(self):
        if (reads := self._rally_client._member.ledger.reads) > self._reads_noted:
            self.journal.write("read without the lock", self._rally.key, number=reads - self._reads_noted)
            self.board.unlocked_reads[self.slot] += reads - self._reads_noted
            self._reads_noted = reads

    def _note_if_overdue(self, key, began):
        if (seconds := time.monotonic() - began) > TIMEOUT:
            self.journal.write("overdue", key, seconds=seconds)

    @contextlib.contextmanager
    def call(self, role, key, awaited=None):
        """Times the block, and ends it early on an error that a fault may cause, which it notes in the outcome.

        `awaited` is the message whose gradient or result the block waits for.
        """
        began = time.monotonic()
        self._calls[threading.get_ident()] = key, began
        outcome = types.SimpleNamespace(failure=None)
        try:
            yield outcome
        except tuple(_FAILURES) as error:
            outcome.failure = _FAILURES[type(error)]
            kind = outcome.failure if outcome.failure.endswith("error") else f"{role} {outcome.failure}"
            fields = {"sender": awaited["sender"], "number": awaited["number"]} if awaited else {}
            self.journal.write(kind, key, detail=str(error), seconds=time.monotonic() - began, **fields)
        finally:
            del self._calls[threading.get_ident()]
            self._note_if_overdue(key, began)

    def note(self, kind, key, message):
        self.journal.write(kind, key, sender=message["sender"], number=message["number"])

    def _close(self, client):
        with self.call("close", ""):
            client.close(timeout=TIMEOUT)
