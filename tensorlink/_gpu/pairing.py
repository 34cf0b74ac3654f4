"""One pair's use of NCCL: deciding on it, connecting, and giving each transfer its place in the order.

Its frames are `["gpu", kind, ...]`:
    hello      each end describes itself, so that both reach the same verdict
    connect    rank 0 offers the making of the communicator, which is ordered as a transfer is
    connected  each end says how that went
    offer      a message's header and host payload, and the size of its device buffer
    accept     the stamp of an offer
    done       the sender's kernel ended without an abort, so what arrived is not garbage
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorlink_server.wire import protocol
from tensorlink_server.wire.protocol import ProtocolError

from .._base.limits import MAX_PAYLOAD_BYTES
from .._memory.payload import EMPTY, DevicePart, Payload
from .._values.layout import align
from .channel import Channel
from .cuda import Cuda
from .jobs import Jobs
from .launcher import Job, Steps
from .nccl import UNIQUE_ID_BYTES, Nccl, NcclError, version_text

GPU_FRAME = "gpu"

_count = protocol.is_count
_SIGNATURES = {
    "hello": protocol.record(protocol.is_token, protocol.is_text, _count, protocol.optional(protocol.is_text)),
    "connect": protocol.record(_count, _count, lambda value: type(value) is bytes and len(value) == UNIQUE_ID_BYTES),
    "connected": protocol.record(protocol.optional(protocol.is_text)),
    "offer": protocol.record(_count, _count, lambda size: _count(size) and 0 < size <= MAX_PAYLOAD_BYTES, bool),
    "accept": protocol.record(_count, _count),
    "done": protocol.record(_count),
}


class _Hello(NamedTuple):
    process: bytes
    gpu: str
    version: int
    problem: str | None


@dataclass(eq=False)
class Arrival:
    """A frame that may not be handed on yet."""

    frame: Any
    payload: Payload
    missing: int = 0  # of the two signs that a transfer is whole: our kernel's end, and the sender's word


class Pairing:
    """Runs under its client's lock, as the link that owns it does."""

    def __init__(
        self, cuda: Cuda, nccl: Nccl, rank: int, jobs: Jobs, send: Callable[..., None], on_news: Callable[[], None]
    ) -> None:
        self.connected = False
        self.obstacle: str | None = None  # set if NCCL will not be used
        self._cuda = cuda
        self._nccl = nccl
        self._rank = rank
        self._jobs = jobs
        self._send = send
        self._on_news = on_news
        self._ours: _Hello | None = None
        self._theirs: _Hello | None = None
        self._channel: Channel | None = None
        self._ends_connected = 0
        self._numbers = itertools.count()
        self._offers: dict[int, Job] = {}
        self._unconfirmed: dict[int, Arrival] = {}

    def begin(self) -> None:
        if self._ours is None:
            try:
                gpu, problem = self._cuda.identity(), None
                self._channel = Channel(self._cuda, self._nccl, self._rank)
            except RuntimeError as error:
                gpu, problem = "", f"a GPU cannot be opened ({error!s:.200})"
            self._ours = _Hello(self._cuda.launcher.name, gpu, self._nccl.version, problem)
            self._say("hello", *self._ours)

    def offer(self, frame: Any, payload: Payload, part: DevicePart) -> None:
        assert self._channel is not None
        steps = self._channel.send(part.buffer)
        number = next(self._numbers)
        stamp = self._open_offer(number, self._jobs.make(steps, lambda: self._say("done", number)))
        self._say("offer", number, stamp, part.size, frame, payload=payload)

    def on_frame(self, frame: Any, payload: Payload) -> Arrival | None:
        """Returns the message that an offer announces."""
        kind, fields = frame[1] if len(frame) > 1 else None, frame[2:]
        if type(kind) is not str or kind not in _SIGNATURES or not _SIGNATURES[kind](fields):
            raise ProtocolError("an unknown GPU frame")
        if self.obstacle is not None:
            return None
        if (kind == "hello") != (self._theirs is None) or (kind == "offer" and not self.connected):
            raise ProtocolError(f"an untimely {kind!r}")
        if kind == "offer":
            return self._on_offer(payload, *fields)
        getattr(self, "_on_" + kind)(*fields)
        return None

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            self._jobs.linger_for(channel.abort())
            with self._cuda.launcher.order() as order:
                for job in self._offers.values():
                    order.retract(job)
            self._offers.clear()
            self._unconfirmed.clear()

    def _say(self, *fields: object, payload: Payload = EMPTY) -> None:
        self._send((GPU_FRAME, *fields), payload)

    def _open_offer(self, number: int, job: Job) -> int:
        self._offers[number] = job
        with self._cuda.launcher.order() as order:
            return order.offer(job)

    def _accept(self, number: int, offered: int, job: Job) -> None:
        with self._cuda.launcher.order() as order:
            stamp = order.accept(job, offered)
        self._say("accept", number, stamp)

    def _on_hello(self, *fields: Any) -> None:
        self._theirs = _Hello(*fields)
        self.begin()
        assert self._ours is not None
        if obstacle := _obstacle(self._ours, self._theirs):
            self._fall_back(obstacle)
        elif self._rank == 0:
            try:
                unique_id = self._nccl.unique_id()
            except NcclError as error:
                self._report_connection(error)
                return
            number = next(self._numbers)
            self._say("connect", number, self._open_offer(number, self._connecting(unique_id)), unique_id)

    def _connecting(self, unique_id: bytes) -> Job:
        assert self._channel is not None
        steps: Steps = self._channel.connect(unique_id)
        return self._jobs.make(steps, lambda: self._report_connection(None), self._report_connection)

    def _on_connect(self, number: int, offered: int, unique_id: bytes) -> None:
        self._accept(number, offered, self._connecting(unique_id))

    def _report_connection(self, error: Exception | None) -> None:
        if self.obstacle is None:
            problem = None if error is None else f"the first connection failed ({error!s:.500})"
            self._say("connected", problem)
            self._on_connected(problem)

    def _on_connected(self, problem: str | None) -> None:
        if problem is not None:
            self._fall_back(protocol.printable(problem))
            return
        self._ends_connected += 1
        self.connected = self._ends_connected >= 2
        self._on_news()

    def _fall_back(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.close()
        self._on_news()

    def _on_offer(self, payload: Payload, number: int, offered: int, nbytes: int, frame: Any) -> Arrival:
        assert self._channel is not None
        payload.device = part = DevicePart(align(payload.size), nbytes)
        self._unconfirmed[number] = arrival = Arrival(frame, payload, missing=2)
        steps = self._channel.receive(part)
        self._accept(number, offered, self._jobs.make(steps, lambda: self._count_off(arrival)))
        return arrival

    def _on_accept(self, number: int, stamp: int) -> None:
        assert self._theirs is not None
        if number not in self._offers:
            raise ProtocolError("an acceptance of nothing")
        with self._cuda.launcher.order() as order:
            order.confirm(self._offers.pop(number), stamp, self._theirs.process)

    def _on_done(self, number: int) -> None:
        if number not in self._unconfirmed:
            raise ProtocolError("the end of no transfer")
        self._count_off(self._unconfirmed.pop(number))

    def _count_off(self, arrival: Arrival) -> None:
        arrival.missing -= 1
        self._on_news()


def _obstacle(ours: _Hello, theirs: _Hello) -> str | None:
    if ours.problem or theirs.problem:
        return protocol.printable(ours.problem or theirs.problem or "")
    if ours.process == theirs.process:
        return "both clients are in one process"
    if ours.gpu == theirs.gpu:
        return "both processes use the same GPU"
    if ours.version != theirs.version:
        return f"NCCL is version {version_text(ours.version)} here and {version_text(theirs.version)} there"
    return None
