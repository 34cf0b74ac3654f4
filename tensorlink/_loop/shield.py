"""Runs work that must not be cut short, such as making or ending a connection, where no exception can strike it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from tensorlink_server.wire.threads import ServiceThread, on_service_thread

P = ParamSpec("P")


def shielded(work: Callable[P, None]) -> Callable[P, None]:
    """A program's thread hands the work to a new one and waits, keeping any lock that it holds.

    Debuggers and timeout libraries raise exceptions in the program's threads, and never in that one. It costs about
    a tenth of a millisecond, so it is not for a message's path.
    """

    @wraps(work)
    def run(*arguments: P.args, **options: P.kwargs) -> None:
        if on_service_thread():
            work(*arguments, **options)
            return
        failures: list[BaseException] = []
        thread = ServiceThread(target=_attempt, args=(failures, work, arguments, options), daemon=True)
        try:
            _start(thread)
            _join(thread)
        except BaseException:
            _join(thread)
            raise
        if failures:
            raise failures.pop()

    return run


def _attempt(failures: list[BaseException], work: Callable[..., None], arguments: Any, options: Any) -> None:
    try:
        work(*arguments, **options)
    except BaseException as error:
        failures.append(error)


def _start(thread: ServiceThread) -> None:
    try:
        thread.start()
    except RuntimeError:  # the interpreter is ending, or the process may have no more threads
        thread.run()


def _join(thread: ServiceThread) -> None:
    if thread.ident is not None:
        thread.join()
