"""Helpers for testing programs that use tensorlink."""

from ._peers import run_peers

__all__ = ["run_peers"]
