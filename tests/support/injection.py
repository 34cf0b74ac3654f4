"""Raises an exception at a chosen line of tensorlink's own code, as a signal handler or a failed allocation might."""

import contextlib
import os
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
        is_ours = frame.f_code.co_filename.startswith(FOLDERS)
        return on_line if is_ours and not _is_in_a_finalizer(frame) else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _is_in_a_finalizer(frame):
    """Python discards an exception there, so it could never reach the call."""
    while frame is not None and frame.f_code.co_filename.startswith(FOLDERS):
        if frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False
