"""What ZeroMQ's API leaves out, done on the TCP descriptors underneath its sockets."""

import contextlib
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator

from .addresses import Address, from_sockaddr

Ends = tuple[Address, Address | None]

# The (local, remote) ends of our connections, and (local, None) for each listening socket.
owned: set[Ends] = set()

_LAST_DATA_RECEIVED = struct.Struct("52xI")  # tcpi_last_data_recv, in Linux's struct tcp_info


@contextlib.contextmanager
def _borrow(fd: int) -> Iterator[socket.socket]:
    # With a default timeout set, wrapping makes the descriptor non-blocking: unless told that it already is.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    borrowed = socket.socket(socket.AF_INET6, kind, 0, fd)  # the family only sizes the buffer for addresses
    try:
        yield borrowed
    finally:
        borrowed.detach()


def ends_of(fd: int) -> Ends | None:
    """The addresses of a TCP socket, or None if `fd` is anything else by now."""
    try:
        if not stat.S_ISSOCK(os.fstat(fd).st_mode):
            return None
        with _borrow(fd) as sock:
            local = sock.getsockname()
            if type(local) is not tuple or type(local[0]) is not str:
                return None
            if sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) != socket.SOCK_STREAM:
                return None
            try:
                return from_sockaddr(local), from_sockaddr(sock.getpeername())
            except OSError:
                return from_sockaddr(local), None
    except OSError:
        return None


def shut_down(fd: int) -> None:
    with contextlib.suppress(OSError), _borrow(fd) as sock:
        sock.shutdown(socket.SHUT_RDWR)


def silence(fd: int) -> float:
    """Seconds since anything arrived, heartbeats included. 0 where the system does not say."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error), _borrow(fd) as sock:
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
            return float(_LAST_DATA_RECEIVED.unpack(info)[0] / 1000)
    return 0.0


def _is_owned(ends: Ends) -> bool:
    local = ends[0]
    listeners = (local, local._replace(host="0.0.0.0"), local._replace(host="::"))
    return ends in owned or any((listener, None) in owned for listener in listeners)


def _let_go_in_child() -> None:
    """A forked worker that kept our connections open would hide its parent's death from the peers."""
    if not owned:
        return
    null = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/dev/fd")):
        ends = ends_of(fd)
        if ends is not None and _is_owned(ends):
            os.dup2(null, fd, inheritable=False)
    os.close(null)
    owned.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
