"""ZeroMQ with nothing on top of it, which is the least that tensorlink's network transport could take."""

import contextlib
import os
from collections.abc import Callable, Iterator

import torch
import zmq

from .pair import MIB, Pair

Ends = tuple[Callable[[torch.Tensor], None], Callable[[], torch.Tensor]]  # send and receive

_COPIED_BYTES = 256 << 10  # up to here, a copy costs less than hearing that ZeroMQ has finished with the memory


@contextlib.contextmanager
def bare_socket(pair: Pair) -> Iterator[zmq.Socket]:
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        port = pair.share(socket.bind_to_random_port("tcp://127.0.0.1") if pair.first else 0)[0]
        if not pair.first:
            socket.connect(f"tcp://127.0.0.1:{port}")
        yield socket


def bare_ends(socket: zmq.Socket, like: torch.Tensor) -> dict[str, Ends]:
    """Two ways of waiting. There is no header, and the tensor goes into a buffer that is reused."""
    buffer = torch.zeros_like(like)
    pieces = _chunks(buffer)

    def send(value: torch.Tensor) -> None:
        if value.nbytes <= _COPIED_BYTES:
            socket.send(value.numpy())
        else:
            zmq.MessageTracker(*[socket.send(chunk, copy=False, track=True) for chunk in _chunks(value)]).wait()

    def sleep_and_receive() -> torch.Tensor:
        for piece in pieces:
            socket.recv_into(piece)
        return buffer

    def spin_and_receive(events: int = int(zmq.EVENTS), readable: int = int(zmq.POLLIN)) -> torch.Tensor:
        while not socket.get(events) & readable:
            os.sched_yield()
        return sleep_and_receive()

    return {"sleeping": (send, sleep_and_receive), "spinning": (send, spin_and_receive)}


def _chunks(tensor: torch.Tensor) -> list[memoryview]:
    whole = tensor.numpy().data.cast("B")
    return [whole[start : start + MIB] for start in range(0, len(whole), MIB)]
