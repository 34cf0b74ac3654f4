"""A server in a process of its own, which outlives the process that starts it.

It serves while it has a member, or while somebody holds it by a connection to its door, which is a second port. The
door greets with a random token, which tells this server from whatever gets its ports later. The token admits nobody.
"""

import contextlib
import json
import os
import resource
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import time
from typing import NamedTuple

from .lifetime import POLL_INTERVAL, WatchedServer
from .wire.addresses import Address, parse_address
from .wire.sockets import Port

# Terminals and launchers send these to a whole job. Ranks that catch one, to save their work, still need their server.
_FOR_THE_RANKS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2


class Whereabouts(NamedTuple):
    host: str
    port: int
    door: int
    token: str


class Hold(NamedTuple):
    """Keeps a server running, until it is released or its process ends."""

    whereabouts: Whereabouts
    connection: socket.socket

    @property
    def address(self) -> Address:
        return Address(self.whereabouts.host, self.whereabouts.port)

    def release(self) -> None:
        with self.connection, contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)  # also for forked children, which have a copy


def start_sidecar(host: str, secret: bytes) -> Hold:
    ours, theirs = socket.socketpair()
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(ours)
        with theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever default timeout the program has set
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, host],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        try:
            ours.sendall(f"{secret.hex()}\n".encode())  # not an argument, which every user could read
            with ours.makefile() as lines:
                answer = json.loads(lines.readline())
        except (OSError, ValueError):
            answer = "its process ended"
        if isinstance(answer, str):
            raise OSError(f"cannot start a server: {answer}")
        on_failure.pop_all()
    return Hold(Whereabouts(*answer), ours)


def hold_sidecar(whereabouts: Whereabouts, timeout: float) -> Hold | None:
    """None if that server has ended. Raises `OSError` if there is no telling."""
    with contextlib.ExitStack() as on_failure, contextlib.suppress(ConnectionError):
        door = on_failure.enter_context(socket.create_connection((whereabouts.host, whereabouts.door), timeout))
        expected = whereabouts.token.encode()
        while expected:
            part = door.recv(len(expected))
            if not part or not expected.startswith(part):
                return None
            expected = expected[len(part) :]
        on_failure.pop_all()
        return Hold(whereabouts, door)
    return None


def _serve(host: str, starter: socket.socket) -> None:
    with contextlib.ExitStack() as stack:
        with starter.makefile("rw") as channel:
            if not (secret := bytes.fromhex(channel.readline())):
                return
            try:
                server = stack.enter_context(WatchedServer(str(Address(host, 0)), secret=secret))
                door = stack.enter_context(contextlib.closing(Port(Address(host, 0))))
            except OSError as error:
                print(json.dumps(str(error)), file=channel)
                return
            whereabouts = Whereabouts(*parse_address(server.address), door.address.port, secrets.token_hex(8))
            print(json.dumps(whereabouts), file=channel)
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # whoever reads the starter's output waits for its end
        _keep_door(server, door.socket, whereabouts.token.encode(), starter)


def _keep_door(server: WatchedServer, door: socket.socket, token: bytes, starter: socket.socket) -> None:
    with selectors.DefaultSelector() as selector:
        for each in (door, starter):
            selector.register(each, selectors.EVENT_READ, each)
        while len(selector.get_map()) > 1 or not server.is_empty:
            for key, _ in selector.select(POLL_INTERVAL):
                if key.data is not door:  # a holder says nothing, so this is its end
                    selector.unregister(key.data)
                    key.data.close()
                elif holder := _greet(door, token):
                    selector.register(holder, selectors.EVENT_READ, holder)


def _greet(door: socket.socket, token: bytes) -> socket.socket | None:
    try:
        holder, _ = door.accept()
    except OSError:
        time.sleep(POLL_INTERVAL)  # it may be out of descriptors
        return None
    with contextlib.suppress(OSError):  # the selector will report that it has gone
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # its other end may lose power
        if sys.platform == "linux":
            holder.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        holder.sendall(token)
    return holder


# The fork leaves the starter no child to reap. The process group stays, so a launcher's SIGKILL still arrives.
if __name__ == "__main__" and os.fork() == 0:
    for number in _FOR_THE_RANKS:
        signal.signal(number, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each client costs two descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    _serve(sys.argv[1], socket.socket(fileno=sys.stdin.fileno()))
