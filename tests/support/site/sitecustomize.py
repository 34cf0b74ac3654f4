"""Python imports this as it starts, in every process that a test begins. It saves a third of the time of each.

That third is the collector's, which goes through all of torch many times during the import, and again at exit. Only
imports are spared, and only while there is no other thread, and so no client or server.
"""

import gc
import sys
import threading
from importlib import _bootstrap

_MANY_MODULES = 50
_load = _bootstrap._find_and_load


def _load_without_collecting(*arguments, **options):
    if threading.active_count() > 1 or not gc.isenabled():
        return _load(*arguments, **options)
    before = len(sys.modules)
    _bootstrap._find_and_load = _load
    gc.disable()
    try:
        return _load(*arguments, **options)
    finally:
        if len(sys.modules) > before + _MANY_MODULES:
            gc.freeze()
        gc.enable()
        _bootstrap._find_and_load = _load_without_collecting


_bootstrap._find_and_load = _load_without_collecting
