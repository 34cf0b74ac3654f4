"""The `tensorlink` command. It may use anything, and nothing uses it."""

from .commands import main

__all__ = ["main"]
