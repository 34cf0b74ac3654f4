"""Two clients in one process: the sender's snapshot becomes the receiver's tensor."""

from collections import deque

from .._loop.loop import Progress
from .._memory.pool import Payload, Pool
from .base import Frame, Link, Route


class LocalLink(Link):
    _other: "LocalLink"

    def __init__(self, progress: Progress, pool: Pool) -> None:
        super().__init__(progress, pool, Route("local"))
        self._inbox: deque[tuple[Frame, Payload] | None] = deque()  # None is the end

    @staticmethod
    def join(one: "LocalLink", other: "LocalLink") -> None:
        one._other, other._other = other, one

    def send(self, frame: Frame, payload: Payload = b"") -> None:
        if not self.closed:
            self._other._put((frame, payload))

    def tidy(self) -> None:
        if self._other._progress.stopped:  # it closed before it had taken up its end
            self._put(None)

    def _put(self, item: tuple[Frame, Payload] | None) -> None:
        """Runs under the other client's lock, not ours."""
        if not self.closed:
            self._inbox.append(item)
            self._progress.post(self._read)

    def _read(self) -> None:
        try:
            while self._inbox and not self.closed:
                item = self._inbox.popleft()
                if item is None:
                    self.break_off()
                else:
                    self._on_frame(*item)
        except BaseException as error:
            self._break_on(error)

    def _release(self) -> None:
        self._inbox.clear()
        self._other._put(None)
