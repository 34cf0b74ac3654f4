"""Helpers for testing programs that use tensorlink."""

from ._model import assert_model_splits
from ._peers import run_peers
from ._split import assert_split_matches

__all__ = ["assert_model_splits", "assert_split_matches", "run_peers"]
