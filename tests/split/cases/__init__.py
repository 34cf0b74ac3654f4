"""Models that a split could get wrong in silence: those that must come out right, and those to be refused."""

from . import flow, state
from .registry import REFUSED, RIGHT, after

__all__ = ["REFUSED", "RIGHT", "after", "flow", "state"]
