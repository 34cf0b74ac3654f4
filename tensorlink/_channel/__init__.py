"""The data plane: what changes with every message. It is in C where that has been compiled, and else in Python.

`twin.py` is the Python form, and describes both. The C form adds wires, by which it reaches rings in shared memory
and ZeroMQ's sockets without Python.
"""

import os
import sys
from typing import TYPE_CHECKING

import zmq

from tensorlink_server.wire.protocol import ProtocolError

from .._memory.payload import EMPTY, Inline
from .twin import ACK, CONTROL, MAX_ACKS, MESSAGE, OVERHEAD_BYTES, REPLY

__all__ = [
    "ACK",
    "CONTROL",
    "MAX_ACKS",
    "MESSAGE",
    "OBSTACLE",
    "OVERHEAD_BYTES",
    "REACHES_ZMQ",
    "REPLY",
    "Channel",
    "Counts",
    "Inlet",
    "Ledger",
    "Message",
    "Outlet",
    "native",
]

OBSTACLE: str | None = None  # why `native` is not in use
REACHES_ZMQ = False  # it also takes a pyzmq that shows libzmq's functions

if os.environ.get("TENSORLINK_ACCELERATOR") == "0":
    OBSTACLE = "TENSORLINK_ACCELERATOR=0 turns it off"
else:
    try:
        from . import native
    except ImportError as error:
        OBSTACLE = f"it could not be loaded ({error}); reinstall tensorlink where a C compiler is at hand"
    else:
        native.set_up(Inline, EMPTY, ProtocolError)
        REACHES_ZMQ = native.load_zmq(os.fsencode(sys.modules[zmq.backend.Socket.__module__].__file__ or ""))

if TYPE_CHECKING or OBSTACLE:
    from .twin import Channel, Counts, Inlet, Ledger, Message, Outlet
else:
    Channel, Counts, Inlet = native.Channel, native.Counts, native.Inlet
    Ledger, Message, Outlet = native.Ledger, native.Message, native.Outlet
