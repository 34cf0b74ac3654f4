"""Recognises `tensorlink status` before the package has been imported, so that it need not wait seconds for torch."""

import os
import sys


def is_status() -> bool:
    """Whether this process is that command, and so runs no program that could miss the library."""
    arguments: list[str] = getattr(sys, "argv", [])
    if arguments[1:2] != ["status"]:
        return False
    if arguments[0] == "-m":  # as it is while Python imports the package whose `__main__` it is about to run
        return sys.orig_argv[-len(arguments) :][:1] in (["tensorlink"], ["-mtensorlink"])
    return os.path.basename(arguments[0]) == "tensorlink"
