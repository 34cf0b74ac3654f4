"""Pipeline-parallel training, built on the client's public calls."""

from ._stage import Stage

__all__ = ["Stage"]
