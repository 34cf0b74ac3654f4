"""The processes of a run.

A worker has a thread for each stream that it sends or receives, and these share one client. Its end of a rally has a
second client to itself, because a frame is read without the lock only while no other thread of the client is waiting.
"""

import collections
import contextlib
import ctypes
import enum
import functools
import itertools
import logging
import multiprocessing
import os
import random
import threading
import time
import traceback
import types
import warnings
from typing import NamedTuple

import torch

import tensorlink as tl
from tensorlink._base.keys import RECENT_KEYS
from tensorlink._channel.twin import TABLE_SIZE

from . import messages
from .journal import Journal
from .troubles import Interrupted, Trouble, Troubles

WORKERS = 8
TIMEOUT = 2.0
PEER_TIMEOUT = 1.5

_JOIN_TIMEOUT = 20.0
_POLL = 0.05
_MEAN_PAUSE = 0.15
_LONGEST_BURST = 12
_ROUND = 1.0  # in each, every rally has the cores to itself for a solo, so that its replies come within a spin
_SOLO = 0.08
_USUAL, _USUAL_IN_A_RALLY = 0.5, 0.95  # the shares of messages whose layouts recur
_RESULTS_DROPPED = 0.1
_MESSAGES_HELD = 8
_VERSION_BYTES = 1100 << 10  # three chunks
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

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class Stream(NamedTuple):
    kind: str
    sender: int
    receiver: int | None = None  # None stands for all the other workers
    is_rally: bool = False  # it repeats a few layouts, over shared memory, between clients of its own

    @property
    def key(self):
        if self.kind == "jobs":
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
VERSIONS = [Stream("weights", 0), Stream("weights", 3)]
STREAMS += [*RALLIES, *JOBS.values(), *VERSIONS]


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
        ("troubles", ctypes.c_int * WORKERS),
        ("steps", ctypes.c_int64 * WORKERS),  # by receiver: the step that its sender is at, over all their lives
        ("fills_tables", ctypes.c_bool),  # whether a worker that starts now will be watched for leaks
        ("resting", ctypes.c_bool * len(STREAMS)),
        ("delivered", ctypes.c_int64 * len(STREAMS)),
    )


def _soloist():
    """All processes share the clock, so they agree on this without a word."""
    place = int(time.monotonic() % _ROUND / _SOLO)
    return RALLIES[place] if place < len(RALLIES) else None


def _time_to_solo(stream):
    return (RALLIES.index(stream) * _SOLO - time.monotonic()) % _ROUND if stream.is_rally else _ROUND


def serve(address):
    with tl.GroupServer(address):
        multiprocessing.parent_process().join()


def work(slot, life, address, board, folder, seed):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tl.TensorlinkWarning)  # faults strand gradients and messages all the time
    logging.basicConfig(filename=folder / f"{life}.log", format="%(asctime)s %(message)s", level=logging.INFO)
    Worker(slot, life, board, Journal(folder, life), seed).run(address)


class Worker:
    def __init__(self, slot, life, board, journal, seed):
        self._slot = slot
        self._life = life
        self._board = board
        self._journal = journal
        self._seed = seed
        self._calls = {}  # by thread: the key and the deadline of the call that it is in
        self._troubles = Troubles(journal, f"{seed} {life}")
        self._rally = next(stream for stream in RALLIES if slot in (stream.sender, stream.receiver))
        self._reads_noted = 0
        self._fills_tables = board.fills_tables

    def run(self, address):
        join = functools.partial(
            tl.GroupClient,
            address,
            name=f"w{self._slot}",
            timeout=_JOIN_TIMEOUT,
            peer_timeout=PEER_TIMEOUT,
            max_pending_bytes=2 << 20,
        )
        # A link uses ZeroMQ if either end insists, so about half of them do.
        self._client = join(transport="zmq" if self._slot % 4 == 3 else "auto")
        self._rally_client = join(group="rallies")
        if self._fills_tables:
            self._fill_tables()
        self._supervise(self._jobs())
        for key, stats in self._client.stats().items():
            if stats.transport and not key.startswith("steps"):
                self._journal.write("transport", key, detail=stats.transport)
        self._supervise([(self._close, self._client), (self._close, self._rally_client)])
        self._journal.write("closed")

    def _jobs(self):
        """In a random order, except that the rally comes first in half of all lives."""
        sending = {"values": self._send_values, "gradients": self._send_for_gradients, "steps": self._send_steps}
        sending |= {"calls": self._make_calls, "jobs": self._send_jobs, "weights": self._publish}
        receiving = {"values": self._receive, "gradients": self._receive, "steps": self._receive_steps}
        receiving |= {"calls": self._serve}
        jobs = [(sending[stream.kind], stream) for stream in STREAMS if stream.sender == self._slot]
        incoming = {stream.key: stream for stream in STREAMS if stream.receiver == self._slot}
        jobs += [(receiving[stream.kind], stream) for stream in incoming.values()]
        jobs += [(self._read, stream) for stream in VERSIONS if stream.sender != self._slot]
        jobs += [] if self._slot in JOBS else [(self._do_jobs,)]
        rng = random.Random(f"{self._seed} {self._life}")
        rng.shuffle(jobs)
        return sorted(jobs, key=lambda job: self._rally not in job) if rng.random() < 0.5 else jobs

    def _client_for(self, stream):
        return self._rally_client if stream.is_rally else self._client

    @property
    def _order(self):
        return self._board.orders[self._slot]

    def _fill_tables(self):
        """The per-step keys alone would take over 100,000 messages to fill the tables of recent keys."""
        for number in range(RECENT_KEYS * 5 // 4):
            key = f"steps/w{self._slot}/before/{number}"
            self._client.isend(key, torch.zeros(1))
            self._client.recv(key)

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
        while not over.wait(_POLL):
            self._troubles.switch_to(self._board.troubles[self._slot])
            for key, began in self._calls.copy().values():
                self._note_if_overdue(key, began)
            self._note_reads()
            if self._order == Order.REST:
                _malloc_trim(0)  # what glibc keeps of the largest backlog so far is free memory, and no leak
            if not multiprocessing.parent_process().is_alive():
                os._exit(1)
        self._troubles.switch_to(Trouble.NONE)

    def _guarded(self, job, *arguments):
        try:
            job(*arguments)
        except Exception:
            self._journal.write("crashed", detail=traceback.format_exc())

    def _note_reads(self):
        if (reads := self._rally_client._member.ledger.reads) > self._reads_noted:
            self._journal.write("read without the lock", self._rally.key, number=reads - self._reads_noted)
            self._reads_noted = reads

    def _note_if_overdue(self, key, began):
        if (seconds := time.monotonic() - began) > TIMEOUT:
            self._journal.write("overdue", key, seconds=seconds)

    @contextlib.contextmanager
    def _call(self, role, key, awaited=None):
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
            self._journal.write(kind, key, detail=str(error), seconds=time.monotonic() - began, **fields)
        finally:
            del self._calls[threading.get_ident()]
            self._note_if_overdue(key, began)

    def _turns(self, stream, before_rest=lambda rng: None):
        """Yields a random generator whenever the stream should send: in bursts and solos, unless told to pause."""
        rng = random.Random(f"{self._seed} {self._life} {stream}")
        index = STREAMS.index(stream)
        while self._order < Order.LEAVE:
            order = self._order
            if order == Order.REST and not self._board.resting[index]:
                before_rest(rng)
            self._board.resting[index] = resting = order in (Order.PAUSE, Order.REST)
            for _ in range(0 if resting else rng.randint(1, _LONGEST_BURST)):
                if self._order == Order.RUN and _soloist() is None:
                    yield rng
            while not resting and self._order == Order.RUN and _soloist() == stream:
                yield rng
            time.sleep(min(rng.expovariate(1 / _MEAN_PAUSE), 3 * _MEAN_PAUSE, _time_to_solo(stream)))

    def _message(self, stream, key, number, rng):
        """A link keeps its latest layouts. Where leaks are watched for, new ones fill that table from the start."""
        is_filling = self._fills_tables and number < TABLE_SIZE
        usual = 0 if is_filling else _USUAL_IN_A_RALLY if stream.is_rally else _USUAL
        trainable = stream.kind in ("gradients", "steps", "calls")
        return messages.make(key, self._life, number, rng, trainable, usual=usual)

    def _sends(self, stream, event="sent"):
        """Yields each message that was sent, with its token. A failed send must have no effect, so it is repeated."""
        number = 0
        for rng in self._turns(stream):
            message, token = self._message(stream, stream.key, number, rng), None
            with self._call("sender", stream.key) as outcome:
                token = self._client_for(stream).send(stream.key, message, timeout=TIMEOUT)
            if outcome.failure == "interrupted":
                self._note("maybe sent", stream.key, message)
                number += 1
            elif token is not None:
                self._journal.write(event, stream.key, sender=self._life, number=number)
                number += 1
                yield message, token

    def _send_values(self, stream):
        for message, _ in self._sends(stream):
            message["data"].zero_()  # the send has captured it

    def _send_jobs(self, stream):
        for _ in self._sends(stream, event="job sent"):
            time.sleep(_POLL)

    def _do_jobs(self):
        for job in self._arrivals("jobs", functools.partial(self._client.recv, shared=True)):
            self._note("handled" if messages.is_intact("jobs", job) else "corrupt", "jobs", job)
            self._board.delivered[STREAMS.index(JOBS[int(job["sender"][1])])] += 1
            del job

    def _publish(self, stream):
        """The last version before a rest is tiny.

        Readers keep a newest version to pass it on, in the pool of whoever came before them in its chain. So with a
        large one, a process's footprint would depend on the order of the last chain.
        """
        numbers = itertools.count()

        def publish(rng, size=8):
            version = messages.make(stream.key, self._life, next(numbers), rng, size=size)
            with self._call("publisher", stream.key):
                self._client.publish(stream.key, version)
                self._note("published", stream.key, version)

        for rng in self._turns(stream, before_rest=publish):
            publish(rng, _VERSION_BYTES)
            time.sleep(_MEAN_PAUSE)

    def _read(self, stream):
        for version in self._arrivals(stream.key, self._client.latest):
            self._note("read" if messages.is_intact(stream.key, version) else "corrupt", stream.key, version)
            self._board.delivered[STREAMS.index(stream)] += 1
            version["data"].zero_()  # it is this reader's own
            del version
        if self._order == Order.FINISH:
            self._journal.write("read all", stream.key)

    def _arrivals(self, key, receive):
        """Yields what comes, until it is time to leave, or to finish and nothing more comes."""
        while self._order != Order.LEAVE:
            arrived, finishing = [], self._order == Order.FINISH
            with self._call("receiver", key) as outcome:
                arrived.append(receive(key, timeout=TIMEOUT / 4))
            if arrived:
                yield arrived.pop()
            elif finishing and outcome.failure != "interrupted":
                return

    def _send_for_gradients(self, stream):
        for message, token in self._sends(stream):
            with self._call("sender", stream.key, message) as outcome:
                token.backward()
                self._check_gradient("gradient", stream, message, messages.gradient_for(message))
            if outcome.failure in ("told", "gave up", "interrupted"):
                self._note("token dropped", stream.key, message)
            del token

    def _check_gradient(self, kind, stream, message, expected):
        # Taken away, or it would keep its pool from emptying during a pause.
        gradient, message["weights"].grad = message["weights"].grad, None
        self._note(kind if gradient is not None and torch.equal(gradient, expected) else "corrupt", stream.key, message)
        self._board.delivered[STREAMS.index(stream)] += 1

    def _make_calls(self, stream):
        remote = tl.RemoteModule(stream.key, self._client_for(stream), timeout=TIMEOUT)
        for number, rng in enumerate(self._turns(stream)):
            message, result = self._message(stream, stream.key, number, rng), None
            is_dropped = rng.random() < _RESULTS_DROPPED  # so the owner must be told to free its graph
            with self._call("sender", stream.key, message):
                result = remote(message)
                self._note("result" if messages.is_result_for(message, result) else "corrupt", stream.key, message)
            if result is not None and not is_dropped:
                with self._call("sender", stream.key, message):
                    result[1].backward(messages.gradient_for(message))
                    self._check_gradient("call gradient", stream, message, messages.gradient_through_call(message))
            del result

    def _serve(self, stream):
        def check(message, gradient):
            is_right = messages.is_intact(stream.key, message) and torch.equal(gradient, messages.gradient_for(message))
            self._note("served backward" if is_right else "corrupt", stream.key, message)

        def target(message):
            self._note("served" if messages.is_intact(stream.key, message) else "corrupt", stream.key, message)
            result = messages.result_for(message)
            result[1].register_hook(functools.partial(check, message))
            return result

        while self._order < Order.LEAVE:
            time.sleep(_POLL)
            # The server may be away, or may not know yet that our predecessor died.
            with (
                contextlib.suppress(tl.KeyConflict, tl.LinkTimeout),
                tl.serve(stream.key, self._client_for(stream), target) as service,
            ):
                while self._order < Order.LEAVE:
                    with contextlib.suppress(tl.LinkTimeout):
                        service.wait(TIMEOUT / 4)
                        raise AssertionError(f"{service} by itself")

    def _send_steps(self, stream):
        """Every message has a key of its own, so each needs the server, and each could leak."""
        steps, slot = self._board.steps, stream.receiver
        steps[slot] += 1  # a predecessor may have used its key
        for rng in self._turns(stream):
            key = f"{stream.key}/{steps[slot]}"
            if self._run_step(key, self._message(stream, key, steps[slot], rng)):
                self._board.delivered[STREAMS.index(stream)] += 1
            steps[slot] += 1

    def _run_step(self, key, message):
        """Send it, and see it through to its gradient, an error, or its return. True for the gradient."""
        with self._call("sender", key) as outcome:
            handle = self._client.isend(key, message, grad="manual")
        if outcome.failure:
            return False
        self._note("step sent", key, message)
        while outcome.failure not in ("told", "gradient error") and self._order != Order.LEAVE:
            with self._call("sender", key, message) as outcome:
                gradient = self._client.recv(f"{key}:grad", timeout=TIMEOUT)["weights"]
                self._note(
                    "gradient" if torch.equal(gradient, messages.gradient_for(message)) else "corrupt", key, message
                )
                return True
            if outcome.failure != "interrupted" and handle.cancel():
                self._note("withdrawn", key, message)
                break
        return False

    def _receive_steps(self, stream):
        step = 0
        while self._order < Order.LEAVE:
            step = max(step, self._board.steps[self._slot])  # its sender has finished with the earlier ones
            key, message = f"{stream.key}/{step}", None
            with self._call("receiver", key):
                message = self._client.recv(key, timeout=TIMEOUT / 4)
            if message is not None:
                self._accept(key, message)
                self._answer(key, message)
                step += 1

    def _receive(self, stream):
        key, client = stream.key, self._client_for(stream)
        streams = {f"w{each.sender}": each for each in STREAMS if each.key == key}
        held = collections.deque()  # checked again later, in case their memory is reused under them
        while self._order != Order.LEAVE:
            message, finishing = None, self._order == Order.FINISH
            with self._call("receiver", key) as outcome:
                message = client.recv(key, timeout=TIMEOUT / 4)
            if outcome.failure == "interrupted":
                continue
            if message is not None:
                self._accept(key, message)
                held.append(message)
                if stream.kind == "gradients":
                    self._answer(key, message)
                else:
                    self._board.delivered[STREAMS.index(streams[message["sender"].split(".")[0]])] += 1
            elif finishing:
                return
            while len(held) > (0 if message is None else _MESSAGES_HELD):
                if not messages.is_intact(key, old := held.popleft()):
                    self._note("corrupt", key, old)
                del old

    def _answer(self, key, message):
        with self._call("receiver", key) as outcome:
            message["weights"].backward(messages.gradient_for(message))
        if outcome.failure == "interrupted":
            self._note("value dropped", key, message)
            message["weights"] = message["weights"].detach()

    def _accept(self, key, message):
        self._note("received" if messages.is_intact(key, message) else "corrupt", key, message)

    def _note(self, kind, key, message):
        self._journal.write(kind, key, sender=message["sender"], number=message["number"])

    def _close(self, client):
        with self._call("close", ""):
            client.close(timeout=TIMEOUT)
