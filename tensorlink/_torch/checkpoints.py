"""Mends `torch.utils.checkpoint` where an older torch does not unwind it."""

import traceback
from types import TracebackType


class _ClosingCheckpoints:
    """Encloses a call of a module, and closes the checkpoints that an exception has passed through.

    torch 2.8 leaves each open for as long as the traceback lives. Its hooks then take the tensors that this thread
    saves in later calls, and are finally removed from whichever thread frees the exception.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        for frame, _ in reversed(list(traceback.walk_tb(trace))) if trace else ():
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint" and "gen" in frame.f_locals:
                frame.f_locals["gen"].close()


CLOSING_CHECKPOINTS = _ClosingCheckpoints()
