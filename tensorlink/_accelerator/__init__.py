"""The optional C code that moves small tensors on one host. Use `native` only if `OBSTACLE` is None."""

import os

__all__ = ["OBSTACLE", "native"]

OBSTACLE: str | None = None

if os.environ.get("TENSORLINK_ACCELERATOR") == "0":
    OBSTACLE = "TENSORLINK_ACCELERATOR=0 turns it off"
else:
    try:
        from . import native
    except ImportError as error:
        OBSTACLE = f"it could not be loaded ({error}); reinstall tensorlink where a C compiler is at hand"
