"""What ZeroMQ's API leaves out, done on the TCP descriptors underneath its sockets; and their limit."""

import contextlib
import errno
import fcntl
import functools
import os
import resource
import socket
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .addresses import Address, from_sockaddr

Ends = tuple[Address, Address | None]

# The (local, remote) ends of our connections, and (local, None) for each listening socket.
owned: set[Ends] = set()

_TCP_INFO = struct.Struct("52xI12xI48xQQ4xI")  # tcpi_last_data_recv, rtt, bytes_acked, bytes_received and segs_in


class Traffic(NamedTuple):
    """What the system has seen on a connection, heartbeats included."""

    silence: float  # seconds since anything arrived
    delivered: int
    received: int
    round_trip: float = 0.0  # seconds


def out_of_descriptors() -> OSError:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return OSError(errno.EMFILE, f"too many open files for this process's limit of {limit}; raise it with ulimit -n")


def explained(error: OSError) -> OSError:
    return out_of_descriptors() if error.errno == errno.EMFILE else error


def require_spare(count: int) -> None:
    """Raise unless that many more can be opened. It opens none itself, which could starve another thread."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 <= limit < 1 << 31:
        return
    for fd in reversed(range(limit)):  # the highest are the last to be used
        try:
            fcntl.fcntl(fd, fcntl.F_GETFD)
        except OSError:
            count -= 1
            if count <= 0:
                return
    raise out_of_descriptors()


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


def traffic(fd: int) -> Traffic | None:
    """None where the system does not say."""
    if reports_traffic():
        with contextlib.suppress(OSError, struct.error), _borrow(fd) as sock:
            milliseconds, microseconds, delivered, received, _ = _tcp_info(sock)
            return Traffic(milliseconds / 1000, delivered, received, microseconds / 1e6)
    return None


@functools.cache
def reports_traffic() -> bool:
    """Tried out, because a sandbox that passes for Linux may answer with zeros."""
    if sys.platform != "linux":
        return False
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as sock:
            sock.connect(listener.getsockname())
            return _tcp_info(sock)[-1] > 0
    except struct.error:
        return False
    except OSError as error:
        return error.errno != errno.ENOPROTOOPT


def _tcp_info(sock: socket.socket) -> tuple[int, ...]:
    return _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))


def _is_owned(ends: Ends) -> bool:
    local = ends[0]
    listeners = (local, local._replace(host="0.0.0.0"), local._replace(host="::"))
    return ends in owned or any((listener, None) in owned for listener in listeners)


def _let_go_in_child() -> None:
    """A forked worker that kept our connections open would hide its parent's death from the peers."""
    if not owned:
        return
    try:
        fds: Iterable[int] = map(int, os.listdir("/dev/fd"))
    except OSError:  # out of descriptors
        fds = range(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    for fd in fds:
        ends = ends_of(fd)
        if ends is not None and _is_owned(ends):
            os.close(fd)
            # The number stays taken, because its owner may yet close it.
            if (null := os.open(os.devnull, os.O_RDWR)) != fd:
                os.dup2(null, fd, inheritable=False)
                os.close(null)
    owned.clear()


os.register_at_fork(after_in_child=_let_go_in_child)
