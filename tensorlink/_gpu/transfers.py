"""One pair's transfers: gathering them into batches, and giving each batch its place in the order.

    message  a message's header and host payload, and the size of its device buffer
    offer    the sender's clock, for the batch of the messages since the last offer. It may carry the last of them
    accept   the stamp of an offer
    done     the sender's kernel ended without an abort, so what arrived is not garbage

No frame waits for the answer to an earlier one. A batch is whatever has been sent while two others were under way.
"""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorlink_server.wire.protocol import ProtocolError

from .._memory.payload import EMPTY, DevicePart, Payload
from .._values.layout import align
from .communicator import Communicator, Kernel
from .launcher import Launch, Launcher
from .work import GpuWork

_UNDER_WAY = 2  # one batch is agreed on while another moves
_BATCH_BYTES = 4 << 20  # its first message arrives no sooner than its last


@dataclass(eq=False)
class Arrival:
    """A frame that may not be handed on yet."""

    frame: Any
    payload: Payload
    missing: int = 0  # of the two signs that a transfer is whole: our kernel's end, and the sender's word


class Offers:
    """A pair's side of the agreement on the order."""

    def __init__(self, launcher: Launcher, peer: bytes, say: Callable[..., None]) -> None:
        self._launcher = launcher
        self._peer = peer
        self._say = say
        self._numbers = itertools.count()
        self._open: dict[int, Launch] = {}

    def make(self, kind: str, launch_for: Callable[[int], Launch], *fields: object, payload: Payload = EMPTY) -> None:
        number = next(self._numbers)
        launch = self._open[number] = launch_for(number)
        with self._launcher.lock:
            clock = self._launcher.sequencer.offer(launch)
        self._say(kind, number, clock, *fields, payload=payload)

    def accept(self, number: int, clock: int, launch: Launch) -> None:
        with self._launcher.lock:
            stamp = self._launcher.sequencer.accept(launch, clock)
        self._say("accept", number, stamp)
        self._launcher.proceed()

    def on_accept(self, number: int, stamp: int) -> None:
        if number not in self._open:
            raise ProtocolError("an acceptance of nothing")
        with self._launcher.lock:
            self._launcher.sequencer.confirm(self._open[number], stamp, self._peer)
        del self._open[number]
        self._launcher.proceed()

    def retract(self) -> None:
        with self._launcher.lock:
            for launch in self._open.values():
                self._launcher.sequencer.retract(launch)
        self._open.clear()
        self._launcher.proceed()


class Transfers:
    """Runs under its client's lock."""

    def __init__(
        self,
        communicator: Communicator,
        offers: Offers,
        work: GpuWork,
        batch_limit: int,
        say: Callable[..., None],
        arrivals: deque[Arrival],
        on_news: Callable[[], None],
    ) -> None:
        """Messages join `arrivals` as they are announced, and `on_news` follows when some have become whole."""
        self._arrivals = arrivals
        self._communicator = communicator
        self._offers = offers
        self._work = work
        self._batch_limit = batch_limit
        self._say = say
        self._on_news = on_news
        self._outgoing: list[DevicePart] = []  # announced, but not yet offered
        self._under_way = 0
        self._incoming: list[tuple[Arrival, DevicePart]] = []
        self._unconfirmed: dict[int, list[Arrival]] = {}

    def send(self, frame: Any, payload: Payload, part: DevicePart) -> None:
        """For a part that has been written. Neither it nor the payload is changed, so both may be sent again."""
        self._outgoing.append(part)
        is_full = len(self._outgoing) >= self._batch_limit or sum(each.size for each in self._outgoing) >= _BATCH_BYTES
        if is_full or self._under_way < _UNDER_WAY:
            self._offer((part.size, frame), payload)
        else:
            self._say("message", part.size, frame, payload=payload)

    def on_message(self, nbytes: int, frame: Any, payload: Payload) -> None:
        payload.device = part = DevicePart(align(payload.size), nbytes)
        arrival = Arrival(frame, payload, missing=2)
        self._incoming.append((arrival, part))
        self._arrivals.append(arrival)

    def on_offer(self, number: int, clock: int, message: tuple[int, Any] | None, payload: Payload) -> None:
        if message is not None:
            self.on_message(*message, payload)
        if not 0 < len(self._incoming) <= self._batch_limit or number in self._unconfirmed:
            raise ProtocolError("an offer of no batch")
        batch, self._incoming = self._incoming, []
        arrivals = self._unconfirmed[number] = [arrival for arrival, _ in batch]
        kernel = Kernel(self._communicator)
        steps = self._communicator.receive(kernel, [part for _, part in batch])
        self._offers.accept(number, clock, self._work.transfer(kernel, steps, partial(self._count_off, arrivals)))

    def on_done(self, number: int) -> None:
        if number not in self._unconfirmed:
            raise ProtocolError("the end of no transfer")
        self._count_off(self._unconfirmed.pop(number))

    def tidy(self) -> None:
        """Break the link if the communicator has failed."""
        try:
            self._communicator.check()
        except RuntimeError as error:
            self._work.on_error(error)

    def _offer(self, message: tuple[int, Any] | None = None, payload: Payload = EMPTY) -> None:
        batch, self._outgoing = self._outgoing, []
        self._under_way += 1
        kernel = Kernel(self._communicator)
        steps = self._communicator.send(kernel, batch)
        self._offers.make(
            "offer",
            lambda number: self._work.transfer(kernel, steps, partial(self._on_sent, number)),
            message,
            payload=payload,
        )

    def _on_sent(self, number: int) -> None:
        self._say("done", number)
        self._under_way -= 1
        if self._outgoing and self._under_way < _UNDER_WAY:
            self._offer()

    def _count_off(self, arrivals: list[Arrival]) -> None:
        for arrival in arrivals:
            arrival.missing -= 1
        if not arrivals[0].missing:
            self._on_news()
