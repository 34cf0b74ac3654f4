"""The few ways in which tests look inside a client."""

import contextlib
import struct
import threading

from tensorlink._channel.twin import HEADER, UNNUMBERED
from tensorlink._links.shm.pipes import SIZES
from tensorlink._links.zmq.stream import PACKET
from tensorlink_server.wire.protocol import pack


def core(client):
    return client._member._core


def peers(client):
    return list(core(client).peers)


def connector(client):
    return client._member._connector


@contextlib.contextmanager
def locked(client):
    """Holds the client's lock as a call does, so that it reads nothing meanwhile."""
    loop = client._member._loop
    loop._enter(threading.get_ident())
    try:
        yield
    finally:
        loop._leave(threading.get_ident())


def frame(kind, sequence, *, id=0, wants=0, acks=(), key=b"", layout=b"", received=0):
    """One that defines its key and its layout anew."""
    numbers = 0 if key else UNNUMBERED, UNNUMBERED
    header = HEADER.pack(kind, wants, len(acks), *numbers, len(key), len(layout), sequence, received, id)
    return header + struct.pack(f"<{len(acks)}Q", *acks) + key + layout


def packet(link, frame, payload=b"", size=None):
    """`size` announces a payload that travels apart."""
    if link.route.transport == "zmq":
        return struct.pack("<IQ", len(frame), size or len(payload)) + frame + payload
    note = pack(((0, 0, size, False), None)) if size else b""
    return SIZES.pack(len(frame), len(payload), len(note)) + frame + payload + note


def raw_writer(link):
    if link.route.transport == "zmq":
        return lambda data: link._tether.write(PACKET, [data])
    return link._pipes._write
