import ctypes
import threading
import time

import pytest

from tensorlink._memory import copying as _copying


def test_a_copy_that_fails_leaves_no_helper_writing(monkeypatch):
    monkeypatch.setattr(_copying, "usable_cores", lambda: 2)
    caller, helping, written = threading.get_ident(), threading.Event(), []

    def memmove(destination, source, size):
        if threading.get_ident() == caller:
            assert helping.wait(20)
            raise TimeoutError
        helping.set()
        time.sleep(0.05)
        written.append(destination)

    monkeypatch.setattr(ctypes, "memmove", memmove)
    with pytest.raises(TimeoutError):
        _copying.copy_on_two_cores([(0, 0, 1 << 30)], None)
    when_it_raised = list(written)
    time.sleep(0.15)
    assert written == when_it_raised != []
