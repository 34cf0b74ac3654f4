"""Wraps a link of a client that has a GPU, and moves the CUDA part of each message.

That part goes over NCCL where it can, else through pinned host memory; in one process it changes hands as
it is. Frames keep their order, so one that waits for the GPU holds back those behind it.
"""

import ctypes
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tensorlink_server.wire.protocol import ProtocolError

from .._base.errors import describe_failure, log
from .._base.stats import Route
from .._links.base import Link
from .._links.reactor import Reactor
from .._links.table import DEVICE_TRANSPORT
from .._links.zmq.progress import Transfer
from .._memory.payload import EMPTY, Payload
from .cuda import Cuda
from .pairing import GPU_FRAME, Pairing
from .transfers import Arrival
from .work import GpuWork

_PUT_OFF = "the receiver takes CUDA tensors on the CPU"


@dataclass(eq=False)
class _HeldFrame:
    frame: bytes
    payload: Payload
    busy: bool = False  # the GPU is still writing it, or reading it for the host


class DeviceLink(Link):
    def __init__(
        self, loop: Reactor, carrier: Link, cuda: Cuda, rank: int, obstacle: str | None, may_stage: bool
    ) -> None:
        """`obstacle` is what is known to rule out NCCL. Without `may_stage`, any obstacle breaks the link."""
        super().__init__(loop, carrier.pool, carrier.route)
        self._carrier = carrier
        self._cuda = cuda
        self._may_stage = may_stage
        self._hands_over = carrier.hands_over
        self._work = GpuWork(cuda, loop, self._on_gpu_error)
        self._outgoing: deque[_HeldFrame] = deque()
        self._arrivals: deque[Arrival] = deque()
        self._pairing: Pairing | None = None
        self._logged = False
        self.wire, self.inline_limit = carrier.wire, carrier.inline_limit
        if self.wire is not None:
            self.wire.before_writing.append(self._outgoing)
            self.wire.before_reading.append(self._arrivals)
        if not self._hands_over:
            self.device_route = Route(None if obstacle is None else carrier.route.transport, obstacle)
            if obstacle is None and not isinstance(cuda.nccl, str):
                self._pairing = Pairing(
                    cuda, cuda.nccl, rank, may_stage, self._work, carrier.send, self._arrivals, self._on_news
                )

    @property
    def streams(self) -> bool:
        return self._carrier.streams and not self._outgoing

    @property
    def is_ahead(self) -> bool:
        return self._carrier.is_ahead

    @property
    def is_resuming(self) -> bool:
        return self._carrier.is_resuming

    def on_reported_dead(self) -> None:
        self._carrier.on_reported_dead()

    def start(self, on_frame: Callable[[bytes, Payload], None], on_break: Callable[[str], None]) -> None:
        super().start(on_frame, on_break)
        self._carrier.start(self._on_carrier_frame, self._on_carrier_break)

    def send(self, frame: bytes, payload: Payload = EMPTY) -> None:
        if self.closed:
            return
        part = payload.device
        # Offered only once it is written. A posted transfer then depends on nothing but its other end.
        is_written = part is None or self._work.has_happened(part.written)
        if is_written and not self._outgoing and self._pass_on(frame, payload):
            return
        outgoing = _HeldFrame(frame, payload, busy=part is not None)
        self._outgoing.append(outgoing)
        if part is not None:
            if self._pairing is not None and not self._pairing.is_put_off:  # else `tidy` takes it up again
                self._pairing.begin()
            self._work.after(part.written, partial(self._unblock, outgoing))

    def send_more(self) -> bool:
        return self._carrier.send_more()

    def transfer(self) -> Transfer | None:
        return self._carrier.transfer()

    def tidy(self) -> None:
        self._carrier.tidy()
        if self._pairing is not None and not self.closed:
            self._pairing.tidy()

    def close_in_child(self) -> None:
        self._carrier.close_in_child()

    def _unblock(self, outgoing: _HeldFrame) -> None:
        outgoing.busy = False
        self._on_news()

    def _on_news(self) -> None:
        pairing, route = self._pairing, self.device_route
        if pairing is not None and pairing.transfers is not None:
            route.transport, route.reason = DEVICE_TRANSPORT, None
        elif pairing is not None and (pairing.obstacle is not None or pairing.is_put_off):
            route.transport, route.reason = self.route.transport, pairing.obstacle or _PUT_OFF
        try:
            self._depart()
            while self._arrivals and not self._arrivals[0].missing and not self.closed:
                arrival = self._arrivals.popleft()
                self._on_frame(arrival.frame, arrival.payload)
        except ProtocolError as error:
            self._fail_to_read(error)
        except (MemoryError, RuntimeError) as error:
            self._on_gpu_error(error)

    def _depart(self) -> None:
        while self._outgoing and not self._outgoing[0].busy and not self.closed:
            outgoing = self._outgoing[0]
            if not self._pass_on(outgoing.frame, outgoing.payload):
                if self.device_route.reason is not None:  # else the pair is still deciding
                    self._stage(outgoing)
                return
            self._outgoing.popleft()

    def _pass_on(self, frame: bytes, payload: Payload) -> bool:
        """False if its device part has no way to go as it is."""
        if payload.device is None or self._hands_over:
            self._carrier.send(frame, payload)
        elif self._pairing is not None and self._pairing.transfers is not None:
            self._pairing.transfers.send(frame, payload, payload.device)
        else:
            return False
        return True

    def _stage(self, outgoing: _HeldFrame) -> None:
        if not self._may_stage:
            self.break_off(self._refusal())
            return
        if not self._logged:
            self._logged = True
            log.warning("CUDA tensors go through host memory instead of NCCL: %s", self.device_route.reason)
        outgoing.busy = True
        self._work.run(partial(self._download, outgoing), partial(self._unblock, outgoing))

    def _download(self, outgoing: _HeldFrame) -> None:
        """On a worker's thread. It makes a new payload, since the old one may be sent on other links too."""
        part = outgoing.payload.device
        assert part is not None
        pinned = self._cuda.download(part.buffer)
        if not self.closed:
            whole = self.pool.allocate(part.start + part.size)
            outgoing.payload.copy_to(whole.address)
            ctypes.memset(whole.address + outgoing.payload.size, 0, part.start - outgoing.payload.size)
            ctypes.memmove(whole.address + part.start, pinned.data_ptr(), part.size)
            outgoing.payload = whole

    def _refusal(self) -> str:
        return f"cannot be reached by NCCL, which transport='nccl' demands: {self.device_route.reason}"

    def _on_carrier_frame(self, frame: bytes, payload: Payload) -> None:
        if self._pairing is not None and frame.startswith(GPU_FRAME):
            self._pairing.on_frame(frame, payload)
        elif self._arrivals:
            self._arrivals.append(Arrival(frame, payload))
        else:
            self._on_frame(frame, payload)

    def _on_carrier_break(self, cause: str) -> None:
        refused = not self._may_stage and self._pairing is not None and self._pairing.obstacle is not None
        self.break_off(self._refusal() if refused else cause)

    def _on_gpu_error(self, error: BaseException) -> None:
        self.break_off(f"was cut off, because moving a CUDA tensor {describe_failure(error)}")

    def _release(self) -> None:
        self._work.close()
        if self._pairing is not None:
            self._pairing.close()
        self._carrier.close()
        self._outgoing.clear()
        self._arrivals.clear()
