"""A slow network on loopback."""

import contextlib
import select
import socket
import threading
import time
from collections.abc import Iterator

import tensorlink as tl

from .pair import Pair

_HOST = "127.0.0.1"
_PACKET = 1 << 14


@contextlib.contextmanager
def throttled_client(pair: Pair, bits_per_second: float) -> Iterator[tl.GroupClient]:
    """A client that its peer reaches through a proxy, at that rate in each direction."""
    with socket.create_server((_HOST, 0)) as probe:
        behind = probe.getsockname()
    with socket.create_server((_HOST, 0)) as listener:
        acceptor = threading.Thread(target=_accept, args=(listener, behind, bits_per_second / 8), daemon=True)
        acceptor.start()
        address, group = pair.options.address, pair.fresh_name()
        bind, advertise = f"{_HOST}:{behind[1]}", f"{_HOST}:{listener.getsockname()[1]}"
        try:
            with tl.GroupClient(address, group=group, transport="zmq", bind=bind, advertise=advertise) as client:
                yield client
            pair.meet()  # the other's goodbye may pass through this proxy
        finally:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, behind: tuple[str, int], rate: float) -> None:
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_join, args=(listener.accept()[0], behind, rate), daemon=True).start()


def _join(near: socket.socket, behind: tuple[str, int], rate: float) -> None:
    with contextlib.suppress(OSError), near, socket.create_connection(behind) as far:
        back = threading.Thread(target=_pump, args=(far, near, rate), daemon=True)
        back.start()
        _pump(near, far, rate)
        back.join()


def _pump(source: socket.socket, target: socket.socket, rate: float) -> None:
    due, is_idle = 0.0, True
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_PACKET):
            # A late wake-up is made up for while data waits, as a real link would not have paused. Idle time is lost.
            due = (time.monotonic() if is_idle else due) + len(data) / rate
            time.sleep(max(due - time.monotonic(), 0))
            is_idle = not select.select([source], [], [], 0)[0]
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
