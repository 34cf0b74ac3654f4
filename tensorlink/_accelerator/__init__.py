"""The optional C code that moves tensors by a shorter way. Use `native` only if `OBSTACLE` is None."""

import os
import sys

import zmq

__all__ = ["OBSTACLE", "REACHES_ZMQ", "native"]

OBSTACLE: str | None = None
REACHES_ZMQ = False  # it also takes a pyzmq that shows libzmq's functions

if os.environ.get("TENSORLINK_ACCELERATOR") == "0":
    OBSTACLE = "TENSORLINK_ACCELERATOR=0 turns it off"
else:
    try:
        from . import native
    except ImportError as error:
        OBSTACLE = f"it could not be loaded ({error}); reinstall tensorlink where a C compiler is at hand"
    else:
        REACHES_ZMQ = native.load_zmq(os.fsencode(sys.modules[zmq.backend.Socket.__module__].__file__ or ""))
