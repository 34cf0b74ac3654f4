"""Refuses what the package's metadata cannot, and what was installed in spite of it."""

import platform
import sys

import torch

OLDEST_TORCH = (2, 8)


def check() -> None:
    # By its numbers alone, because NVIDIA's images and builds from source are prereleases, such as 2.8.0a0.
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise ImportError(f"tensorlink needs torch {oldest} or later, and this is torch {torch.__version__}")
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise ImportError(
            f"tensorlink relies on the GIL, and this is free-threaded Python {platform.python_version()}. "
            "Use the ordinary build, or set PYTHON_GIL=1"
        )
