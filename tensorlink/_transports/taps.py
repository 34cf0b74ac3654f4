"""The accelerator's ways into ZeroMQ's sockets, and what stands in for them where it has none."""

from collections.abc import Callable
from typing import TYPE_CHECKING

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


def line_on(tap: "Tap | NoTap", identity: bytes) -> "Line | None":
    return None if isinstance(tap, NoTap) else _accelerator.native.Line(tap, identity)
