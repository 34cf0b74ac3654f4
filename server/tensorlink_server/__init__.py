"""The rendezvous server, and in `wire` what it shares with clients. Nothing here imports torch.

Only `GroupServer` is public.
"""

import sys

if sys.platform == "win32":
    raise ImportError("tensorlink does not run on Windows. Use Linux, for example under WSL 2")

from .serving import GroupServer

__all__ = ["GroupServer"]
