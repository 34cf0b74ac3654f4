"""The channel's objects on memory of the test's own, without a client around them."""

import contextlib
import ctypes
import mmap
import os
from collections import deque
from types import SimpleNamespace

from tensorlink import _channel
from tensorlink._channel import MESSAGE, REPLY
from tensorlink._links.shm.pipes import SIZES
from tensorlink._memory.payload import Inline, Pieces
from tensorlink._values.capture import Flattened
from tensorlink_server.wire.protocol import ProtocolError

KEY = "key"
_ALIGNMENT = 128


class Rings:
    """The two ends of one pair of rings. They lie on the heap, where AddressSanitizer watches their edges."""

    def __init__(self, is_shared=False):
        size = _channel.native.MAPPING_BYTES + _ALIGNMENT
        self.memory = mmap.mmap(-1, size) if is_shared else bytearray(size)
        self._start = -address_of(self.memory) % _ALIGNMENT
        self.address = address_of(self.memory) + self._start
        self._bells = [os.pipe2(os.O_NONBLOCK) for _ in range(2)]
        self.first = _channel.native.Ring(self.memory, self.address, True, self._bells[0][1])
        self.second = _channel.native.Ring(self.memory, self.address, False, self._bells[1][1])

    def rung_by(self, end):
        """How often that end has rung since the last look."""
        with contextlib.suppress(BlockingIOError):
            return len(os.read(self._bells[end is self.second][0], 4096))
        return 0

    def forge(self, position, forged):
        """As a faulty peer could. It finds the positions by their value, so their layout is free to change."""
        words = memoryview(self.memory)[self._start : self._start + _channel.native.MAPPING_BYTES].cast("Q")
        places = [index for index, word in enumerate(words) if word == position]
        assert places
        for index in places:
            words[index] = forged % (1 << 64)

    def close(self):
        self.first.close()
        self.second.close()
        for pipe in self._bells:
            for fd in pipe:
                os.close(fd)


class Record:
    """A receive, a slot for a reply, or a reply that is owed: whichever fields the channel reads and writes."""

    box = taken = owed = peer = message = counts = None
    done = in_line = is_settled = False
    is_plain = True
    number = id = 0
    wants = 1
    callbacks = ()

    def __init__(self, name=None, **fields):
        vars(self).update(fields, name=name)


class Layout:
    """Its bytes are the payload's size, a colon, and anything."""

    def __init__(self, data):
        size, colon, rest = data.partition(b":")
        if not (colon and size.isdigit() and len(size) < 9):
            raise ProtocolError("malformed layout")
        self.data, self.size, self.nbytes, self.has_cuda = data, int(size), int(size) + 1, rest == b"cuda"


def check_payload(layout, payload):
    if layout.size != payload.size + (payload.device.size if payload.device else 0):
        raise ProtocolError("a payload of another size")


class Link:
    route, device_route = "host", "device"

    def __init__(self):
        self.sent = deque()  # frames with their payloads

    def send(self, frame, payload):
        self.sent.append((frame, payload))


class End:
    """One channel of either form, with as much of a core as it takes to carry messages."""

    def __init__(self, wire=None, form=None):
        self.form = form = form or _channel.native
        self.ledger = ledger = form.Ledger()
        self.times_owing = 0
        ledger.parse_layout, ledger.check_payload, ledger.on_owing = Layout, check_payload, self._on_owing
        ledger.limit = ledger.threshold = float("inf")
        self.link = Link()
        self.channel = form.Channel(ledger, self.link)
        self.channel.wire = self.wire = wire
        self.outlets, self.inlets = {}, {}

    def outlet(self, key=KEY):
        if key not in self.outlets:
            self.outlets[key] = self.form.Outlet(self.ledger, key)
            self.outlets[key].peer = self.channel
        return self.outlets[key]

    def inlet(self, key=KEY):
        if key not in self.inlets:
            self.inlets[key] = inlet = self.form.Inlet(self.ledger, key)
            inlet.is_open, inlet.peer = True, self.channel
        return self.inlets[key]

    def feed(self, frame, payload):
        rest = self.channel.feed(frame, payload)
        if rest and rest[0] == MESSAGE:
            _, key, number, message = rest
            self.channel.inlets[number] = inlet = self.inlet(key)
            if len(inlet.messages) < len(inlet.receives):
                inlet.receives[len(inlet.messages)].done = True
            inlet.messages.append(message)
        elif rest and rest[0] == REPLY:
            rest[1].message, rest[1].done = rest[2], True
        return rest

    def read(self):
        """As the link would."""
        for frame, payload in unpacked(read_all(self.wire)):
            self.feed(frame, payload)

    def send(self, data, reply=None):
        """Without the lock."""
        return self.outlet().try_send(flattened(data), reply)

    def peek(self, timeout=0.0):
        return self.inlet().peek(Record(), timeout)

    def take(self):
        """Without the lock. The payload, or None."""
        message = self.peek()
        return contents(message) if message and self.inlet().try_take(Record(), message, None) else None

    def _on_owing(self):
        self.times_owing += 1


def acquainted(rings, data=b"data"):
    """A sender and a receiver that know the key, and the layout of such data, by their numbers."""
    sender, receiver = End(rings.first), End(rings.second)
    assert sender.send(data)
    receiver.read()
    assert receiver.take() == data
    return sender, receiver


def flattened(*buffers, tag=b"", alignment=64):
    """A `bytearray` is known by its address, as a tensor is."""
    parts, end = [], 0
    for buffer in buffers:
        offset = -(-end // alignment) * alignment
        parts.append((buffer, address_of(buffer) if type(buffer) is bytearray else 0, offset, len(buffer), False))
        end = offset + len(buffer)
    return Flattened(b"%d:%s" % (end, tag), sum(map(len, buffers)), [], parts, end)


def captured(value, is_lent=False, on_device=0):
    """The payload that a call with the lock would make of it."""
    data = bytearray(value.host_size)
    for buffer, _, offset, size, _ in value.parts:
        data[offset : offset + size] = buffer
    del data[len(data) - on_device :]
    payload = Pieces([memoryview(data)], None) if is_lent else Inline(bytes(data))
    payload.device = SimpleNamespace(size=on_device) if on_device else None
    return payload


def contents(message):
    """It leaves the payload in its wire. None if the payload did not come inside its frame."""
    if not message.is_inline:
        assert message.tail(1) is None and not message.copy_to(1, 0, 0)
        return None
    data = message.tail(message.layout.size)  # which also counts the bytes that are on a GPU
    target, half = bytearray(len(data) + 1), len(data) // 2
    assert message.copy_to(address_of(target), 0, half) and message.copy_to(address_of(target) + half, half, len(data))
    assert target[:-1] == data and message.tail(half) == data[len(data) - half :]
    return data


def packed(frame, payload=b"", note=b""):
    return SIZES.pack(len(frame), len(payload), len(note)) + frame + payload + note


def unpacked(data):
    packets = []
    while data:
        frame, payload, note = SIZES.unpack_from(data)
        assert not note and len(data) >= SIZES.size + frame + payload
        data = data[SIZES.size :]
        packets.append((data[:frame], Inline(data[frame : frame + payload])))
        data = data[frame + payload :]
    return packets


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def capacity():
    with contextlib.closing(Rings()) as rings:
        return rings.first.write(bytes(_channel.native.MAPPING_BYTES))


def read_all(ring):
    buffer = memoryview(bytearray(_channel.native.MAPPING_BYTES))
    return bytes(buffer[: ring.readinto(buffer) or 0])
