"""The rendezvous server, and in `wire` what it shares with clients. Nothing here imports torch.

Only `GroupServer` is public.
"""

from .serving import GroupServer

__all__ = ["GroupServer"]
