"""The rendezvous server, and the plumbing that it shares with clients. Nothing here imports torch.

Only `GroupServer` is public.
"""

from .serving import GroupServer

__all__ = ["GroupServer"]
