"""Counts Python calls, which unlike times do not depend on the machine."""

import sys
from collections import Counter

from tensorlink import _channel

from .injection import FOLDERS

ACCELERATED = _channel.OBSTACLE is None


def calls_in(function):
    """Those inside tensorlink, on this thread. Comprehensions count, and so does each resumption of a generator."""
    calls = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(FOLDERS):
            calls[frame.f_code.co_qualname] += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls
