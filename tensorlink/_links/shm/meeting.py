"""How two processes find out that they can share memory: by reaching each other's Unix socket.

The dialling client opens a socket with a random abstract name, and the other tries to connect to it.
Abstract sockets have no permissions, so the visitor checks the owner and the host checks a token.
With the token, the visitor leaves the host's ends of two pipes, and the file of two rings if both have the accelerator.
The socket's name says whether the host has.
"""

import contextlib
import hmac
import os
import resource
import socket

from tensorlink_server.wire.relay import user_of

from ... import _channel
from ..._base.descriptor import Descriptor
from .pipes import Pipes, receive_descriptors, send_descriptors
from .rings import RingPipes, ring_file


def _abstract_name(link_id: bytes, takes_rings: bool) -> bytes:
    return b"\0tensorlink-" + link_id.hex().encode() + b"-rings" * takes_rings


class UnixListener:
    def __init__(self, link_id: bytes) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.setblocking(False)
            self._socket.bind(_abstract_name(link_id, _channel.OBSTACLE is None))
            self._socket.listen()
        except OSError:
            self._socket.close()
            raise

    def admit(self, token: bytes) -> Pipes | None:
        """The visitor that has left this token, if there is one."""
        while True:
            try:
                visitor, _ = self._socket.accept()
            except OSError:
                return None
            visitor.setblocking(False)
            with contextlib.suppress(OSError):
                shown, ends = receive_descriptors(visitor, ["r", "w", "r", "r+"], len(token) + 1)
                if len(ends) == 3 and hmac.compare_digest(shown, token + b"p"):
                    return Pipes(visitor, *ends)
                if len(ends) == 4 and hmac.compare_digest(shown, token + b"r") and _channel.OBSTACLE is None:
                    return RingPipes(visitor, ends[0], ends[1], ends[2], ends[3], is_first=False)
            visitor.close()

    def close(self) -> None:
        self._socket.close()


def descriptors_are_scarce() -> bool:
    """Whether half are in use. Shared memory takes four more for each peer than ZeroMQ does."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    with socket.socket(socket.AF_UNIX) as lowest_free:
        return 0 < limit <= 2 * lowest_free.fileno()


def visit(link_id: bytes, token: bytes) -> Pipes:
    """Raises `OSError`, saying why, if the listener is out of reach."""
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.setblocking(False)
        takes_rings = not sock.connect_ex(_abstract_name(link_id, True))
        if not takes_rings and sock.connect_ex(_abstract_name(link_id, False)):
            raise OSError("the peers are on different hosts or in different network namespaces")
        if user_of(sock) != os.geteuid():
            raise OSError("the peers run as different users")
        our_reader, their_writer = _pipe()
        their_reader, our_writer = _pipe()
        theirs = [end.fileno() for end in (their_reader, their_writer, our_reader)]
        if takes_rings and _channel.OBSTACLE is None:
            with ring_file() as file:
                pipes: Pipes = RingPipes(sock, our_reader, our_writer, their_reader, file, is_first=True)
                send_descriptors(sock, token + b"r", [*theirs, file.fileno()])
        else:
            pipes = Pipes(sock, our_reader, our_writer, their_reader)
            send_descriptors(sock, token + b"p", theirs)
        on_failure.pop_all()
    their_writer.close()
    return pipes


def _pipe() -> list[Descriptor]:
    return list(map(Descriptor, os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC), "rw"))
