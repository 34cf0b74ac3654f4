"""The accelerator's ways into ZeroMQ's sockets, and what stands in for them where it has none."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import zmq

from tensorlink_server.wire.sockets import Socket

from .. import _accelerator

if TYPE_CHECKING:
    from .._accelerator.native import Line, Tap


class NoTap:
    def held(self) -> bytes | None:
        return None

    def pop(self) -> bytes | None:
        return None

    def close(self) -> None:
        pass


def tap_on(socket: Socket, on_input: Callable[[], object]) -> "Tap | NoTap":
    """Whoever reads the socket must first ask the tap what it holds."""
    if not _accelerator.REACHES_ZMQ:
        return NoTap()
    return _accelerator.native.Tap(socket.underlying, socket.fileno(), on_input)


def line_on(tap: "Tap | NoTap", socket: Socket, identity: bytes, fd: int | None) -> "Line | None":
    if isinstance(tap, NoTap) or fd is None:
        return None
    # Nothing is lent for encrypting. The result would wait for the socket in a place where it cannot be counted.
    is_encrypted = socket.get(zmq.MECHANISM) == zmq.CURVE
    return _accelerator.native.Line(tap, identity, fd, 0 if is_encrypted else _unsent_limit())


@functools.cache
def _unsent_limit() -> int:
    """The unsent bytes from which Linux calls a socket full. Elsewhere it is 0, so that nothing is lent."""
    try:
        with open("/proc/sys/net/ipv4/tcp_notsent_lowat", "rb") as setting:
            return int(setting.read()) % (1 << 32)  # older kernels show "no limit" as -1
    except OSError:
        return 0
