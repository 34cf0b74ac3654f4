"""The accelerator's objects on memory of the test's own, without a client around them."""

import contextlib
import ctypes
import os
import struct
import threading
from collections import deque

import msgpack

from tensorlink._core.frames import MESSAGE, NO_ANSWER

KEY, LAYOUT = "key", b"layout"
_ALIGNMENT = 128


class Rings:
    """The two ends of one pair of rings. They lie on the heap, where AddressSanitizer watches their edges."""

    def __init__(self):
        size = _channel.native.MAPPING_BYTES
        self.memory = bytearray(size + _ALIGNMENT)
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


class End:
    """A permit on one end of a ring, with all that it reads and writes."""

    def __init__(self, ring, key=KEY, credit=float("inf")):
        self.ring, self.packed_key, self.credit = ring, msgpack.packb(key), credit
        self.lock, self.terms = threading.RLock(), object()
        self.urgent, self.journal, self.receipts, self.taken = deque(), [], [], []
        self.gate = _channel.native.Gate(self.lock.acquire, self.lock.release, self.urgent, self.journal)
        self.permit = self.issue()

    def issue(self):
        gate = self.gate
        return _channel.native.Permit(
            gate, gate.era, self.ring, self.packed_key, self.receipts, self.terms, self.credit
        )

    def send(self, payload, id=1, cost=1, layout=LAYOUT):
        source = bytearray(payload)
        return self.permit.send(id, cost, layout, address_of(source), len(source))

    def take(self, size, layout=LAYOUT, patience=0.0):
        """The outcome, and the memory that was offered for the payload."""
        target = bytearray(size)
        return self.permit.take(layout, address_of(target), size, patience, self.taken, None), target

    def forget(self):
        for each in (self.journal, self.receipts, self.taken):
            each.clear()


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def capacity():
    with contextlib.closing(Rings()) as rings:
        return rings.first.write(bytes(_channel.native.MAPPING_BYTES))


def read_all(ring):
    buffer = memoryview(bytearray(_channel.native.MAPPING_BYTES))
    return bytes(buffer[: ring.readinto(buffer) or 0])


def message(payload, id=1, receipts=(), key=KEY, layout=LAYOUT):
    """As Python sees it."""
    return (MESSAGE, tuple(receipts), key, id, NO_ANSWER, layout), payload


def framed(body):
    return struct.pack("<I", len(body)) + body


def packet(*fields, **named):
    return framed(msgpack.packb(message(*fields, **named)))
