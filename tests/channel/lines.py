"""Channels on ZeroMQ sockets of the test's own. These meet in memory, so a packet has arrived when it has been sent."""

import contextlib
import ctypes
import select
import struct
import sys
import threading

import zmq

from tensorlink import _channel
from tensorlink._channel import MESSAGE
from tensorlink._channel.twin import HEADER
from tensorlink._links.zmq.stream import ACK, PACKET, Stream
from tensorlink._links.zmq.tether import NO_ROOM
from tensorlink._memory.payload import Inline

from .parts import End, Record

DATA = b"data"
LARGE = bytes(range(256)) * 400
SIZES = struct.Struct("<IQ")
_ADDRESS = "inproc://lines"
_LENT = []  # kept for good, since a failed test may close its part at any time


def owed_for(end, id):
    end.ledger.owed[owed := Record(id=id, counts=_channel.native.Counts())] = None
    return owed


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
    def __init__(self, plug, identity, secret):
        super().__init__()
        self.plug, self.identity = plug, identity
        self.stream, self.lock = Stream(secret, not identity), threading.Lock()
        self.gate = self.ledger, self.lock.acquire, self.lock.release
        self.channel.wire = self.wire = _channel.native.Line(self.stream, *self.gate)
        self.wire.attach(plug.direct, identity)

    def read(self):
        for identity, [record] in self.plug.read():
            assert identity == self.identity
            kind, packet = self.stream.read(record, NO_ROOM)
            if kind == PACKET:
                end = SIZES.size + SIZES.unpack_from(packet)[0]
                self.feed(bytes(packet[SIZES.size : end]), Inline(bytes(packet[end:])))

    def left(self):
        """The bodies of the records that the channel has left for the link."""
        messages = self.plug.read()
        assert {identity for identity, _ in messages} <= {self.identity}
        return [bytes(self.stream.read(record, NO_ROOM)[1]) for _, [record] in messages]

    def replug(self, fd, on_input):
        self.plug.direct = _channel.native.Socket(self.plug.socket.underlying, fd, on_input)
        self.wire.close()
        self.wire.attach(self.plug.direct, self.identity)

    def record(self, body, kind=PACKET):
        """The stream's next one, which is not sent."""
        return bytes(self.stream.write(kind, [body]))

    def write(self, body, kind=PACKET):
        """Past the channel."""
        self.write_parts(self.record(body, kind))

    def write_parts(self, *parts):
        """Past the stream too."""
        self.plug.socket.send_multipart([self.identity, *parts] if self.identity else parts)

    def lend(self, body):
        """As `write`. The list gets an item when the part is closed. pyzmq would need a thread to say so."""
        libzmq, data = ctypes.CDLL(sys.modules[zmq.backend.Socket.__module__].__file__), self.record(body)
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

    def __init__(self, secret):
        super().__init__()
        self._context, self._count, self._secret = self.enter_context(zmq.Context()), 0, secret
        self.router = self._plug(zmq.ROUTER)
        self.router.socket.router_mandatory = True
        self.router.socket.bind(_ADDRESS)

    def connect(self, data=DATA):
        """A dialled end and an accepted one, which know each other's key and the layout of such data."""
        dealer, self._count = self._plug(zmq.DEALER), self._count + 1
        dealer.socket.routing_id = identity = b"%d" % self._count
        dealer.socket.connect(_ADDRESS)
        ends = LineEnd(dealer, b"", self._secret), LineEnd(self.router, identity, self._secret)
        for sender, receiver in (ends, ends[::-1]):
            sender.write(b"", ACK)  # the first record of a key is Python's
            assert sender.send(data)
            receiver.read()
            assert receiver.take() == data
        for end in ends:
            assert (end.plug.read(), end.plug.is_signalled()) == ([], False)
            end.plug.reports = 0
        return ends

    def _plug(self, kind):
        return self.enter_context(contextlib.closing(Plug(self._context, kind)))
