"""One pair's use of NCCL: deciding on it, and connecting.

Its frames are a byte that begins none of a channel's, and then `[kind, ...]` in msgpack.
Those that move messages are listed in `transfers`.
    hello      each end describes itself, so that both reach the same verdict
    later      the answer of an end that keeps to the CPU. It says hello when it no longer does
    connect    rank 0 offers the making of the communicator, which is ordered as a transfer is
    begun      each end says that its turn to connect has come
    connected  each end says how that went
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tensorlink_server.wire import protocol
from tensorlink_server.wire.protocol import ProtocolError

from .._base.limits import MAX_PAYLOAD_BYTES
from .._memory.payload import EMPTY, Payload
from .communicator import Communicator
from .cuda import Cuda
from .launcher import Launch, Steps
from .nccl import UNIQUE_ID_BYTES, Nccl, NcclError, blocking_setting, version_text
from .transfers import Arrival, Offers, Transfers
from .work import GpuWork

GPU_FRAME = b"G"

_count = protocol.is_count
_is_message = protocol.record(
    lambda size: _count(size) and 0 < size <= MAX_PAYLOAD_BYTES, lambda frame: type(frame) is bytes
)
_SIGNATURES = {
    "hello": protocol.record(protocol.is_token, protocol.is_text, _count, protocol.optional(protocol.is_text)),
    "later": protocol.record(),
    "connect": protocol.record(_count, _count, lambda value: type(value) is bytes and len(value) == UNIQUE_ID_BYTES),
    "begun": protocol.record(),
    "connected": protocol.record(protocol.optional(protocol.is_text)),
    "message": _is_message,
    "offer": protocol.record(_count, _count, protocol.optional(_is_message)),
    "accept": protocol.record(_count, _count),
    "done": protocol.record(_count),
}


class _End(NamedTuple):
    process: bytes
    gpu: str
    version: int
    problem: str | None


class Pairing:
    """Runs under its client's lock, as the link that owns it does."""

    _offers: Offers  # once both have said hello

    def __init__(
        self,
        cuda: Cuda,
        nccl: Nccl,
        rank: int,
        may_stage: bool,
        work: GpuWork,
        send: Callable[..., None],
        arrivals: deque[Arrival],
        on_news: Callable[[], None],
    ) -> None:
        self.transfers: Transfers | None = None  # while the pair is connected
        self.obstacle: str | None = None  # set if NCCL will not be used
        self.is_put_off = False  # one end keeps to the CPU, or did until lately
        self._cuda = cuda
        self._nccl = nccl
        self._rank = rank
        self._may_stage = may_stage
        self._work = work
        self._send = send
        self._arrivals = arrivals
        self._on_news = on_news
        self._ours: _End | None = None
        self._theirs: _End | None = None
        self._communicator: Communicator | None = None
        self._ends_connected = 0
        self._handlers: dict[str, Callable[..., Any]] = {"hello": self._on_hello}  # of the frames that are timely

    def begin(self) -> None:
        if self._ours is not None:
            return
        gpu, problem = "", blocking_setting() or self._cuda.problem
        if problem is None:
            try:
                gpu = self._cuda.identity()
                self._work.prepare_for_nccl()
                self._communicator = Communicator(self._cuda, self._nccl, self._rank)
            except RuntimeError as error:
                problem = f"a GPU cannot be opened ({error!s:.200})"
        self._ours = _End(self._cuda.launcher.name, gpu, self._nccl.version, problem)
        self._handlers["later"] = self._put_off
        self._say("hello", *self._ours)
        if self._theirs is not None:
            self._decide()

    def on_frame(self, frame: bytes, payload: Payload) -> None:
        content = protocol.unpack(frame[1:])
        kind, fields = (content[0], content[1:]) if type(content) is tuple and content else (None, ())
        if type(kind) is not str or kind not in _SIGNATURES or not _SIGNATURES[kind](fields):
            raise ProtocolError("an unknown GPU frame")
        if self.obstacle is not None:
            return
        if kind not in self._handlers:
            raise ProtocolError(f"an untimely {kind!r}")
        if kind in ("message", "offer"):
            fields += (payload,)
        self._handlers[kind](*fields)

    def tidy(self) -> None:
        if self.transfers is not None:
            self.transfers.tidy()
        elif self.is_put_off and not self._cuda.keeps_to_cpu:
            self.begin()

    def close(self) -> None:
        communicator, self._communicator, self.transfers = self._communicator, None, None
        self._handlers.clear()
        if communicator is not None:
            self._work.linger_for(communicator.abort())
            if self._theirs is not None:
                self._offers.retract()

    def _say(self, *fields: object, payload: Payload = EMPTY) -> None:
        self._send(GPU_FRAME + protocol.pack(fields), payload)

    def _on_hello(self, *fields: Any) -> None:
        self._theirs = _End(*fields)
        self._offers = Offers(self._cuda.launcher, self._theirs.process, self._say)
        self._handlers = {}
        if self._ours is not None:
            self._decide()
        elif self._may_stage and self._cuda.keeps_to_cpu:
            self._say("later")
            self._put_off()
        else:
            self.begin()

    def _put_off(self) -> None:
        self.is_put_off = True
        self._on_news()

    def _decide(self) -> None:
        assert self._ours is not None and self._theirs is not None
        if obstacle := _obstacle(self._ours, self._theirs):
            self._fall_back(obstacle)
            return
        self._handlers = {"accept": self._offers.on_accept, "begun": self._on_begun, "connected": self._on_connected}
        if self._rank == 1:
            self._handlers["connect"] = self._on_connect
            return
        try:
            unique_id = self._nccl.unique_id()
        except NcclError as error:
            self._report_connection(error)
        else:
            self._offers.make("connect", lambda _: self._connection(unique_id), unique_id)

    def _on_connect(self, number: int, clock: int, unique_id: bytes) -> None:
        del self._handlers["connect"]
        self._offers.accept(number, clock, self._connection(unique_id))

    def _connection(self, unique_id: bytes) -> Launch:
        assert self._communicator is not None
        return self._work.connection(self._connect(self._communicator, unique_id), self._report_connection)

    def _connect(self, communicator: Communicator, unique_id: bytes) -> Steps:
        self._work.report(partial(self._say, "begun"))
        yield from communicator.connect(unique_id)

    def _on_begun(self) -> None:
        assert self._communicator is not None
        self._communicator.peer_has_begun = True

    def _report_connection(self, error: BaseException | None) -> None:
        if self.obstacle is None:
            problem = None if error is None else f"the first connection failed ({error!s:.500})"
            self._say("connected", problem)
            self._count_end(problem)

    def _on_connected(self, problem: str | None) -> None:
        del self._handlers["connected"]
        self._count_end(problem)

    def _count_end(self, problem: str | None) -> None:
        self._ends_connected += 1
        if problem is not None:
            self._fall_back(protocol.printable(problem))
        elif self._ends_connected == 2:
            assert self._communicator is not None
            self.transfers = transfers = Transfers(
                self._communicator,
                self._offers,
                self._work,
                self._nccl.batch_limit,
                self._say,
                self._arrivals,
                self._on_news,
            )
            self._handlers = {
                "message": transfers.on_message,
                "offer": transfers.on_offer,
                "accept": self._offers.on_accept,
                "done": transfers.on_done,
            }
            self._on_news()

    def _fall_back(self, obstacle: str) -> None:
        self.obstacle = obstacle
        self.close()
        self._on_news()


def _obstacle(ours: _End, theirs: _End) -> str | None:
    if ours.problem or theirs.problem:
        return protocol.printable(ours.problem or theirs.problem or "")
    if ours.process == theirs.process:
        return "both clients are in one process"
    if ours.gpu == theirs.gpu:
        return "both processes use the same GPU"
    if ours.version != theirs.version:
        return f"NCCL is version {version_text(ours.version)} here and {version_text(theirs.version)} there"
    return None
