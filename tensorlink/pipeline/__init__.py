"""Pipeline-parallel training, built on the client's public calls."""

from ._split import SplitError, split
from ._stage import Stage

__all__ = ["SplitError", "Stage", "split"]
