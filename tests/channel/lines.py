"""Channels on ZeroMQ sockets of the test's own. These meet in memory, so a packet has arrived when it has been sent."""

import contextlib
import ctypes
import select
import struct
import sys

import zmq

from tensorlink import _channel
from tensorlink._channel import MESSAGE
from tensorlink._channel.twin import HEADER
from tensorlink._memory.payload import Inline

from .parts import End

SIZES = struct.Struct("<IQ")
_ADDRESS = "inproc://lines"
_LENT = []  # kept for good, since a failed test may close its part at any time


class Plug:
    """A socket, and the accelerator's way into it."""

    def __init__(self, context, kind):
        self.socket, self._kind, self.reports = context.socket(kind), kind, 0
        self.socket.linger = self.socket.hwm = 0
        self.direct = _channel.native.Socket(self.socket.underlying, self.socket.fileno(), self._on_input)

    def is_signalled(self):
        """Whether a thread that sleeps on the descriptor would wake."""
        poll = select.poll()
        poll.register(self.socket.fileno(), select.POLLIN)
        return bool(poll.poll(0))

    def read(self):
        """As the loop would: each message as its identity, which is empty on a DEALER socket, and its parts."""
        messages = []
        while (identity := self.direct.held()) is not None or self.direct.readable():
            if identity is None:
                identity = self.socket.recv(zmq.NOBLOCK) if self._kind == zmq.ROUTER else b""
            body = self.direct.pop()
            parts = [self.socket.recv(zmq.NOBLOCK) if body is None else body]
            while self.socket.get(zmq.RCVMORE):
                parts.append(self.socket.recv(zmq.NOBLOCK))
            messages.append((identity, parts))
        return messages

    def close(self):
        self.direct.close()
        self.socket.close()

    def _on_input(self):
        self.reports += 1


class LineEnd(End):
    def __init__(self, plug, identity):
        super().__init__(_channel.native.Line(plug.direct, identity, -1, 0))
        self.plug, self.identity = plug, identity

    def read(self):
        for identity, (packet, *attachments) in self.plug.read():
            assert identity == self.identity
            end = SIZES.size + SIZES.unpack_from(packet)[0]
            self.feed(packet[SIZES.size : end], Inline(b"".join([packet[end:], *attachments])))

    def replug(self, fd, on_input):
        socket = self.plug.socket
        self.plug.direct = _channel.native.Socket(socket.underlying, fd, on_input)
        self.channel.wire = self.wire = _channel.native.Line(self.plug.direct, self.identity, -1, 0)

    def write(self, *parts):
        """Past the channel."""
        self.plug.socket.send_multipart([self.identity, *parts] if self.identity else parts)

    def lend(self, data):
        """Likewise. The list gets an item when the part is closed. pyzmq would need a thread to say so."""
        libzmq = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__)
        returned, part = [], (ctypes.c_uint64 * 8)()
        on_done = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: returned.append(None))
        _LENT.append((data, on_done))
        if self.identity:
            self.plug.socket.send(self.identity, zmq.SNDMORE)
        assert libzmq.zmq_msg_init_data(part, data, ctypes.c_size_t(len(data)), on_done, None) == 0
        assert libzmq.zmq_msg_send(part, ctypes.c_void_p(self.plug.socket.underlying), 0) == len(data)
        return returned

    def packet(self, size, payload=b"", *, kind=MESSAGE, frame_size=HEADER.size):
        """For its next frame, with the first key and layout. It announces a payload of that size."""
        return SIZES.pack(frame_size, size) + HEADER.pack(kind, 0, 0, 0, 0, 0, 0, self.channel.sent + 1, 0, 7) + payload


class Lines(contextlib.ExitStack):
    """One listening socket, and those that dial it."""

    def __init__(self):
        super().__init__()
        self._context, self._count = self.enter_context(zmq.Context()), 0
        self.router = self._plug(zmq.ROUTER)
        self.router.socket.router_mandatory = True
        self.router.socket.bind(_ADDRESS)

    def connect(self, data=b"data"):
        """A dialled end and an accepted one, which know each other's key and the layout of such data."""
        dealer, self._count = self._plug(zmq.DEALER), self._count + 1
        dealer.socket.routing_id = identity = b"%d" % self._count
        dealer.socket.connect(_ADDRESS)
        ends = LineEnd(dealer, b""), LineEnd(self.router, identity)
        for sender, receiver in (ends, ends[::-1]):
            assert sender.send(data)
            receiver.read()
            assert receiver.take() == data
        for end in ends:
            assert (end.plug.read(), end.plug.is_signalled()) == ([], False)
            end.plug.reports = 0
        return ends

    def _plug(self, kind):
        return self.enter_context(contextlib.closing(Plug(self._context, kind)))
