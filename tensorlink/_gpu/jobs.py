"""Connects one link to the launcher: jobs end on that thread, and their results are handled under the lock."""

from collections.abc import Callable

from .._loop.loop import Loop
from .cuda import Event
from .launcher import WATCHING, Job, Launcher, Steps


class Jobs:
    def __init__(self, launcher: Launcher, loop: Loop, on_error: Callable[[BaseException], None]) -> None:
        self._launcher = launcher
        self._loop = loop
        self._on_error = on_error
        self.linger_for = loop.linger_for
        self._retained = False
        self._closed = False

    def make(
        self, steps: Steps, on_success: Callable[[], None], on_error: Callable[[Exception], None] | None = None
    ) -> Job:
        """A job whose end is reported unless the link has closed by then."""
        if not self._retained:
            self._launcher.retain()
            self._retained = True

        is_reported = False

        def report(error: Exception | None) -> None:
            nonlocal is_reported
            if self._closed or is_reported:
                return
            try:
                if error is None:
                    on_success()
                else:
                    (on_error or self._on_error)(error)
                is_reported = True
            except BaseException as interruption:  # half of it may have been done, so it cannot be done again
                self._on_error(interruption)
                raise

        return Job(steps, lambda error: self._loop.post(lambda: report(error)))

    def run(self, steps: Steps, on_success: Callable[[], None]) -> None:
        """Start a job that needs no place in the order."""
        self._launcher.submit(self.make(steps, on_success))

    def until(self, event: Event) -> Steps:
        while not self._closed and not event.query():
            yield WATCHING

    def close(self) -> None:
        self._closed = True
        was_retained, self._retained = self._retained, False
        if was_retained:
            self._launcher.release()
