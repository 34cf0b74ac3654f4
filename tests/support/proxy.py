"""A TCP proxy on loopback that can record, cut or swallow what passes through."""

import contextlib
import itertools
import os
import socket
import threading
import time

# Below the range that the system hands out, so that no other socket gets the port before the test uses it.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(10_000 + (os.getppid() % 16 * 4 + _worker % 4) * 256)


def free_port():
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Proxy:
    def __init__(self, port, budget=lambda: float("inf")):
        """`budget()` gives the bytes that each new connection may carry each way before it is cut."""
        self.recorded = bytearray()
        self.swallowing = False
        self._target, self._budget = ("127.0.0.1", port), budget
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._threads = [], []
        self._closing = False
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def cut(self, sockets=None):
        for sock in sockets or list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._closing = True
        socket.create_connection(self._listener.getsockname()).close()
        self._acceptor.join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for sock in [self._listener, *self._sockets]:
            sock.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            self._sockets.append(near)
            if self._closing:
                return
            try:
                far = socket.create_connection(self._target)
            except OSError:
                self.cut([near])
                continue
            self._sockets.append(far)
            budget = self._budget()
            for arguments in [(near, far, budget), (far, near, budget)]:
                arguments[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._threads.append(threading.Thread(target=self._pump, args=arguments))
                self._threads[-1].start()

    def _pump(self, source, target, budget):
        has_swallowed = False
        with contextlib.suppress(OSError):
            while budget > 0 and (data := source.recv(int(min(budget, 1 << 16)))):
                budget -= len(data)
                self.recorded += data
                if not (has_swallowed := has_swallowed or self.swallowing):
                    target.sendall(data)
        if not self.swallowing:
            self.cut([source, target])


class Network(list):
    """The proxies in front of some clients."""

    def cut(self):
        for proxy in self:
            proxy.cut()

    def swallow(self, is_on):
        """The connections that have lost bytes meanwhile stay silent."""
        for proxy in self:
            proxy.swallowing = is_on


@contextlib.contextmanager
def behind_proxies(join, budget=lambda: float("inf"), transport="zmq", kind=Proxy, **options):
    """A sender and a receiver, each of which the other can reach only through a proxy."""
    ports = {"sender": free_port(), "receiver": free_port()}
    with kind(ports["sender"], budget) as first, kind(ports["receiver"], budget) as second:
        clients = [
            join(name, transport=transport, bind=f"127.0.0.1:{ports[name]}", advertise=proxy.address, **options)
            for name, proxy in zip(ports, (first, second), strict=True)
        ]
        yield *clients, Network([first, second])


class SlowProxy(Proxy):
    rate = 50_000

    def _pump(self, source, target, budget):
        with contextlib.suppress(OSError):
            # A read that began before the rate was lowered must not let everything through.
            while data := source.recv(min(self.rate // 50, 1 << 16)):
                target.sendall(data)
                time.sleep(len(data) / self.rate)
        self.cut([source, target])
