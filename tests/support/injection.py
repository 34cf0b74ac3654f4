"""Raises an exception at a chosen line of tensorlink's own code, as a signal handler or a failed allocation might."""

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
def injecting(is_due, by_signal=False):
    """Within the block, this thread raises `Injected` at the first line for which `is_due(file, line)` is true.

    `by_signal` raises it in a handler of SIGINT, which tensorlink may hold back.
    """
    places = []

    def strike(*_):
        raise Injected(places[0])

    def on_line(frame, event, _):
        if event == "line" and not places and is_due(frame.f_code.co_filename, frame.f_lineno):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT) if by_signal else strike()
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(FOLDERS) else None

    tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, strike) if by_signal else None
    sys.settrace(on_call)
    try:
        yield
        assert not places, f"the exception from {places[0]} was lost"
    finally:
        sys.settrace(tracer)
        assert not by_signal or signal.signal(signal.SIGINT, handler) is strike, places
