"""A server in a process of its own, which outlives the process that starts it.

It serves until its lifeline, a connection that carries nothing, has ended and its last member has left.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from typing import Self

from .lifetime import POLL_INTERVAL, WatchedServer
from .wire.addresses import Address, parse_address


class Sidecar:
    """Starts the server. It ends with the `with` block, unless `keep()` was called."""

    def __init__(self, bind: Address, secret: bytes, lifeline: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._channel = ours.makefile("rw")
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, str(bind), str(lifeline.fileno())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[lifeline.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        try:
            print(secret.hex(), file=self._channel, flush=True)  # not an argument, which every user could read
            answer = json.loads(self._channel.readline())
        except (OSError, ValueError):
            answer = {"error": "its process ended"}
        if "error" in answer:
            self.__exit__()
            raise OSError(f"cannot start a server: {answer['error']}")
        self.address = parse_address(answer["address"])

    def keep(self) -> None:
        print("keep", file=self._channel, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            self._channel.close()


def _serve(bind: str, lifeline: socket.socket) -> None:
    with socket.socket(fileno=sys.stdin.fileno()) as starter, starter.makefile("rw") as channel:
        if not (secret := bytes.fromhex(channel.readline())):
            return
        try:
            server = WatchedServer(bind, secret=secret)
        except OSError as error:
            print(json.dumps({"error": str(error)}), file=channel, flush=True)
            return
        print(json.dumps({"address": server.address}), file=channel, flush=True)
        kept = channel.readline()
    with server:
        if kept:
            _await_end(lifeline)
            while not server.is_empty:
                time.sleep(POLL_INTERVAL)


def _await_end(lifeline: socket.socket) -> None:
    lifeline.setblocking(True)
    lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # its other end may lose power
    if sys.platform == "linux":
        lifeline.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    with lifeline, contextlib.suppress(OSError):
        lifeline.recv(1)


# The fork leaves the starter no child to reap. The process group stays, so a launcher's signals still arrive.
if __name__ == "__main__" and os.fork() == 0:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
