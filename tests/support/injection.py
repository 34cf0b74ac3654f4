"""Raises an exception at a chosen place in tensorlink's own code, as a signal handler or a failed allocation might."""

import contextlib
import os
import signal
import sys

import tensorlink
import tensorlink_server

FOLDERS = tuple(os.path.dirname(package.__file__) + os.sep for package in (tensorlink, tensorlink_server))


class Injected(BaseException):
    pass


@contextlib.contextmanager
def injecting(is_due):
    """Within the block, this thread raises `Injected` from the first call for which `is_due(code, place)` is true."""

    def on_event(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith(FOLDERS) and is_due(frame.f_code, frame.f_lasti):
            raise Injected(f"{file}:{frame.f_lineno}")  # which also ends the profiling

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextlib.contextmanager
def signalling(is_due):
    """Likewise from a handler of SIGINT, where Python looks for signals: as a function begins, and after a built-in."""
    places = []

    def on_signal(*_):
        raise Injected(places[0])

    def on_event(frame, event, _):
        file = frame.f_code.co_filename
        if (
            event in ("call", "c_return")
            and not places
            and file.startswith(FOLDERS)
            and is_due(frame.f_code, frame.f_lasti)
        ):
            places.append(f"{file}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, on_signal)
    sys.setprofile(on_event)
    try:
        yield
        assert not places, f"the exception from {places[0]} was lost"
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGINT, previous) is on_signal, places
