"""Raises an exception at a chosen place in tensorlink's own code, as a signal handler or a debugger might."""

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
    """Within the block, this thread raises `Injected` at the first line for which `is_due(file, line)` is true."""

    def on_line(frame, event, _):
        if event == "line" and is_due(frame.f_code.co_filename, frame.f_lineno):
            raise Injected(f"{frame.f_code.co_filename}:{frame.f_lineno}")  # which also ends the tracing
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(FOLDERS) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def signalling(is_due):
    """Likewise from a handler of SIGINT, where Python looks for signals: as a function begins, and after a built-in."""
    places = []

    def on_signal(*_):
        raise Injected(places[0])

    def on_event(frame, event, _):
        file = frame.f_code.co_filename
        if event in ("call", "c_return") and not places and file.startswith(FOLDERS) and is_due(file, frame.f_lasti):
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
